"""A segfault and a hang, on purpose. Each costs one test, and the last test still passes."""

import ctypes
import threading

import torch
import torch_xla

from pytest_xla_isolate import xla_isolated


@xla_isolated
def test_segfault(xla_device):
    print("sum:", torch.ones(2, device=xla_device).sum().item())
    ctypes.string_at(0)


@xla_isolated(timeout=3)
def test_hang():
    print("waiting for a batch")
    threading.Event().wait()


@xla_isolated
def test_the_run_goes_on(xla_device):
    total = torch.ones(2, device=xla_device).sum()
    torch_xla.sync()
    assert total.item() == 2
