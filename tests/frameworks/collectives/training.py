"""What is built on the collectives. Training must match one process with the whole batch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

from pytest_xla_isolate import CollectiveError, xla_spawn


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def check_training(model, optimizer, rank, step=None):
    torch.manual_seed(1)
    batches = torch.randn(3, 4, 3)
    reference = make_model()
    reference_optimizer = sgd(reference)
    for batch in batches:
        reference_optimizer.zero_grad()
        reference(batch).square().mean().backward()
        reference_optimizer.step()
    for batch in MpDeviceLoader([batch[rank::2] for batch in batches], torch_xla.device()):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        step(optimizer) if step else optimizer.step()
    with torch.no_grad():
        result = model(batches[0].to(torch_xla.device())).cpu()
        torch.testing.assert_close(result, reference(batches[0]))


@pytest.fixture
def process_group():
    dist.init_process_group("xla", init_method="xla://")
    yield
    dist.destroy_process_group()


@xla_spawn(2)
def test_optimizer_step(xla_rank, xla_device):
    model = make_model()
    model[0].weight.data += xla_rank
    xm.broadcast_master_param(model.to(xla_device))
    check_training(model, sgd(model), xla_rank, xm.optimizer_step)


@xla_spawn(2)
@pytest.mark.parametrize("views", [False, True])
def test_ddp(xla_rank, xla_device, process_group, views):
    model = torch.nn.parallel.DistributedDataParallel(
        make_model().to(xla_device), gradient_as_bucket_view=views
    )
    check_training(model, sgd(model), xla_rank)


@xla_spawn(2)
def test_fsdp(xla_rank, xla_device):
    model = XlaFullyShardedDataParallel(make_model().to(xla_device))
    check_training(model, sgd(model), xla_rank)


@xla_spawn(2)
def test_zero(xla_rank, xla_device):
    model = make_model().to(xla_device)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9, grad_clipping=False
    )
    check_training(model, optimizer, xla_rank)


@xla_spawn(4)
def test_process_group(xla_rank, xla_device, process_group):
    def mine():
        return torch.tensor([float(xla_rank)]).to(xla_device)

    assert (dist.get_rank(), dist.get_world_size()) == (xla_rank, 4)
    dist.broadcast(value := mine(), 2)
    assert value.item() == 2
    dist.all_gather(values := [mine() for _ in range(4)], mine())
    assert [value.item() for value in values] == [0, 1, 2, 3]
    dist.reduce_scatter(value, values)
    assert value.item() == 4 * xla_rank
    mesh = [[0, 2], [1, 3]]
    groups = [dist.new_group(ranks) for ranks in mesh]
    with pytest.raises(CollectiveError, match=r"leave out ranks.*xla_pg_options"):
        dist.all_reduce(mine(), group=groups[xla_rank % 2])
    options = {"xla_pg_options": {"mesh": mesh}}
    groups = [dist.new_group(ranks, pg_options=options) for ranks in mesh]
    dist.all_reduce(value := mine(), group=groups[xla_rank % 2])
    assert value.item() == [2, 4][xla_rank % 2]
    with pytest.raises(RuntimeError, match="ignores its process group"):
        functional.all_reduce(mine(), "sum", groups[xla_rank % 2])
    torch_xla.sync()  # or the sync in a send would run the collectives above again, on two ranks
    if torch_xla.__version__.startswith(("2.6", "2.7", "2.8")):
        with pytest.raises(NotImplementedError):  # as on a TPU
            dist.send(mine(), (xla_rank + 1) % 4)
    elif xla_rank == 0:
        dist.send(mine() + 7, 3)
    elif xla_rank == 3:
        dist.recv(value, 0)
        assert value.item() == 7


@xla_spawn(2)
def test_compile(xla_rank, xla_device, process_group):
    def whole(value):
        total = xm.all_reduce("sum", value * 2) + 1
        gathered, share, swapped = value.new_empty(4), value.new_empty(1), value.new_empty(2)
        dist.all_gather_into_tensor(gathered, value, dist.group.WORLD)
        dist.reduce_scatter_tensor(share, value, group=dist.group.WORLD)
        dist.all_to_all_single(swapped, value, group=dist.group.WORLD)
        return total, gathered, share, swapped

    def broken(value):
        return xm.all_reduce("sum", value + 1, scale=0.5) * 2

    whole = torch.compile(whole, backend="openxla", fullgraph=True)
    broken = torch.compile(broken, backend="openxla")
    for n in range(3):  # the first call compiles, and the rest must not replay its values
        value = torch.full([2], n + float(xla_rank)).to(xla_device)
        expected = [[4 * n + 3] * 2, [n, n, n + 1, n + 1], [2 * n + 1], [n, n + 1]]
        assert [result.tolist() for result in whole(value)] == expected
        assert broken(value).tolist() == [2 * n + 3] * 2


@xla_spawn(2)
def test_compiled_step(xla_rank, xla_device):
    model = make_model().to(xla_device)
    step = torch_xla.compile(xm.optimizer_step)
    check_training(torch.compile(model, backend="openxla"), sgd(model), xla_rank, step)
