"""Seeded random programs. Each rank writes its results, for a comparison between the modes."""

import os
import random
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_spawn

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64]


def collective(draw, value):
    count = draw.choice([1, 2, 4])
    order = draw.sample(range(4), 4)
    groups = [order[i : i + count] for i in range(0, 4, count)]
    kind, dim = draw.choice(["sum", "min", "max"]), draw.randrange(value.dim())
    choices = [
        lambda: xm.all_reduce(kind, value, draw.choice([1.0, 2.0]), groups),
        lambda: xm.all_reduce(kind, [value], groups=groups)[0],
        lambda: xm.collective_permute(value, [*map(list, enumerate(order))][:count]),
    ]
    if value.numel() < 200:
        choices.append(lambda: xm.all_gather(value, dim, groups, pin_layout=draw.random() < 0.5))
    if value.shape[dim] % count == 0:
        choices.append(lambda: xm.reduce_scatter(kind, value, 1.0, dim, count, groups))
        choices.append(lambda: xm.all_to_all(value, dim, 0, count, groups))
    return draw.choice(choices)()


def program(draw, device):
    values = []
    for _ in range(2):
        shape = [draw.choice([1, 2, 4]) for _ in range(draw.randint(1, 3))]
        values.append((torch.randn(shape) * 9).to(draw.choice(DTYPES)).to(device))
    for _ in range(10):
        value, step = draw.choice(values), draw.random()
        if step < 0.6:
            values.append(collective(draw, value))
        elif step < 0.7:
            values.append(value.transpose(0, -1).abs())
        elif step < 0.8:
            yield value.tolist()
        elif step < 0.9:
            torch_xla.sync()
        elif len(values) > 1:
            del values[draw.randrange(len(values))]
    torch_xla.sync()
    yield [(str(value.dtype), value.tolist()) for value in values]


@xla_spawn(4)
def test_programs(xla_rank, xla_device):
    torch.manual_seed(xla_rank)
    lines = [f"{[*program(random.Random(seed), xla_device)]}\n" for seed in range(12)]
    Path(os.environ["SUITE"], f"programs-{xla_rank}.txt").write_text("".join(lines))


@xla_spawn(4)
def test_a_result_that_was_read_and_dropped_is_repeated_on_no_rank(xla_device):
    ones = torch.ones(2).to(xla_device)
    for _ in range(150):  # the read's run races with the sync
        read, kept = xm.all_reduce("sum", ones), xm.all_reduce("max", ones)
        assert read.tolist() == [4, 4]
        del read
        torch_xla.sync()
    assert kept.tolist() == [1, 1]
