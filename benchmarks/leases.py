"""What leases cost, and what sharing a host gains. Needs pytest-xdist, but no torch.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_xla_isolate._devices import leases, topology
from pytest_xla_isolate._model import hosts

HOST = hosts.simulate("v4-8")
TESTS, SLEEP = 16, 1.0
SUITE = f"""
import time, pytest

@pytest.mark.xla_isolated(devices=1)
@pytest.mark.parametrize("number", range({TESTS}))
def test_sleeps(number):
    time.sleep({SLEEP})
"""
CLOCK = """
import pathlib, time

def pytest_runtest_logstart():
    with pathlib.Path(__file__).with_name("times").open("a") as file:
        print(time.monotonic(), file=file)

pytest_runtest_logfinish = pytest_runtest_logstart
"""


def acquire(root):
    plan = topology.plan_isolated(HOST, None, False)
    return leases.acquire(str(root), HOST, plan, "benchmark", leases.Wait(60, print))


def uncontended(root):
    for _ in range(1000):
        began = time.perf_counter()
        acquire(root).release()
        yield time.perf_counter() - began


def wait_in_turn(root, pipe):
    while pipe.recv():
        lease = acquire(root)
        started = time.monotonic()
        lease.release()
        pipe.send(started)


def handovers(root):
    ours, theirs = multiprocessing.Pipe()
    waiter = multiprocessing.Process(target=wait_in_turn, args=(root, theirs), daemon=True)
    waiter.start()
    rng = random.Random(0)
    for _ in range(50):
        lease = acquire(root)
        ours.send(True)
        while not list(root.glob("v1/*/wait-*")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.03))  # anywhere in the waiter's polling cycle
        released = time.monotonic()
        lease.release()
        yield ours.recv() - released
    ours.send(False)
    waiter.join()


def run_suite(root, workers):
    """Seconds from the first test's start to the last one's end, and of the whole command."""
    for name, text in {"test_it.py": SUITE, "conftest.py": CLOCK, "times": ""}.items():
        (root / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_xla_isolate", "-p", "xdist.plugin"]
    command += [f"-n{workers}", "--xla-simulate=v4-8", f"--xla-lock-dir={root}"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PJRT_DEVICE": "CPU"}
    began = time.monotonic()
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    whole = time.monotonic() - began
    if result.returncode or f"{TESTS} passed" not in result.stdout:
        sys.exit(result.stdout + result.stderr)
    times = [float(line) for line in (root / "times").read_text().split()]
    return max(times) - min(times), whole


def main():
    met = []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for measure, target in ((uncontended, 2), (handovers, 50)):
            times = [seconds * 1000 for seconds in measure(root)]
            median = statistics.median(times)
            met.append(median < target)
            print(
                f"{measure.__name__}: median {median:.2f} ms, max {max(times):.2f} ms"
                f" of {len(times)} (target: median under {target} ms)"
            )
        alone, shared = run_suite(root, 0), run_suite(root, 4)
    for what, one, four in zip(("tests", "whole command"), alone, shared, strict=True):
        print(f"{what}: {one:.2f} s alone, {four:.2f} s with -n4, {one / four:.2f} times sooner")
    print("(target: tests at least 3.5 times sooner)")
    met.append(alone[0] / shared[0] >= 3.5)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
