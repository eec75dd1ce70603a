"""Data-parallel training must end with the weights that one process gets from the whole batch."""

import copy

import torch
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_spawn


def train(model, inputs, targets, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        step(optimizer)


@xla_spawn(4)
def test_weights_match_single_process_training(xla_rank, xla_world_size, xla_device):
    torch.manual_seed(0)  # the same model and data in every rank
    reference = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model = copy.deepcopy(reference).to(xla_device)
    inputs, targets = torch.randn(32, 4), torch.randn(32, 1)

    train(reference, inputs, targets, lambda optimizer: optimizer.step())

    mine = slice(xla_rank, None, xla_world_size)
    train(
        model,
        inputs[mine].to(xla_device),
        targets[mine].to(xla_device),
        lambda optimizer: xm.optimizer_step(optimizer, barrier=True),
    )

    # A TPU multiplies float32 matrices at bfloat16 precision by default.
    tolerance = 1e-2 if xm.xla_device_hw(xla_device) == "TPU" else 1e-5
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=0)
