"""Time the plugin's ways of running a test against each other: python benchmarks/run.py

Each repeat runs every contender once, in turn, so that a drift in the machine's load falls on
all of them. A test's cost is the wall time of its whole run-test protocol in the pytest process,
from before its process starts until that is gone and reported. Collection is not counted.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    name: str
    options: tuple[str, ...]
    tests: int  # per repeat


@dataclass(frozen=True)
class Workload:
    source: str  # a test module, with {tests} for the number of tests
    baseline: Contender
    contenders: tuple[Contender, ...]
    speedup: float  # the least that each contender must gain on the baseline


SMALL_TEST = """
import pytest
import torch
import torch_xla
from pytest_xla_isolate import xla_isolated

@xla_isolated
@pytest.mark.parametrize("index", range({tests}))
def test_small(xla_device, index):
    assert (torch.ones(2, device=xla_device) + 1).sum().item() == 4
"""

ALL_REDUCE = """
import pytest
import torch
import torch_xla.core.xla_model as xm
from pytest_xla_isolate import xla_spawn

@xla_spawn(8)
@pytest.mark.parametrize("index", range({tests}))
def test_sum(xla_rank, xla_device, index):
    assert xm.all_reduce("sum", torch.tensor([float(xla_rank)], device=xla_device)).item() == 28
"""

WORKLOADS = {
    "all-reduce": Workload(
        ALL_REDUCE,
        baseline=Contender("fresh", ("--xla-start=fresh",), tests=1),
        contenders=(Contender("fork", ("--xla-start=fork",), tests=10),),
        speedup=30,
    ),
    "small-test": Workload(
        SMALL_TEST,
        baseline=Contender("fresh", ("--xla-start=fresh",), tests=1),
        contenders=(Contender("fork", ("--xla-start=fork",), tests=20),),
        speedup=40,
    ),
}

# The conftest.py of every workload. Only the pytest process that we started writes results.
STOPWATCH = """
import json, os, time
import pytest

seconds, passed = [], []

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol():
    began = time.perf_counter()
    result = yield
    seconds.append(time.perf_counter() - began)
    return result

def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.append(report.nodeid)

def pytest_sessionfinish(session):
    if os.getppid() == int(os.environ["BENCHMARK_PID"]):
        results = {"seconds": seconds, "passed": len(passed)}
        (session.config.rootpath / "results.json").write_text(json.dumps(results))
"""


def measure(workload: Workload, contender: Contender) -> list[float]:
    """Each test's seconds in one pytest run. Exits unless every test passed."""
    env = os.environ | {
        "BENCHMARK_PID": str(os.getpid()),
        "PJRT_DEVICE": "CPU",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    for name in ("PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        (root / "pytest.ini").write_text("[pytest]\n")
        (root / "conftest.py").write_text(STOPWATCH)
        source = workload.source.replace("{tests}", str(contender.tests))
        (root / "test_workload.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-p", "pytest_xla_isolate", *contender.options]
        run = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        if run.returncode == 0:
            results = json.loads((root / "results.json").read_text())
            if results["passed"] == len(results["seconds"]) == contender.tests:
                return results["seconds"]
    sys.exit(f"{contender.name}: not every test passed\n{run.stdout}{run.stderr}")


def compare(name: str, workload: Workload, repeats: int) -> bool:
    """Print a workload's table, and return whether it met its target."""
    samples = {contender: [] for contender in (workload.baseline, *workload.contenders)}
    for repeat in range(repeats):
        for contender in reversed(samples) if repeat % 2 else samples:
            samples[contender] += measure(workload, contender)

    print(f"\n{name}: seconds per test, {repeats} repeats")
    print(f"{'':12}{'tests':>6}{'median':>9}{'min':>9}{'max':>9}  ratio")
    baseline = statistics.median(samples[workload.baseline])
    met = True
    for contender, seconds in samples.items():
        median = statistics.median(seconds)
        row = f"{contender.name:12}{len(seconds):6}"
        row += "".join(f"{value:9.3f}" for value in (median, min(seconds), max(seconds)))
        if contender != workload.baseline:
            enough = baseline / median >= workload.speedup
            met &= enough
            row += f"  1/{baseline / median:.1f}"
            row += f" (target 1/{workload.speedup:g}: {'met' if enough else 'MISSED'})"
        print(row)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=5, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no such workload: {', '.join(unknown)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    machine = f"{os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}"
    print(f"Python {platform.python_version()}, {machine}")
    names = arguments.workloads or WORKLOADS
    met = [compare(name, WORKLOADS[name], arguments.repeats) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
