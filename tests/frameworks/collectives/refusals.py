"""Calls that must raise, and not hang or give a value."""

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.core.xla_model import all_reduce

from pytest_xla_isolate import CollectiveError, xla_spawn


def refused(pattern, function, *args, **kwargs):
    with pytest.raises(CollectiveError, match=pattern):
        function(*args, **kwargs)


def synced(*args, **kwargs):
    result = all_reduce(*args, **kwargs)
    torch_xla.sync()
    return result


@xla_spawn(2)
def test_cpu_tensors():
    host = torch.ones(2)
    remedy = r"CPU tensor.*\.to\(torch_xla.device\(\)\)"
    refused(remedy, all_reduce, "sum", host)
    refused(remedy, all_reduce, "sum", [host])
    refused(remedy, xm.all_gather, host)
    refused(remedy, xm.all_gather, host, pin_layout=False)
    refused(remedy, xm.reduce_scatter, "sum", host, 1.0, 0, 2)
    refused(remedy, xm.all_to_all, host, 0, 0, 2)
    refused(remedy, xm.collective_permute, host, [[0, 1]])
    refused(remedy, xm.broadcast_master_param, torch.nn.Linear(1, 1))


@xla_spawn(2)
def test_bad_arguments(xla_device):
    value = torch.ones(3).to(xla_device)
    refused("no reduction 'mean'", all_reduce, "mean", value)
    refused("cannot take torch.float32", all_reduce, "and", value)
    refused("distinct ranks from 0 to 1", all_reduce, "sum", value, groups=[[0, 1, 2]])
    refused(r"leave out ranks \[1\]", all_reduce, "sum", value, groups=[[0]])
    refused(r"leave out ranks \[0\]", xm.all_to_all, value, 0, 0, 1, [[1]])
    refused("is empty", all_reduce, "sum", value, groups=[[0, 1], []])
    refused("does not divide into 2", xm.reduce_scatter, "sum", value, 1.0, 0, 2)
    refused("3 shards do not fit", xm.all_to_all, value, 0, 0, 3)
    refused("has no dimension 1", xm.all_gather, value, 1, pin_layout=False)
    refused("targets must be distinct", xm.collective_permute, value, [[0, 1], [1, 1]])
    refused("not supported on CPU ranks", xm.send, value, 1)
    refused(r"devices=N", xr.use_spmd)
    refused("xmp.spawn was called in a rank", torch_xla.launch, print)


@xla_spawn(2)
def test_disagreements(xla_rank, xla_device):
    value = torch.ones(2).to(xla_device)
    refused(r"(?s)float32\[1\].*float32\[2\]", synced, "sum", value[: xla_rank + 1])
    refused(r"(?s)float32.*int32", synced, "sum", value.int() if xla_rank else value)
    refused(r"(?s)reduce=min.*reduce=max", synced, ["min", "max"][xla_rank], value)
    assert all_reduce("sum", value).tolist() == [2, 2]


@xla_spawn(3)
def test_cycle_across_groups(xla_rank, xla_device):
    value = torch.ones(1).to(xla_device)
    groups = [[xla_rank, (xla_rank + 1) % 3], [(xla_rank + 2) % 3]]
    refused("wait for each other", synced, "sum", value, groups=groups)
