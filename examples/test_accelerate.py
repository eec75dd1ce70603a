"""Hugging Face accelerate, on its XLA path, must train as one process does on the whole batches."""

import copy

import pytest
import torch
import torch_xla.core.xla_model as xm
from accelerate import Accelerator, DistributedType
from torch.utils.data import DataLoader, TensorDataset

from pytest_xla_isolate import xla_spawn


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, loader, backward):
    for inputs, targets in loader:  # accelerate's loader syncs every rank after each batch
        optimizer.zero_grad()
        backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:accelerate")
@xla_spawn(4)
def test_weights_match_single_process_training(xla_world_size):
    accelerator = Accelerator()
    assert accelerator.distributed_type == DistributedType.XLA
    assert accelerator.num_processes == xla_world_size

    # The same model and data in every rank. Ranks that are threads share torch.manual_seed.
    generator = torch.Generator().manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    for parameter in reference.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 0.5, generator=generator)
    model = copy.deepcopy(reference)
    data = TensorDataset(*torch.randn(96, 5, generator=generator).split([4, 1], dim=1))

    train(reference, sgd(reference), DataLoader(data, batch_size=32), torch.Tensor.backward)

    loader = DataLoader(data, batch_size=32 // xla_world_size)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    train(model, optimizer, loader, accelerator.backward)

    # A TPU multiplies float32 matrices at bfloat16 precision by default.
    tolerance = 1e-2 if xm.xla_device_hw(accelerator.device) == "TPU" else 1e-5
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=0)
