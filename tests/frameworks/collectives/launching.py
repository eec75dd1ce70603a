"""A test's own xmp.spawn."""

import os
import threading
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from pytest_xla_isolate import xla_isolated


def add_up(index, directory):
    assert (xr.global_ordinal(), xr.addressable_device_count()) == (index, 1)
    total = xm.all_reduce("sum", torch.tensor([index + 1]).to(torch_xla.device()))
    (directory / str(index)).write_text(str(total.item()))


def misbehave(index, how):
    if index == 0:
        xm.rendezvous("never")
    elif index == 1:
        threading.Event().wait()
    elif how == "raise":
        raise KeyError("rank two")
    else:
        os._exit(3)


@xla_isolated(devices=3)
def test_failures_and_a_launch_after_them(tmp_path):
    with pytest.raises(KeyError, match="rank two"):
        torch_xla.launch(misbehave, ("raise",), start_method="fork")
    with pytest.raises(BrokenProcessPool, match=r"rank 2 .* exit code 3"):
        torch_xla.launch(misbehave, ("exit",), start_method="fork")
    torch_xla.launch(add_up, (tmp_path,), start_method="fork")
    assert [(tmp_path / str(rank)).read_text() for rank in range(3)] == ["6"] * 3


@xla_isolated(devices=2)
def test_new_interpreters(tmp_path):
    torch_xla.launch(add_up, (tmp_path,))
    assert [(tmp_path / str(rank)).read_text() for rank in range(2)] == ["3"] * 2
