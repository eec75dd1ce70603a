"""What coordinating a pod adds to a test: python benchmarks/pod.py [HOSTS]

Runs empty one-rank-per-host tests on simulated hosts on loopback. Needs torch, for its store.
All hosts share this machine's cores, so the time spent in the rounds is mostly waiting for
slower hosts. What coordination adds is the wait of the host that came last.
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
SUITE = f"""
import pytest

@pytest.mark.xla_spawn
@pytest.mark.parametrize("index", range({TESTS}))
def test_it(index): pass
"""
STOPWATCH = """
import json, time
from pytest_xla_isolate._controller import pod

rounds, sent = [], []
exchange, send = pod.Pod.exchange, pod.PeerConnection.send

def timed(*arguments):
    began = time.perf_counter()
    answer = exchange(*arguments)
    rounds.append(time.perf_counter() - began)
    return answer

pod.Pod.exchange = timed
pod.PeerConnection.send = lambda self, message: (sent.append(None), send(self, message))

def pytest_sessionfinish(session):
    result = session.config.rootpath / f"host{session.config.option.xla_pod_index}.json"
    result.write_text(json.dumps([rounds[1:], len(sent)]))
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
            subprocess.Popen(command + each, cwd=root, env=env, stdout=subprocess.PIPE, text=True)
            for each in own
        ]
        for output in [run.communicate()[0] for run in runs]:
            if f"{TESTS} passed" not in output:
                sys.exit(output)
        waits, sent = zip(
            *(json.loads(path.read_text()) for path in Path(root).glob("host*.json")), strict=True
        )
    shortest = [min(of_a_round) for of_a_round in zip(*waits, strict=True)]
    per_test = statistics.median(map(sum, zip(shortest[::2], shortest[1::2], strict=True)))
    print(f"{hosts} hosts: {1000 * per_test:.1f} ms and {sum(sent) / TESTS:.0f} messages per test")


if __name__ == "__main__":
    for hosts in map(int, sys.argv[1:] or (4, 16)):
        measure(hosts)
