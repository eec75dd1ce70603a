"""These fail on purpose."""

import atexit
import time

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_spawn


@xla_spawn(2)
def test_mismatch(xla_rank, xla_device):
    value = torch.ones(2).to(xla_device)
    if xla_rank:
        xm.collective_permute(value, [[0, 1], [1, 0]]).cpu()
    else:
        xm.all_reduce("sum", value).cpu()


@xla_spawn(2)
def test_deserter(xla_rank, xla_device):
    if xla_rank == 0:
        xm.all_reduce("sum", torch.ones(2).to(xla_device)).cpu()


@xla_spawn(2)
def test_failure_during_backward(xla_rank, xla_device):
    value = torch.ones(2).to(xla_device).requires_grad_()
    value.register_hook(lambda gradient: xm.all_reduce("sum", gradient))
    xm.rendezvous("ready")
    if xla_rank:
        raise ValueError("the real" + " cause")
    value.sum().backward()
    torch_xla.sync()


@xla_spawn(2)
def test_one_step_more(xla_rank, xla_device):
    model = torch.nn.Linear(4, 2).to(xla_device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2 + xla_rank):
        model(torch.ones(3, 4).to(xla_device)).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)


@pytest.mark.xfail(raises=ValueError)
@xla_spawn(3)
def test_fails_after_a_peer_was_released(xla_rank, xla_device, tmp_path):
    if xla_rank == 0:
        raise ValueError
    if xla_rank == 1:
        atexit.register((tmp_path / "released").touch)
        xm.all_reduce("sum", torch.ones(2).to(xla_device), groups=[[0, 1], [2]]).cpu()
    while not (tmp_path / "released").exists():
        time.sleep(0.01)
    time.sleep(1)  # longer than a rank that is being stopped is given
    raise KeyError


@xla_spawn(2)
def test_one_step_more_before_a_rendezvous(xla_rank, xla_device):
    for _ in range(1 + xla_rank):
        xm.all_reduce("sum", torch.ones(2).to(xla_device)).cpu()
    xm.rendezvous("done")


@xla_spawn(4)
def test_a_skipped_permute(xla_rank, xla_device):
    if xla_rank < 2:
        xm.collective_permute(torch.ones(2).to(xla_device), [[0, 1], [2, 3]]).cpu()
