"""Seeded programs on one device, run with torch_xla's own collectives and then with a rank's."""

import os
import random
from pathlib import Path

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla.experimental.fori_loop import fori_loop

from pytest_xla_isolate import CollectiveError, xla_isolated, xla_spawn

ENV = {"XLA_ALWAYS_ALLREDUCE": "1"}
COLLECTIVES = [
    lambda x: [xm.all_reduce("sum", x)],
    lambda x: [xm.all_reduce("max", x)],
    lambda x: [xm.all_reduce("sum", x, scale=2.0)],
    lambda x: [xm.all_reduce("sum", x, scale=3.0)],
    lambda x: [xm.all_reduce("sum", x, pin_layout=False)],
    lambda x: [xm.all_reduce("sum", x, groups=[[0]])],
    lambda x: [xm.all_gather(x, 0, pin_layout=False)],
    lambda x: [xm.all_gather(x, 1, pin_layout=False)],
    lambda x: xm.all_gather([x, x + x], 0, pin_layout=False),
    lambda x: [xm.reduce_scatter("sum", x, 1.0, 0, 1)],
    lambda x: [xm.reduce_scatter("sum", x, 2.0, 0, 1)],
    lambda x: [xm.reduce_scatter("sum", x, 1.0, 1, 1)],
    lambda x: xm.reduce_scatter("sum", [x, x + x], 1.0, 0, 1, pin_layout=False),
    lambda x: [xm.all_to_all(x, 0, 0, 1)],
    lambda x: [xm.all_to_all(x, 0, 0, 1, pin_layout=False)],
    lambda x: [xm.collective_permute(x, [[0, 0]])],
    lambda x: [xm.collective_permute(x, [])],
]


def compiles(device):
    for collective in COLLECTIVES * 2:
        met.clear_all()
        results = collective(torch.ones(2, 2).to(device))
        torch_xla.sync(wait=True)
        del results
        yield met.counter_value("UncachedCompile") or 0


def values(draw, device):
    results = []
    for _ in range(5):
        value = torch.ones(2, 2, dtype=draw.choice([torch.float32] * 4 + [torch.int32]))
        if value.is_floating_point() and draw.random() < 0.5:
            value[0, draw.choice([0, 0, 1])] = draw.choice([torch.inf, -torch.inf, torch.nan])
        results += draw.choice(COLLECTIVES[5:])(value.to(device))
        if draw.random() < 0.15:
            torch_xla.sync()
    torch_xla.sync()
    return [result.tolist() for result in results]


def record(name):
    device = torch_xla.device()
    lines = [[*compiles(device)], *(values(random.Random(seed), device) for seed in range(25))]
    Path(os.environ["SUITE"], f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def loop():
    lower, upper, value = (torch.tensor(n).to(torch_xla.device()) for n in (0, 3, [1.0]))
    return fori_loop(lower, upper, lambda x: xm.all_reduce("sum", x), value)[1].tolist()


def mix_layouts():
    value = torch.ones(1).to(torch_xla.device())
    xm.all_reduce("sum", value).cpu()
    xm.all_reduce("sum", value, pin_layout=False).cpu()


@xla_isolated(env=ENV)
def test_torch_xlas_own():
    record("own")
    if not torch_xla.__version__.startswith(("2.6", "2.7", "2.8")):  # which abort
        with pytest.raises(Exception, match="must all have the same shape"):
            loop()
    torch_xla.sync()
    with pytest.raises(Exception, match="mix of layout constrained and unconstrained"):
        mix_layouts()


@xla_spawn(1, env=ENV)
def test_a_ranks():
    record("ranks")
    with pytest.raises(CollectiveError, match="inside while_loop or fori_loop"):
        loop()
    with pytest.raises(CollectiveError, match="mixes all_reduces with and without pin_layout"):
        mix_layouts()
