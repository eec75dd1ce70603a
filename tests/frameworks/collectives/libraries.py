"""What Hugging Face accelerate asks of torch_xla, through its own XLA path."""

from pathlib import Path

import pytest
import torch
import torch_xla
from accelerate import Accelerator, DistributedType, utils
from torch.utils.data import DataLoader

from pytest_xla_isolate import xla_spawn


def make_model(accelerator):
    """One weight, which starts at 0. Its gradient is the input."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))


@xla_spawn(2, idle_ok=True)
def test_accelerate_knows_its_rank(xla_rank, xla_device):
    accelerator = Accelerator()
    assert accelerator.distributed_type == DistributedType.XLA
    assert accelerator.device == xla_device
    assert (accelerator.process_index, accelerator.num_processes) == (xla_rank, 2)
    assert accelerator.local_process_index == xla_rank
    assert accelerator.is_local_main_process == (xla_rank == 0)


@xla_spawn(2)
def test_accelerate_collectives(xla_rank, xla_device):
    accelerator = Accelerator()
    mine = torch.tensor([xla_rank + 1.0], device=xla_device)
    assert accelerator.gather(mine).tolist() == [1, 2]
    assert accelerator.gather({"scalar": mine[0]})["scalar"].tolist() == [1, 2]
    assert accelerator.reduce(mine, "sum", scale=2.0).item() == 6
    assert accelerator.reduce(mine, "mean").item() == 1.5
    assert utils.broadcast(mine, from_process=1).item() == 2
    assert utils.broadcast_object_list([{"rank": xla_rank}], from_process=1) == [{"rank": 1}]
    padded = accelerator.pad_across_processes(torch.ones(xla_rank + 1, device=xla_device))
    assert padded.tolist() == [1, xla_rank]


@xla_spawn(2)
def test_accelerate_trigger_reaches_every_rank(xla_rank):
    accelerator = Accelerator()
    assert not accelerator.check_trigger()
    if xla_rank == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger()


@xla_spawn(2)
def test_accelerate_seeds(xla_device):
    accelerator = Accelerator()
    utils.set_seed(7, device_specific=True)
    first, second = accelerator.gather(torch.rand(1, device=xla_device)).tolist()
    assert first != second
    utils.synchronize_rng_states(["torch", "xla"])
    assert torch.initial_seed() == 7
    first, second = accelerator.gather(torch.rand(1, device=xla_device)).tolist()
    assert first == second


@xla_spawn(2)
def test_accelerate_loader_deals_out_each_sample_once(xla_rank):
    accelerator = Accelerator()
    torch.manual_seed(xla_rank)  # the loader has to agree on one order by itself
    loader = accelerator.prepare(DataLoader(range(12), batch_size=2, shuffle=True))
    seen = [value for batch in loader for value in accelerator.gather(batch).tolist()]
    assert sorted(seen) == list(range(12))


@xla_spawn(2)
def test_accelerate_clips_the_averaged_gradient(xla_rank, xla_device):
    accelerator = Accelerator()
    model, optimizer = make_model(accelerator)
    accelerator.backward(model(torch.tensor([2.0 + 4 * xla_rank], device=xla_device)).sum())
    norm = accelerator.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    torch_xla.sync()
    assert (norm.item(), model.weight.item()) == pytest.approx((4, -1))


@xla_spawn(2)
def test_accelerate_accumulates_gradients(xla_rank, xla_device):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer = make_model(accelerator)
    for batch in torch.tensor([[1.0], [3.0]]) + 4 * xla_rank:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch.to(xla_device)).sum())
            optimizer.step()
            optimizer.zero_grad()
    torch_xla.sync()
    assert model.weight.item() == -4


@xla_spawn(2)
def test_accelerate_saves_and_loads(xla_rank, xla_device, tmp_path):
    accelerator = Accelerator()
    [shared] = map(Path, utils.broadcast_object_list([str(tmp_path)]))
    accelerator.save(torch.tensor(xla_rank, device=xla_device), shared / "rank.pt")
    accelerator.wait_for_everyone()
    assert torch.load(shared / "rank.pt").item() == 0

    model, optimizer = make_model(accelerator)

    def step():
        optimizer.zero_grad()
        accelerator.backward(model(torch.tensor([2.0 + 4 * xla_rank], device=xla_device)).sum())
        optimizer.step()

    step()
    # The step's all_reduce is still pending. safetensors cannot load into a model on the device.
    accelerator.save_state(shared, safe_serialization=False)
    accelerator.wait_for_everyone()
    step()
    accelerator.load_state(shared)
    assert model.weight.item() == -4
    accelerator.wait_for_everyone()  # the directory is rank 0's
