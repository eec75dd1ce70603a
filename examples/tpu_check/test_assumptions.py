"""Confirms, in turn, what the plugin assumes of a TPU host.

    pytest examples/tpu_check --xla-require=TPU

No TPU has run these yet: they pass on simulated hosts, which cannot show what libtpu accepts.
Each test's docstring names the setting to fall back on, and is shown if the test fails.
"""

import ctypes
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from pytest_xla_isolate import ProcessCrashed, ProcessHung, host, xla_isolated, xla_spawn

IMPORTED_BY = os.getpid()


def compute():
    assert (torch.ones(2, device=torch_xla.device()) + 1).sum().item() == 4


@xla_isolated(fresh=True)
def test_discovery():
    """Set TPU_VISIBLE_CHIPS to the chips that the runtime can use."""
    compute()
    assert host().chips > 0
    assert xr.global_runtime_device_count() == host().devices


@xla_isolated(timeout=120)
def test_a_fork_made_after_the_import_can_start_the_runtime(pytestconfig):
    """Run with --xla-start=fresh."""
    assert os.getpid() != IMPORTED_BY or pytestconfig.getoption("xla_start") == "fresh"
    compute()


@xla_isolated(devices=1, timeout=120)
def test_one_chip():
    """Leave out devices=, so that each test gets the whole host."""
    compute()
    assert xr.global_runtime_device_count() == host().devices // host().chips


@xla_spawn(timeout=120)
def test_all_cores_after_one(xla_rank, xla_world_size, xla_device):
    """Run with --xla-start=fresh, or call xmp.spawn yourself under @xla_isolated."""
    total = xm.all_reduce("sum", torch.tensor([float(xla_rank)], device=xla_device))
    assert total.item() == sum(range(xla_world_size))


def allowed_sizes():
    """Of the meshes that the plugin makes on this host."""
    per_chip = host().devices // max(host().chips, 1)
    parts = [] if host().name.startswith("v7") else [n * per_chip for n in (1, 2, 4)]
    return sorted({n for n in (1, *parts, host().devices) if 0 < n <= host().devices}) or [1]


@xla_spawn(allowed_sizes(), timeout=120)
def test_each_nprocs(xla_rank, xla_world_size, xla_device):
    """Leave out that nprocs, so that the test gets every device."""
    assert xr.world_size() == xla_world_size
    total = xm.all_reduce("sum", torch.tensor([float(xla_rank)], device=xla_device))
    assert total.item() == sum(range(xla_world_size))


EACH_DEVICES = [
    pytest.param(n, marks=xla_isolated(devices=n, timeout=120))
    for n in range(1, host().devices + 1)
]


@pytest.mark.parametrize("wanted", EACH_DEVICES)
def test_each_devices(wanted):
    """Leave out that devices=, so that the test gets the whole host."""
    compute()
    assert wanted <= xr.global_runtime_device_count() <= host().devices


def add_up(index, size):
    assert xr.world_size() == size
    assert xm.all_reduce("sum", torch.ones(1, device=torch_xla.device())).item() == size


@pytest.mark.parametrize(
    "size", [devices for devices in EACH_DEVICES if devices.values[0] in allowed_sizes()[1:]]
)
def test_your_own_spawn(size):
    """Use @xla_spawn in place of xmp.spawn, or leave out devices=."""
    torch_xla.launch(add_up, (size,), start_method="fork")


@pytest.mark.skipif(host().kind != "TPU" or host().chips < 2, reason="needs two real chips")
@xla_spawn(timeout=120)
def test_the_order_of_the_chips(xla_device, record_property):
    """Leave out devices=, and run one pytest at a time: a lease may name another chip."""
    compute()
    per_chip = 2 if host().name.startswith("v7") else 1  # torch_xla numbers each half there
    leased = host().usable[int(os.environ["TPU_VISIBLE_CHIPS"]) // per_chip].nodes
    links = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    opened = sorted(links & {node for chip in host().usable for node in chip.nodes})
    record_property("chip", f"{os.environ['TPU_VISIBLE_CHIPS']}: {' '.join(opened)}")
    assert opened
    assert set(opened) <= set(leased)


NEIGHBOUR = """
import time
from pathlib import Path

import pytest

@pytest.mark.xla_isolated(devices=1, timeout=120)
def test_it(xla_device):
    import os, torch
    assert torch.ones(2, device=xla_device).sum().item() == 2
    Path(f"holding-{os.getpid()}").touch()
    while len(list(Path().glob("holding-*"))) < 2:
        time.sleep(0.1)
    assert torch.ones(3, device=xla_device).sum().item() == 3
"""


@pytest.mark.skipif(host().chips < 2, reason="needs two chips")
def test_two_chips_side_by_side(tmp_path):
    """Leave out devices=, or run without xdist."""
    (tmp_path / "test_neighbour.py").write_text(NEIGHBOUR)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_xla_isolate"]
    command += [f"--xla-simulate={host().name}"] if host().simulated else []
    runs = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]


@pytest.mark.xfail(raises=ProcessCrashed, strict=True, reason="on purpose")
@xla_isolated(timeout=120)
def test_a_crash():
    """Run with --xla-start=fresh."""
    compute()
    ctypes.string_at(0)


@xla_isolated(timeout=120)
def test_the_device_is_free_after_a_crash():
    """Install pytest-rerunfailures, and run with --reruns=2 --reruns-delay=10 --only-rerun=busy."""
    compute()


@pytest.mark.xfail(raises=ProcessHung, strict=True, reason="on purpose")
@xla_isolated(timeout=2 if host().simulated else 45)
def test_a_hang():
    """Run with --xla-start=fresh."""
    compute()
    threading.Event().wait()


@xla_isolated(timeout=120)
def test_the_device_is_free_after_a_hang():
    """Run with --xla-max-hangs=1, so that the run stops at the first hang."""
    compute()
