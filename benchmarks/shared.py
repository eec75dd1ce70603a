"""Time --xla-isolate=shared against plain pytest and xdist: python benchmarks/shared.py [WORKLOAD]

Run it with a Python that has the plugin, pytest-xdist and, for the workload `jax`, JAX. Each
figure is of the whole command, and the median of the repeats. CPU time is that of all its
processes, and memory is the peak of the largest.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import PLUGIN, environment, parse_arguments

OPTIONS = {
    "plain pytest": (),
    "xdist -n1": ("-p", "xdist.plugin", "-n1"),
    "shared": (*PLUGIN, "--xla-isolate=shared"),
}

EMPTY = "def test_it(index): pass"
# Tracing and small calls are JAX's work in Python, which is what watching a test could slow.
JAX = """\
def test_it(index):
    import jax, jax.numpy as jnp
    def function(x):
        for _ in range(10):
            x = jnp.sin(x) * 2 + index
        return x.sum()
    x = jax.jit(jax.grad(function))(jnp.ones(3))
    for _ in range(200):
        x = x * 1.0
    assert x.shape == (3,)
"""

# The test, and the contenders with their numbers of tests. Ratios are to the first.
WORKLOADS = {
    "empty": (EMPTY, [("xdist -n1", 5000), ("shared", 5000), ("plain pytest", 5000)]),
    "jax": (JAX, [("plain pytest", 100), ("shared", 100), ("xdist -n1", 100)]),
    "growth": (EMPTY, [("shared", 5000), ("shared", 50000)]),
}


def measure(test: str, contender: str, tests: int) -> tuple[float, float, float]:
    """Wall and CPU milliseconds per test, and megabytes. Exits unless every test passed."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pytest.ini").touch()
        Path(directory, "test_it.py").write_text(
            f"import pytest\n@pytest.mark.parametrize('index', range({tests}))\n{test}"
        )
        command = [sys.executable, "-m", "pytest", "-q", *OPTIONS[contender]]
        began = time.perf_counter()
        run = subprocess.Popen(command, cwd=directory, env=environment(), stdout=subprocess.PIPE)
        output = run.stdout.read().decode()
        _, status, usage = os.wait4(run.pid, 0)
        wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    if status or f"\n{tests} passed" not in output:
        sys.exit(f"{contender}: not every test passed\n{output[-3000:]}")
    return 1000 * wall / tests, 1000 * cpu / tests, usage.ru_maxrss / 1024


def compare(name: str, repeats: int) -> None:
    test, contenders = WORKLOADS[name]
    samples = {contender: [] for contender in contenders}
    for repeat in range(repeats):
        for contender in reversed(samples) if repeat % 2 else samples:
            samples[contender].append(measure(test, *contender))
    medians = [[*map(statistics.median, zip(*found, strict=True))] for found in samples.values()]
    for (contender, tests), (wall, cpu, memory) in zip(contenders, medians, strict=True):
        figures = f"{wall:.2f} | {wall / medians[0][0]:.2f} | {cpu:.2f} | {memory:.0f}"
        print(f"| {name} | {tests:,} | {contender} | {figures} |", flush=True)


def main() -> None:
    arguments = parse_arguments(__doc__, WORKLOADS)
    print(f"{os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}")
    print("| Workload | Tests | Run with | Wall, ms per test | Ratio | CPU, ms per test | MB |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        compare(name, arguments.repeats)


if __name__ == "__main__":
    main()
