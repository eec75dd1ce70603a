"""Each collective against numpy, on seeded random cases that every rank draws alike."""

import random

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from pytest_xla_isolate import xla_spawn

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8]
REDUCTIONS = {
    "sum": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


class Case:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank, self.size = xr.global_ordinal(), xr.world_size()
        self.count = self.random.choice([n for n in range(1, self.size + 1) if not self.size % n])
        order = self.random.sample(range(self.size), self.size)
        self.groups = [order[i : i + self.count] for i in range(0, self.size, self.count)]
        self.group = next(group for group in self.groups if self.rank in group)
        if seed % 3 == 0:
            self.count, self.groups, self.group = self.size, None, list(range(self.size))
        self.index = self.group.index(self.rank)
        self.dtype = self.random.choice(DTYPES)
        self.shape = [self.random.randint(1, 3) for _ in range(self.random.randint(1, 3))]
        self.dim = self.random.randrange(len(self.shape))
        self.kind = self.random.choice(list(REDUCTIONS)[: 4 if self.dtype.is_floating_point else 6])
        self.scale = self.random.choice([1.0, 0.5] if self.dtype.is_floating_point else [1.0, 2.0])
        self.pin = self.random.random() < 0.5

    def draw(self, shape=None, split=False):
        """This rank's tensor, and every rank's array. Small integers are exact in any dtype."""
        shape = list(self.shape if shape is None else shape)
        if split:
            shape[self.dim] *= self.count
        source = np.random.default_rng(self.random.getrandbits(32))
        arrays = source.integers(0, 4, [self.size, *shape])
        return torch.tensor(arrays[self.rank]).to(self.dtype).to(torch_xla.device()), arrays

    def reduced(self, arrays):
        return REDUCTIONS[self.kind].reduce(arrays[self.group]) * self.scale

    def blank(self, shape):
        return torch.zeros(shape, dtype=self.dtype).to(torch_xla.device())

    def check(self, result, expected):
        assert (result.device.type, result.shape) == ("xla", np.shape(expected)), vars(self)
        torch.testing.assert_close(
            result.cpu(), torch.tensor(expected).to(self.dtype), rtol=0, atol=0
        )


def all_reduce(case):
    value, arrays = case.draw()
    result = xm.all_reduce(case.kind, value, case.scale, case.groups, case.pin)
    case.check(result, case.reduced(arrays))
    case.check(value, arrays[case.rank])
    scalar, scalars = case.draw([])
    xm.all_reduce(case.kind, [value, scalar], case.scale, case.groups, case.pin)
    case.check(value, case.reduced(arrays))
    case.check(scalar, case.reduced(scalars))


def all_gather(case):
    value, arrays = case.draw()
    expected = np.concatenate(arrays[case.group], case.dim)
    output = case.blank(expected.shape if case.pin else [1])
    xm.all_gather(value, case.dim, case.groups, output)
    negative = case.dim - len(case.shape)
    pair = xm.all_gather([value, value], case.dim, case.groups, pin_layout=False)
    for result in xm.all_gather(value, negative, case.groups, pin_layout=case.pin), output, *pair:
        case.check(result, expected)


def reduce_scatter(case):
    value, arrays = case.draw(split=True)
    expected = np.split(case.reduced(arrays), case.count, case.dim)[case.index]
    terms = case.scale, case.dim, case.count, case.groups
    outputs = [case.blank(expected.shape), case.blank([7]), case.blank(expected.shape)]
    xm.reduce_scatter(case.kind, value, *terms, output=outputs[0])
    xm.reduce_scatter(case.kind, [value, value], *terms, output=outputs[1:], pin_layout=False)
    pair = xm.reduce_scatter(case.kind, [value, value], *terms, pin_layout=False)
    for result in xm.reduce_scatter(case.kind, value, *terms), *pair, *outputs:
        case.check(result, expected)


def all_to_all(case):
    value, arrays = case.draw(split=True)
    concat = case.random.randrange(len(case.shape))
    parts = [np.split(arrays[rank], case.count, case.dim)[case.index] for rank in case.group]
    result = xm.all_to_all(value, case.dim, concat, case.count, case.groups)
    case.check(result, np.concatenate(parts, concat))


def collective_permute(case):
    value, arrays = case.draw()
    count = case.random.randint(1, case.size)
    sources, targets = (case.random.sample(range(case.size), count) for _ in range(2))
    result = xm.collective_permute(value, [[*pair] for pair in zip(sources, targets, strict=True)])
    reached = case.rank in targets
    case.check(result, arrays[sources[targets.index(case.rank)]] if reached else arrays[0] * 0)


def collective_broadcast(case):
    value, arrays = case.draw()
    root = case.random.randrange(case.size)
    xm.collective_broadcast([value], root)
    case.check(value, arrays[root])


@xla_spawn([2, 3, 4])
def test_random_cases(xla_world_size):
    for number, check in enumerate(
        [all_reduce, all_gather, reduce_scatter, all_to_all, collective_permute]
    ):
        for seed in range(6):
            check(Case(1000 * xla_world_size + 100 * number + seed))
            torch_xla.sync()  # one graph cannot mix the values of pin_layout
    for seed in range(3):
        collective_broadcast(Case(seed))


@xla_spawn(8)
def test_queries_and_host_values(xla_rank, xla_device, tmp_path):
    assert (xr.global_ordinal(), xr.local_ordinal(), xr.process_index()) == (xla_rank,) * 3
    assert {xr.world_size(), xr.global_device_count(), xr.local_device_count()} == {8}
    assert (xr.process_count(), xr.addressable_device_count()) == (8, 1)
    assert xm.is_master_ordinal() == (xla_rank == 0)
    assert xm.rendezvous("tag", b"x" * xla_rank) == [b"x" * rank for rank in range(8)]
    assert xm.mesh_reduce("tag", xla_rank, list) == list(range(8))
    xm.save(torch.tensor([xla_rank]).to(xla_device), tmp_path / "saved")
    xm.rendezvous("saved")
    assert torch.load(tmp_path / "saved").item() == 0


@xla_spawn(2)
def test_a_nan_token_spreads_until_the_sync(xla_rank, xla_device):
    def gather(value):
        return xm.all_gather(torch.tensor([value]).to(xla_device), pin_layout=False).cpu()

    infinite = torch.tensor([torch.inf]).to(xla_device)
    assert xm.collective_permute(infinite, [[0, 1]]).item() == [0, torch.inf][xla_rank]
    assert gather(1.0).isnan().tolist() == [False, True]
    assert xm.all_reduce("sum", torch.ones(1).to(xla_device)).item() == 2
    assert gather(1.0).isnan().all()
    torch_xla.sync()
    assert gather(1.0).tolist() == [1, 1]


@xla_spawn(2, env={"DISABLE_NUMERIC_CC_TOKEN": "1"})
def test_without_the_numeric_token(xla_device):
    for value in (torch.inf, 1.0):
        mine = torch.tensor([value]).to(xla_device)
        assert xm.all_gather(mine, pin_layout=False).tolist() == [value] * 2


@xla_spawn(2)
def test_silence(xla_device, capfd):
    xm.all_reduce("sum", torch.ones(1).to(xla_device))
    assert tuple(capfd.readouterr()) == ("", "")


@xla_spawn(2)
def test_unusual_tensors(xla_rank, xla_device):
    flags = torch.tensor([True, bool(xla_rank), False]).to(xla_device)
    assert xm.all_reduce("and", flags).tolist() == [True, False, False]
    assert xm.all_gather(flags).tolist() == [True, False, False, True, True, False]
    assert xm.all_reduce("sum", torch.ones(0, 2).to(xla_device)).shape == (0, 2)
    assert xm.all_reduce("sum", torch.tensor([1j]).to(xla_device)).cpu().item() == 2j
    assert xm.all_reduce("sum", torch.ones(2**21).to(xla_device)).cpu().eq(2).all()
    base = torch.arange(6.0).view(2, 3).to(xla_device)
    column = base.t()[1]
    base += 1
    assert xm.all_reduce("sum", column).tolist() == [4, 10]
    xm.all_reduce("sum", [column], groups=[[0, 1]])
    assert column.tolist() == [4, 10]
    noise = torch.rand(3, device=xla_device)
    assert torch.equal(xm.all_gather(noise[None])[xla_rank].cpu(), noise.cpu())
    with torch.inference_mode():
        assert xm.all_reduce("sum", torch.ones(1).to(xla_device)).item() == 2


@xla_spawn(2)
@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_gradients(xla_rank, xla_device):
    value = torch.full([2], xla_rank + 2.0).to(xla_device).requires_grad_()
    for result in (
        xm.all_reduce("sum", value, scale=2.0),
        xm.reduce_scatter("sum", value, 1.0, 0, 2),
        xm.all_to_all(value, 0, 0, 2),
        xm.collective_permute(value, [[0, 1], [1, 0]]),
    ):
        assert (result.requires_grad, result.grad_fn) == (True, None)
    assert not xm.all_gather(value, pin_layout=False).requires_grad

    def gradient(result):
        return torch.autograd.grad(result.sum(), value)[0].tolist()

    assert gradient(xf.all_reduce("sum", value, scale=0.5)) == [0.5] * 2
    assert gradient(xf.all_reduce("mul", value)) == [3 - xla_rank] * 2
    weights = torch.arange(4.0).to(xla_device)
    assert gradient(xf.all_gather(value) * weights) == [2 * xla_rank, 2 * xla_rank + 1]
    # An in-place collective is invisible to autograd, even on a leaf that it has saved.
    square = value * value
    xm.all_reduce("sum", [value])
    assert value.tolist() == [5, 5]
    gradient(square)


@xla_spawn(2)
def test_cpu_autocast_does_not_reach_a_collective(xla_rank, xla_device):
    mine = torch.tensor([xla_rank], dtype=torch.float16).to(xla_device)
    with torch.autocast("cpu"):
        assert xm.all_gather(mine, pin_layout=False).tolist() == [0, 1]
