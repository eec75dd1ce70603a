"""The host, the lease and the frameworks' variables agree. No framework ever sees these trees."""

import itertools

import pytest

from pytest_xla_isolate._controller.allocator import Allocator
from pytest_xla_isolate._devices import discovery
from pytest_xla_isolate._fork_safety import ForkSafety
from pytest_xla_isolate._model import hosts
from pytest_xla_isolate._model.job import Job
from pytest_xla_isolate._model.settings import Options, Settings
from tests.devices.machines import machine

TORCH, JAX, NAME = discovery.DEVICE_VARIABLES


@pytest.fixture
def has_torch_xla(monkeypatch):
    def say(answer):
        monkeypatch.setattr(discovery, "has_torch_xla", lambda: answer)

    say(False)
    return say


@pytest.fixture
def allocator(monkeypatch, has_torch_xla):
    def make(variables, root, host=None):
        monkeypatch.setattr(discovery, "_settled", host or discovery.discover(variables, root))
        return Allocator(Options(), ForkSafety(), print, variables, root)

    return make


@pytest.mark.parametrize(
    ("variables", "own", "alone", "beside_torch_xla"),
    [
        ({}, {}, "TPU", "TPU"),
        ({JAX: "cpu"}, {}, "CPU", "TPU"),
        ({JAX: " CPU, ", TORCH: ""}, {}, "CPU", "TPU"),
        ({NAME: "cpu"}, {}, "CPU", "TPU"),
        ({JAX: "tpu,cpu", NAME: "cpu"}, {}, "TPU", "TPU"),
        ({JAX: "cpu, tpu"}, {}, "TPU", "TPU"),
        ({JAX: "proxy"}, {}, "TPU", "TPU"),
        ({TORCH: "cpu", JAX: "tpu,cpu"}, {}, "CPU", "CPU"),
        ({TORCH: "TPU_C_API", JAX: "cpu"}, {}, "TPU", "TPU"),
        ({TORCH: "CPU"}, {JAX: "tpu"}, "TPU", "TPU"),
        ({TORCH: "CPU"}, {JAX: "cpu"}, "CPU", "CPU"),
        ({TORCH: "CPU"}, {TORCH: None}, "TPU", "TPU"),
        ({TORCH: "TPU"}, {JAX: "cpu"}, "CPU", "TPU"),
        ({JAX: "tpu"}, {TORCH: "CPU"}, "CPU", "CPU"),
    ],
)
def test_who_decides(tmp_path, has_torch_xla, allocator, variables, own, alone, beside_torch_xla):
    root = machine(tmp_path, "v5e")
    for is_there, expected in ((False, alone), (True, beside_torch_xla)):
        has_torch_xla(is_there)
        host = allocator(variables, root).host_for(Settings(env=tuple(own.items())))
        assert host.kind == expected


def test_a_tpu_that_jax_asks_for_but_is_not_seen_stays_exclusive(tmp_path):
    assert discovery.discover({JAX: "tpu,cpu"}, tmp_path).is_exclusive


@pytest.mark.parametrize("simulated", [None, hosts.simulate("v4-8")], ids=["real", "simulated"])
def test_a_process_is_kept_on_the_cpu_exactly_if_its_host_is_no_tpu(tmp_path, allocator, simulated):
    root = machine(tmp_path, "v4", chips=1)
    values = ((None, "CPU", "TPU"), (None, "cpu", "cpu,tpu"), (None, "tpu"))
    choices = [
        dict(zip(discovery.DEVICE_VARIABLES, row, strict=True))
        for row in itertools.product(*values)
    ]
    choices = [{k: v for k, v in row.items() if v} for row in choices]
    for variables in choices:
        found = allocator(variables, root, simulated)
        for own in [*choices, dict.fromkeys(discovery.DEVICE_VARIABLES)]:
            job = Job("t", None, Settings(env=tuple(own.items()), devices=1))
            host = found.host_for(job.settings)
            given = found.without_devices(job, host, found.plan(job.settings, host))
            if host.kind == "TPU":
                assert (given.variables, given.fixed) == ([{}], {}), (variables, own)
            else:
                assert given.fixed == {TORCH: "CPU", JAX: "cpu", NAME: ""}, (variables, own)


@pytest.mark.parametrize("variables", [{}, {TORCH: "CPU"}, {TORCH: "CUDA"}, {JAX: "cuda"}])
def test_a_machine_without_a_tpu_keeps_its_gpu(tmp_path, allocator, variables):
    found = allocator(variables, tmp_path)
    assert (found.host, found.fixed_variables(Settings(), found.host)) == (hosts.CPU, {})
