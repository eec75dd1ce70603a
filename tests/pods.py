"""Starts several pytest runs on loopback, as the hosts of a slice."""

import socket


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(suite, *options_by_host, size=None, host="v5e-1", **env):
    pod = ",".join(["127.0.0.1"] * (size or len(options_by_host)))
    common = f"--xla-simulate={host} --xla-pod={pod} --xla-pod-port={free_port()}"
    return [
        suite.start(
            *f"{common} --xla-pod-index={i} --xla-lock-dir=locks{i} {own}".split(),
            HOST=str(i),
            **env,
        )
        for i, own in enumerate(options_by_host)
    ]
