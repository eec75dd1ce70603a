"""What coordinating a pod adds to a test: python benchmarks/pod.py [HOSTS]

Runs empty one-rank-per-host tests on simulated hosts on loopback.
All hosts share this machine's cores, so the time spent in the rounds is mostly waiting for
slower hosts. What coordination adds is the wait of the host that came last.
A last test crashes on one host while all the others hang.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = 20
ROUNDS = 3  # for each test
SUITE = f"""
import os, pathlib, threading, time
import pytest

@pytest.mark.xla_spawn
@pytest.mark.parametrize("index", range({TESTS}))
def test_it(index): pass

@pytest.mark.xla_spawn
def test_crash(xla_rank, xla_world_size):
    pathlib.Path(f"in-{{xla_rank}}").touch()
    if xla_rank < xla_world_size - 1:
        threading.Event().wait()
    while len(list(pathlib.Path().glob("in-*"))) < xla_world_size:
        time.sleep(0.01)
    pathlib.Path("crashed").write_text(str(time.time()))
    os.abort()
"""
STOPWATCH = """
import json, time
from pytest_xla_isolate._pod import connections
from pytest_xla_isolate._pod.rounds import Pod

rounds, sent = [], []
exchange, send = Pod.exchange, connections.PeerConnection.send

def timed(*arguments):
    began = time.perf_counter()
    answer = exchange(*arguments)
    rounds.append(time.perf_counter() - began)
    return answer

Pod.exchange = timed
connections.PeerConnection.send = lambda self, message: (sent.append(None), send(self, message))

def pytest_runtest_logstart(nodeid):
    global before_the_crash
    before_the_crash = [rounds[1:], len(sent)]

def pytest_runtest_logfinish(nodeid):
    global ended
    ended = time.time()

def pytest_sessionfinish(session):
    result = session.config.rootpath / f"host{session.config.option.xla_pod_index}.json"
    result.write_text(json.dumps([*before_the_crash, ended]))
"""


def measure(hosts: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pod = ",".join(["127.0.0.1"] * hosts)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_xla_isolate", "--xla-simulate=v5e-1"]
    command += [f"--xla-pod={pod}", f"--xla-pod-port={port}"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as root:
        Path(root, "test_it.py").write_text(SUITE)
        Path(root, "conftest.py").write_text(STOPWATCH)
        own = [[f"--xla-pod-index={i}", f"--xla-lock-dir=locks{i}"] for i in range(hosts)]
        runs = [
            subprocess.Popen(command + timing, cwd=root, env=env, stdout=subprocess.PIPE, text=True)
            for timing in own
        ]
        for output in [run.communicate()[0] for run in runs]:
            if f"1 failed, {TESTS} passed" not in output:
                sys.exit(output)
        waits, sent, ended = zip(
            *(json.loads(path.read_text()) for path in Path(root).glob("host*.json")), strict=True
        )
        stopped = max(ended) - float(Path(root, "crashed").read_text())
    shortest = [min(of_a_round) for of_a_round in zip(*waits, strict=True)]
    per_test = statistics.median(
        sum(shortest[first : first + ROUNDS]) for first in range(0, len(shortest), ROUNDS)
    )
    print(
        f"{hosts} hosts: {1000 * per_test:.1f} ms and {sum(sent) / TESTS:.0f} messages per test;"
        f" all have their verdict {stopped:.1f} s after a crash"
    )


if __name__ == "__main__":
    for hosts in map(int, sys.argv[1:] or (4, 16)):
        measure(hosts)
