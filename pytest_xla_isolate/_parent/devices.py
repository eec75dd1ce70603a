"""The pytest process: gets a test its devices, or the reason why it cannot have them."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from .. import _frameworks
from .._devices import discovery, hosts, leases, topology
from .._devices.discovery import discover
from .._devices.lock_files import DEFAULT_DIRECTORY
from .._devices.topology import Variables, as_a_single_host, for_processes
from .._hazards import Hazards
from .._settings.options import OPTIONS
from .._settings.per_test import Settings
from .notices import say


@dataclass(frozen=True)
class Allotment:
    host: hosts.Host
    plan: topology.Plan
    lease: leases.Lease
    variables: list[Variables]  # of each process
    directory: str | None = None  # that ranks on several simulated hosts share


class Devices:
    def __init__(self, config: pytest.Config, hazards: Hazards) -> None:
        self._config = config
        self._options = config.stash[OPTIONS]
        self._hazards = hazards
        self._environment = dict(os.environ)
        self.host = discovery.host()
        discovery.settle(self.host)
        self._node_opener: str | None = None
        self.look_for_a_runtime("collection")

    def look_for_a_runtime(self, culprit: str) -> None:
        """Call this after anything that ran here and could have taken the TPU."""
        if self.host.is_exclusive:
            self._hazards.check(culprit)
            nodes = {node for chip in self.host.usable for node in chip.nodes}
            if not self._node_opener and discovery.has_open(Path("/proc/self"), nodes):
                self._node_opener = f"{culprit} opened the TPU"

    def host_for(self, settings: Settings) -> hosts.Host:
        if self.host.simulated or "PJRT_DEVICE" not in dict(settings.env):
            return self.host
        merged = self._environment | dict(settings.env)
        return discover({name: value for name, value in merged.items() if value is not None})

    def allot(self, item: pytest.Item, settings: Settings, host: hosts.Host) -> Allotment:
        """Raises TooSmall, NoTopology, LeaseError or OSError."""
        pod, index = self._options.pod, self._options.pod_index
        if settings.spawn and pod and index is not None:
            plan = topology.plan_pod(host, settings.nprocs, len(pod), index)
        elif settings.spawn:
            plan = topology.plan_spawn(host, settings.nprocs)
        else:
            plan = topology.plan_isolated(host, settings.devices, settings.resets_tpu)
        if host.is_exclusive and (taken := self._hazards.runtime or self._node_opener):
            raise leases.LeaseError(
                f"the pytest process holds the device itself: {taken}\n\n"
                "A runtime keeps its chips until its process exits. Move work that runs at import"
                " into a fixture, ask pytest_xla_isolate.host() in skipif conditions, and mark"
                " each test that uses the device with @xla_isolated."
            )
        lease = self.lease(item, host, plan)
        try:
            ports = _free_ports(len(plan.ranks) + 1 if plan.spawn or lease.chips else 0)
        except OSError:
            lease.release()
            raise
        variables = for_processes(host, plan, lease.chips, ports, self._environment)
        if pod and plan.hosts == 1 and host.is_exclusive:
            variables = [as_a_single_host(host) | own for own in variables]
        if host.kind == "CPU":
            for own, ranks in zip(variables, plan.ranks, strict=True):
                if count := len(ranks) if plan.spawn else plan.devices:
                    own.update(_frameworks.cpu_variables(count))
        return Allotment(host, plan, lease, variables)

    def lease(self, item: pytest.Item, host: hosts.Host, plan: topology.Plan) -> leases.Lease:
        root = self._options.lock_dir or DEFAULT_DIRECTORY
        timeout = self._options.lock_timeout
        return leases.acquire(root, host, plan, item.nodeid, timeout, lambda text: say(item, text))


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]
