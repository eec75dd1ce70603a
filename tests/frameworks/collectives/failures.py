"""These fail on purpose."""

import torch
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_spawn


@xla_spawn(2)
def test_mismatch(xla_rank, xla_device):
    value = torch.ones(2).to(xla_device)
    if xla_rank:
        xm.collective_permute(value, [[0, 1], [1, 0]])
    else:
        xm.all_reduce("sum", value)


@xla_spawn(2)
def test_deserter(xla_rank, xla_device):
    if xla_rank == 0:
        xm.all_reduce("sum", torch.ones(2).to(xla_device))


@xla_spawn(2)
def test_failure_during_backward(xla_rank, xla_device):
    value = torch.ones(2).to(xla_device).requires_grad_()
    value.register_hook(lambda gradient: xm.all_reduce("sum", gradient))
    xm.rendezvous("ready")
    if xla_rank:
        raise ValueError("the real" + " cause")
    value.sum().backward()
