"""Lazy collectives: what runs, and when. The tests named `fails` must."""

import contextlib
import ctypes
import os
import random
import threading

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.experimental.scan import scan

from pytest_xla_isolate import CollectiveError, xla_isolated, xla_spawn


def total(value=1.0):
    return xm.all_reduce("sum", torch.tensor(value).to(torch_xla.device()))


def log_on_one_rank(rank, steps=3):
    for _ in range(steps):
        loss = total()
        if rank == 0:
            print(loss.item())
        torch_xla.sync()


@xla_spawn(2)
@pytest.mark.parametrize("steps", [1, 3])
def test_fails_with_a_read_on_one_rank(xla_rank, steps):
    log_on_one_rank(xla_rank, steps)


@xla_isolated(devices=2)
def test_fails_in_its_own_launch():
    torch_xla.launch(log_on_one_rank, start_method="fork")


@xla_spawn(2)
def test_fails_with_a_last_read_on_one_rank(xla_rank):
    loss = total()
    assert (loss + 1).item() == 3
    if xla_rank == 0:
        print(loss.item())


@xla_spawn(2)
def test_fails_though_the_error_is_caught(xla_rank):
    loss = total() if xla_rank else total([1.0])
    with contextlib.suppress(Exception):
        loss.cpu()


@xla_spawn(2)
def test_fails_an_assert_on_one_rank(xla_rank):
    loss = total()
    assert loss.item() == 2 + xla_rank
    assert total([1.0]).item() == 2


@xla_spawn(2)
def test_fails_with_a_crash_beside_a_graph(xla_rank):
    if xla_rank:
        ctypes.string_at(0)
    total().item()


@xla_spawn(2, timeout=8)
def test_fails_with_a_hang_beside_a_graph(xla_rank):
    if xla_rank:
        threading.Event().wait()
    total().item()


@xla_spawn(2)
def test_a_failed_collective_has_no_value(xla_rank):
    loss = total() if xla_rank else total([1.0])
    with pytest.raises(CollectiveError, match="disagree"):
        torch_xla.sync()
    with pytest.raises(RuntimeError):
        loss.cpu()
    assert total().item() == 2


@xla_spawn(2)
def test_dropped_ones_never_run(xla_rank):
    for sync in (torch_xla.sync, tuple):
        first = total()
        dropped = total([1.0, 2.0]) if xla_rank else None
        last = total(2.0)
        del dropped
        sync()
        assert (first + last).item() == 6


@xla_spawn(3)
def test_independent_ones_keep_their_order(xla_rank, xla_device):
    for _ in range(3):
        costs = random.Random(xla_rank).sample(range(1, 200, 20), 10)
        squares = [torch.ones(n, n, device=xla_device) for n in costs]
        values = [
            (s @ s).min() / len(s) * torch.ones(n + 1).to(xla_device) for n, s in enumerate(squares)
        ]
        results = [xm.all_reduce("sum", value) for value in values]
        torch_xla.sync()
        for n, result in enumerate(results):
            torch.testing.assert_close(result.cpu(), torch.full([n + 1], 3.0))


def assert_one_graph(step):
    for _ in range(3):
        step()
    met.clear_all()
    for _ in range(3):
        step()
    xm.wait_device_ops()
    assert met.metric_data("ExecuteTime")[0] == 3
    assert not met.counter_value("UncachedCompile")
    assert not met.metric_data("TransferFromDeviceTime")


@xla_spawn(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero"])
def test_a_step_is_one_graph(xla_device, kind):
    dist.init_process_group("xla", init_method="xla://")
    model = torch.nn.Linear(4, 2).to(xla_device)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif kind == "fsdp":
        model = XlaFullyShardedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)

    def step():
        optimizer.zero_grad()
        model(torch.randn(3, 4).to(xla_device)).sum().backward()
        optimizer.step()
        torch_xla.sync()

    assert_one_graph(step)


@xla_spawn(2)
def test_a_compiled_graph_is_traced_once(xla_rank, xla_device):
    compiled = torch.compile(lambda x: xm.all_reduce("sum", x * 2) + 1, backend="openxla")
    values = [torch.tensor([n + xla_rank]).to(xla_device) for n in range(4)]
    compiled(values[0])
    met.clear_all()
    assert [compiled(value).item() for value in values] == [3, 7, 11, 15]
    assert not met.counter_value("xla::mul")


@xla_spawn(2)
@pytest.mark.parametrize("sync", [torch_xla.sync, tuple], ids=["synced", "read"])
def test_each_turn_of_a_scan_has_its_own_result(xla_device, sync):
    start, rows = (torch.tensor(x).to(xla_device).requires_grad_() for x in ([0.0], [[1.0], [6.0]]))
    result, _ = scan(lambda carry, row: (carry + xm.all_reduce("sum", row), row * 2), start, rows)
    sync()
    assert result.tolist() == [14]


@xla_spawn(2)
def test_eager_mode():
    torch_xla.experimental.eager_mode(True)
    assert total().item() == torch_xla.compile(total)().item() == 2


@xla_spawn(2, env={"XLA_USE_BF16": "1"})
def test_dtypes_that_xla_narrows():
    assert os.environ["XLA_USE_BF16"]
    assert total([1.0, 2.0, 3.0]).tolist() == [2, 4, 6]


@xla_spawn(2)
def test_inference_mode():
    with torch.inference_mode():
        assert total([1.0, 2.0]).tolist() == [2, 4]


@xla_spawn(2)
def test_a_scalar_that_torch_reads_itself(xla_device):
    assert torch.arange(5).to(xla_device)[total(1)].item() == 2
    assert torch.zeros(total(1)).shape == (2,)


@xla_spawn(2)
def test_fails_an_assert_before_the_graph_has_run(xla_rank):
    pending = total([1.0])
    assert len(pending) == 1 + xla_rank


@xla_spawn(2)
def test_fails_though_it_skips(xla_rank):
    loss = total() if xla_rank else total([1.0])
    try:
        loss.cpu()
    except RuntimeError:
        pytest.skip("not supported")


@xla_spawn(2, scope="module")
@pytest.mark.parametrize("which", ["skips", "next"])
def test_a_shared_process(xla_rank, which):
    if which == "skips":
        _held = total([1.0, 2.0]) if xla_rank else None
        pytest.skip("with a collective pending")
    torch_xla.sync()
    assert total().item() == 2
