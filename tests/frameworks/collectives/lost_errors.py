"""Errors that torch_xla or the test itself would drop. A test's name says how it is to end."""

import contextlib
import threading
import unittest

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl

from pytest_xla_isolate import CollectiveError, RankLeft, xla_isolated, xla_prefork, xla_spawn


def gradient(device):
    x = torch.full([2], 3.0, device=device, requires_grad=True)
    (x * x).sum().backward()
    return x.grad.tolist()


def one():
    return torch.ones(1).to(torch_xla.device())


def diverged(loss):
    raise ArithmeticError(f"diverged at {loss.item()}")


def records(good):
    yield from [torch.ones(1)] * good
    raise OSError("bad" + " shard")


def disagree(rank):
    total = xm.all_reduce(["min", "max"][rank], one())
    torch_xla.sync()
    return total


def worker_with_a_closure(_):
    assert gradient("cpu") == gradient(torch_xla.device())
    xm.add_step_closure(diverged, (one(),))


@xla_isolated(scope="class")
class TestSharing:
    def test_fails_in_an_async_closure(self):
        xm.add_step_closure(diverged, (one(),), run_async=True)
        torch_xla.sync()

    def test_passes_with_closures(self):
        xm.add_step_closure(torch.Tensor.item, (one(),), run_async=True)
        torch_xla.sync()
        xm.add_step_closure(torch.Tensor.item, (one(),))

    def test_fails_by_pytest_fail(self):
        xm.add_step_closure(pytest.fail, ("gave up",), run_async=True)
        torch_xla.sync()

    @pytest.mark.parametrize("run_async", [False, True])
    def test_fails_in_a_late_closure(self, run_async):
        xm.add_step_closure(diverged, (one(),), run_async=run_async)

    def test_passes_with_a_closure_that_adds_itself(self):
        def tick():
            xm.add_step_closure(tick)

        tick()

    def test_fails_in_a_closure_that_a_late_one_adds(self):
        xm.add_step_closure(xm.add_step_closure, (diverged, (one(),)))

    def test_fails_though_it_skips(self):
        xm.add_step_closure(diverged, (one(),))
        pytest.skip()

    @pytest.fixture
    def seen(self):
        seen = []
        xm.add_step_closure(seen.append, (1,))
        return seen

    def test_passes_with_a_fixtures_closure(self, seen):
        assert not seen
        torch_xla.sync()
        assert seen

    def test_fails_in_a_loader(self, xla_device):
        assert len(list(pl.ParallelLoader(records(2), [xla_device]).per_device_loader(xla_device)))

    def test_passes_before_the_bad_record(self, xla_device):
        assert next(iter(pl.MpDeviceLoader(records(2), xla_device))).item() == 1


@xla_spawn(2)
def test_fails_in_one_ranks_loader(xla_rank, xla_device):
    for batch in pl.MpDeviceLoader(records(1) if xla_rank else [torch.ones(1)] * 3, xla_device):
        xm.all_reduce("sum", batch).item()


@xla_spawn(2)
def test_passes_when_one_rank_logs_its_last_step(xla_rank, xla_device):
    for batch in pl.MpDeviceLoader([torch.ones(1)] * 3, xla_device):
        loss = xm.all_reduce("sum", batch)
        if xla_rank == 0:
            xm.add_step_closure(torch.Tensor.item, (loss,))
            xm.add_step_closure(lambda: loss.item())  # noqa: B023
        break


@xla_spawn(2)
def test_fails_in_a_late_closure_beside_a_collective():
    total = xm.all_reduce("sum", one())  # noqa: F841
    xm.add_step_closure(diverged, (one() * 2,))


@xla_isolated
def test_passes_when_the_collective_is_torch_xlas_own():
    def unread(_):
        raise AssertionError("on a TPU, a read would wait for the other ranks")

    total = torch_xla._XLAC._xla_all_reduce("sum", one(), 1.0, [], True)
    torch_xla._XLAC._xla_set_replication_devices(["xla:0"] * 2)
    xm.add_step_closure(unread, (total,))


@xla_spawn(2)
def test_fails_though_it_swallows(xla_rank):
    if xla_rank:
        with contextlib.suppress(RuntimeError):
            disagree(0)


@xla_spawn(2)
def test_fails_though_it_expects_a_base_class(xla_rank):
    with (
        unittest.TestCase().assertRaises(RuntimeError) if xla_rank else pytest.raises(RuntimeError)  # noqa: PT027
    ):
        disagree(xla_rank)


@xla_spawn(2)
def test_fails_with_a_collective_in_a_closure(xla_rank):
    if xla_rank:
        xm.add_step_closure(lambda: xm.all_reduce("sum", one()).item(), run_async=True)
        torch_xla.sync()


@xla_spawn(2)
def test_passes_when_it_names_the_class(xla_rank):
    with (unittest.TestCase().assertRaises if xla_rank else pytest.raises)(CollectiveError):
        disagree(xla_rank)
    with pytest.raises(RuntimeError, match="CPU tensor"):
        xm.all_reduce("sum", torch.ones(1))


@pytest.mark.xfail
@xla_spawn(2)
def test_fails_under_a_plain_xfail(xla_rank):
    disagree(xla_rank)


@pytest.mark.xfail
@xla_spawn(2)
def test_xfails_though_a_peer_is_left(xla_rank):
    assert xla_rank
    disagree(0)


@pytest.mark.xfail(raises=RankLeft)
@xla_spawn(2)
def test_xfails_by_name(xla_rank):
    if xla_rank:
        with contextlib.suppress(RuntimeError):
            disagree(0)


@xla_isolated(devices=2)
def test_fails_in_its_own_launch():
    torch_xla.launch(worker_with_a_closure, start_method="fork")


@pytest.fixture(scope="module")
@xla_prefork
def expected():
    return gradient("cpu")


@xla_isolated
def test_passes_after_a_prefork_backward(expected):
    assert gradient("xla") == expected == [6, 6]


@xla_spawn(2)
def test_passes_after_a_ranks_early_backward():
    assert gradient("cpu") == gradient("xla")


@xla_isolated
def test_fails_after_its_own_early_backward():
    assert gradient("cpu") == gradient("xla")


@xla_isolated
def test_passes_on_autograds_own_thread():
    threads, x = [], one().requires_grad_()
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]
