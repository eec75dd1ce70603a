"""1-core and 8-core tests, taking turns. In one process, each would spoil the TPU for the next.

They pass in any order. To simulate a TPU's layout and ownership without one:

    pytest examples/test_mixed_cores.py --xla-simulate=v3-8
"""

import torch
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_isolated, xla_spawn


@xla_isolated
def test_one_core_adds(xla_device):
    assert (torch.ones(2, device=xla_device) + 1).sum().item() == 4


@xla_spawn(8)
def test_eight_cores_reduce(xla_rank, xla_device):
    total = xm.all_reduce("sum", torch.tensor([float(xla_rank)], device=xla_device))
    assert total.item() == 28


@xla_isolated(devices=1)  # leases one chip, so other such tests can run beside it
def test_one_core_multiplies(xla_device):
    ones = torch.ones(2, 2, device=xla_device)
    assert (ones @ ones).sum().item() == 8


@xla_spawn(8)
def test_eight_cores_gather(xla_rank, xla_device):
    ranks = xm.all_gather(torch.tensor([float(xla_rank)], device=xla_device))
    assert ranks.cpu().tolist() == list(range(8))
