"""A process per test: what one test does to the runtime, the next one never sees."""

import os
import signal

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics

from pytest_xla_isolate import ProcessCrashed, xla_isolated


@xla_isolated
def test_add(xla_device):
    assert (torch.ones(2, device=xla_device) + 1).sum().item() == 4


@xla_isolated(timeout=120)
def test_training_step_lowers_the_loss(xla_device):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(xla_device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.randn(8, 4).to(xla_device)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    assert losses[1] < losses[0]


@xla_isolated
@pytest.mark.parametrize("attempt", range(2))
def test_each_test_starts_with_an_empty_compilation_cache(xla_device, attempt):
    (torch.ones(2, device=xla_device) * 3).cpu()
    assert metrics.counter_value("UncachedCompile") == 1


@xla_isolated(env={"CPU_NUM_DEVICES": "2", "PJRT_DEVICE": "CPU"})
def test_with_variables_that_the_runtime_reads_once():
    assert torch_xla.device_count() == 2
    assert torch.ones(2, device=torch_xla.device(1)).sum().item() == 2


@xla_isolated
@pytest.mark.xfail(raises=ProcessCrashed, strict=True, reason="stands for a known crash")
def test_known_crash():
    os.kill(os.getpid(), signal.SIGKILL)
