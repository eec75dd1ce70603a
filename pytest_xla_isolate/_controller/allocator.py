"""The pytest process: gets a job its devices, or the reason why it cannot have them."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import _frameworks
from .._devices import confinement, discovery, leases, topology
from .._devices.lock_files import DEFAULT_DIRECTORY
from .._fork_safety import ForkSafety
from .._model.hosts import CPU, Host
from .._model.job import Job
from .._model.settings import MAX_JOBS, Options, Settings
from .._process import loop


@dataclass(frozen=True)
class Allocation:
    """A lease, and how the job's processes are to use it."""

    host: Host
    plan: topology.Plan
    lease: leases.Lease
    variables: list[confinement.Variables]  # of each process
    freed: float  # when the chips' last owner left, by the monotonic clock
    own_launch: list[confinement.Variables] | str | None = None  # see ``for_own_launch``
    directory: str | None = None  # that ranks on several simulated hosts share
    fixed: dict[str, str] = field(default_factory=dict)  # variables that outrank the test's env=


class Allocator:
    """Knows the host, and whether the pytest process has taken its device."""

    def __init__(
        self,
        options: Options,
        fork_safety: ForkSafety,
        notify: Callable[[str], None],
        environment: Mapping[str, str] = os.environ,
        root: Path = Path("/"),
    ) -> None:
        """``root``: where sysfs and /dev are."""
        self._root = root
        self._options = options
        self._fork_safety = fork_safety
        self._notify = notify
        self._leases: list[leases.Lease] = []
        self._processes: dict[Settings, int] = {}
        self._environment = dict(environment)
        self.host = discovery.host()
        discovery.settle(self.host)
        self._may_reach_a_tpu = discovery.may_reach_a_tpu(environment, root)
        self._node_opener: str | None = None
        self.look_for_a_runtime("collection")

    def look_for_a_runtime(self, culprit: str) -> None:
        """Call this after anything that ran here and could have taken the TPU."""
        if self.host.is_exclusive:
            self._fork_safety.check_the_runtime(culprit)
            nodes = {node for chip in self.host.usable for node in chip.nodes}
            if not self._node_opener and discovery.has_open(Path("/proc/self"), nodes):
                self._node_opener = f"{culprit} opened the TPU"

    def host_for(self, settings: Settings) -> Host:
        if self.host.simulated:
            return self.host
        if settings.framework == "jax" and self._keeps_jax_on_the_cpu(settings):
            return CPU  # JAX's ranks leave the TPU to torch_xla
        if dict(settings.env).keys().isdisjoint(discovery.DEVICE_VARIABLES):
            return self.host
        return discovery.discover(self._environment, self._root, dict(settings.env))

    def _keeps_jax_on_the_cpu(self, settings: Settings) -> bool:
        return discovery.keeps_jax_on_the_cpu(self._environment | dict(settings.env))

    def fixed_variables(self, settings: Settings, host: Host) -> dict[str, str]:
        """The variables that keep every framework off a TPU for which the job has no lease.

        Where there is no TPU we set none, so a framework that finds a GPU may use it.
        """
        is_near = (
            self._may_reach_a_tpu or host.simulated or discovery.names_a_tpu(dict(settings.env))
        )
        return _frameworks.cpu_variables(None) if host.kind == "CPU" and is_near else {}

    def plan(self, settings: Settings, host: Host) -> topology.Plan:
        """Raises TooSmall or NoTopology."""
        framework = _frameworks.of_ranks(settings.framework)
        finds_its_chips = settings.spawn and framework.finds_its_chips()  # which searches the disk
        names_chips = host.is_exclusive and confinement.names_chips(dict(settings.env))
        return topology.plan(
            host,
            settings.spawn,
            settings.nprocs,
            settings.devices,
            settings.resets_tpu or names_chips,
            topology.Ranks(framework.rank_is_a_process, finds_its_chips),
            self._options.pod,
            self._options.pod_index or 0,
        )

    def count_processes(self, job: Job) -> int:
        """How many processes the job has on this host. A job that cannot run has one."""
        if job.settings not in self._processes:
            self._processes[job.settings] = 1
            with contextlib.suppress(topology.TooSmall, topology.NoTopology):
                plan = self.plan(job.settings, self.host_for(job.settings))
                self._processes[job.settings] = len(plan.ranks)
        return self._processes[job.settings]

    def count_at_once(self, job: Job) -> int:
        """How many such jobs the host has room for."""
        with contextlib.suppress(topology.TooSmall, topology.NoTopology):
            if (host := self.host_for(job.settings)).is_exclusive:
                plan = self.plan(job.settings, host)
                return 1 if plan.alone else len(plan.choices)
        return MAX_JOBS

    def refuse_if_held(self, host: Host) -> None:
        """Raise LeaseError if the pytest process itself has the device."""
        if taken := self._holder(host):
            raise leases.LeaseError(
                f"the pytest process holds the device itself: {taken}\n\n"
                "A runtime keeps its chips until its process exits. Run with --xla-isolate=shared:"
                " the pytest process then stays on the CPU, and conftests and test modules get the"
                " device. Or move that work into a fixture, and ask pytest_xla_isolate.host() about"
                " the host."
            )

    def without_devices(self, job: Job, host: Host, plan: topology.Plan) -> Allocation:
        """An allocation with no lease, for steps that are known to start no runtime."""
        count = job.settings.devices if host.kind == "CPU" else None
        variables: confinement.Variables = {**_frameworks.cpu_variables(count)} if count else {}
        lease, fixed = leases.Lease([], (), job.nodeid), self.fixed_variables(job.settings, host)
        return Allocation(host, plan, lease, [variables], -math.inf, fixed=fixed)

    async def allocate(self, job: Job, host: Host, plan: topology.Plan) -> Allocation:
        """Raises NoTopology, LeaseError or OSError."""
        settings = job.settings
        is_apart = self._options.pod and plan.hosts == 1 and host.is_exclusive
        hosts = len(self._options.pod)
        single = confinement.as_a_single_host(host, hosts, self._environment) if is_apart else {}
        inherited = {k: v for k, v in (self._environment | single).items() if v is not None}
        lease = await self.lease(job.nodeid, host, plan)
        try:
            ports = _free_ports(
                max(len(plan.ranks), len(lease.chips)) + 1 if plan.spawn or lease.chips else 0
            )
            variables = confinement.for_processes(host, plan, lease.chips, ports, inherited)
        except (OSError, topology.NoTopology):
            lease.release()
            raise
        variables = [single | own for own in variables]
        if confinement.names_chips(dict(settings.env)):  # our choice must not contradict it
            variables = [own | dict.fromkeys(confinement.VISIBLE) for own in variables]
        if host.kind == "CPU":
            for own, ranks in zip(variables, plan.ranks, strict=True):
                if count := plan.devices or (len(ranks) if plan.spawn else None):
                    own.update(_frameworks.cpu_variables(count))
        elif settings.devices and self._keeps_jax_on_the_cpu(settings):  # or it would have only one
            variables[0].update(_frameworks.by_module("jax").cpu_variables(settings.devices))
        own_launch = None
        lays_out_its_own = any(name.startswith("TPU_") for name, _ in settings.env)
        if host.kind == "TPU" and not (plan.spawn or lays_out_its_own):
            own_launch = confinement.for_own_launch(
                host, settings.devices, lease.chips, ports, inherited
            )
        freed, fixed = time.monotonic() - lease.rested, self.fixed_variables(settings, host)
        return Allocation(host, plan, lease, variables, freed, own_launch, fixed=fixed)

    def _holder(self, host: Host) -> str | None:
        """What has given the device to this process. A CPU runtime leaves a real TPU free."""
        runtime = self._fork_safety.runtime if host.is_exclusive else None
        is_simulated_here = host.simulated and self._options.isolate != "shared"
        if runtime and (is_simulated_here or "TPU" in _frameworks.started_backends()):
            line = self._fork_safety.runtime_start.line
            return f"{runtime}\n  {line}" if line else runtime
        return self._node_opener if host.is_exclusive else None

    async def lease(self, test: str, host: Host, plan: topology.Plan) -> leases.Lease:
        root = self._options.lock_dir or DEFAULT_DIRECTORY
        wait = leases.Wait(
            self._options.lock_timeout,
            lambda text: self._notify(f"{test}: {text}"),
            lambda: any(own.is_held for own in self._leases),
        )
        with contextlib.closing(leases.tries(root, host, plan, test, wait)) as tries:
            while not isinstance(result := next(tries), leases.Lease):
                await loop.wait(result)
        self._leases = [result, *(own for own in self._leases if own.is_held)]
        return result


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]
