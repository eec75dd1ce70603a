"""What watching a test costs, and how long a hang takes to end: python benchmarks/watching.py"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = """
import contextlib, ctypes, signal, time
from pytest_xla_isolate import xla_isolated, xla_spawn
with contextlib.suppress(ImportError):
    import torch_xla

@xla_isolated
def test_watching_one_process(): time.sleep(5)

@xla_spawn(8, memory_limit="2GB")
def test_watching_eight_ranks_and_their_memory(): time.sleep(5)

@xla_spawn(8, timeout=1)
def test_ending_eight_ranks_that_ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
"""

STOPWATCH = """
import os, time, pytest

PYTEST = os.getpid()

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    wall, cpu = time.perf_counter(), time.process_time()
    result = yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    figure = f"{cpu / wall:.2%} of a core" if "watching" in item.name else f"{wall - 1:.2f} s"
    if os.getpid() == PYTEST:
        print(f"\\n= {item.name[5:].replace('_', ' ')}: {figure}")
    return result
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text(SUITE)
        Path(directory, "conftest.py").write_text(STOPWATCH)
        command = [sys.executable, "-m", "pytest", "-q"]
        env = os.environ | {"PJRT_DEVICE": "CPU"}
        output = subprocess.run(
            command, cwd=directory, env=env, capture_output=True, text=True
        ).stdout
    if "1 failed, 2 passed" not in output or "timed out" not in output:
        sys.exit(output)
    print("\n".join(line[2:] for line in output.splitlines() if line.startswith("= ")))
