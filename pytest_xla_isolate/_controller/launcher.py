"""The pytest process: starts a job's processes, from the servers that all slots share."""

import contextlib
import os
import sys
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path

from .._devices import confinement, discovery
from .._devices.hosts import Host
from .._model import events
from .._model.job import Job, Placement
from .._model.settings import LOCK_DIR_VARIABLE
from .._process.children import Children
from .._process.client import Pool, Program
from .._process.kernel import OomKills
from .._process.memory import MemoryLimit
from .allocator import Allocation
from .context import Context
from .fork_servers import ForkServers
from .interpreters import Interpreters
from .local import LocalProcesses
from .module_servers import ModuleServers

_WORTH_A_SPARE = 3  # uses of a pool. A second server costs as much as it saves in a few tests


class Servers:
    """Every base and fork server of the run. Hold ``lock`` to find a pool, or to take from one."""

    def __init__(self, context: Context) -> None:
        self.lock = threading.Lock()
        self._context = context
        self._interpreters = Interpreters(context)
        self._imported_here = ForkServers(context, self._interpreters, ())
        self._modules = ModuleServers(context, self._interpreters)

    @property
    def notes(self) -> list[str]:
        return [*self._imported_here.notes, *self._modules.notes]

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this before any test has run in this process: it may be forked now."""
        imported_here = [job for job in jobs if job.source is None]
        self._imported_here = ForkServers(self._context, self._interpreters, imported_here)

    def find(self, job: Job, host: Host) -> tuple[Pool, Program | None]:
        """With what its servers are to execute, if a fork will not do. Raises OSError."""
        self._context.pause(0)
        if job.source is None:
            return self._imported_here.for_job(job)
        return self._modules.for_job(job, job.source, host)

    def origin(self, job: Job) -> Hashable:
        """Equal for jobs whose processes can be forks of one. None if it needs one of its own."""
        settings, forks = job.settings, self._context.options.start != "fresh"
        if settings.fresh or not forks or sys.platform != "linux":
            return None
        if job.source is None:
            return "usual" if self._imported_here.is_usual(job) else (settings.env, job.file)
        return (
            None if job.source.hazard else (settings.env, job.file, settings.args, settings.devices)
        )

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in (self._interpreters, self._modules, self._imported_here):
                stack.callback(each.close)


class Launcher:
    """Starts one slot's processes, some ahead of their job, and gives each its placement."""

    def __init__(self, context: Context, servers: Servers, slot: int) -> None:
        self.slot = slot
        self._context = context
        self._servers = servers
        self._directories = context.directories
        self._oom = OomKills()
        self._last: Pool | None = None  # that has forked
        self._spare: Children | None = None  # of that pool

    def launch(self, job: Job, allocation: Allocation, pool: Pool | None) -> LocalProcesses:
        """``pool``: the one that has the job's prefork fixtures. Raises OSError."""
        scratch, plan = self._directories.scratch(), allocation.plan
        # One each, or a session fixture's mktemp(numbered=False) would work only once.
        temporary = [self._directories.temporary() for _ in plan.ranks]
        # A pytest run inside the test is already covered by the test's lease.
        nested = {LOCK_DIR_VARIABLE: os.path.join(scratch, "nested-locks")}
        changes = [nested | own | dict(job.settings.env) for own in allocation.variables]
        with self._servers.lock:
            pool, program = (pool, None) if pool else self._servers.find(job, allocation.host)
            children = self._take_spare(pool, len(changes)) or Children(
                pool.take(), scratch, changes, program, events.Sent
            )
        self._last = None if program else pool
        children.server.hold(self.slot, allocation.lease.descriptors)
        for index, ranks in enumerate(plan.ranks):
            placement = Placement(
                pytest_pid=os.getpid(),
                # The rest of env= has been set before the imports, which may have changed it since.
                changes={
                    name: changes[index][name] for name in nested | allocation.variables[index]
                },
                basetemp=temporary[index],
                junit_family=self._context.junit_family,
                backend=allocation.host.kind,
                spawned=plan.spawn,
                ranks=ranks,
                size=plan.size,
                process=index,
                processes=len(plan.ranks),
                devices=plan.devices,
                hosts=plan.hosts,
                framework=job.settings.framework,
                own_launch=None
                if any(n.startswith("TPU_") for n, _ in job.settings.env)
                else allocation.own_launch,
                dumps_graphs=job.has_a_budget,
                collectives=self._context.options.collectives,
                directory=allocation.directory or children.directory,
            )
            children.send(index, placement)
        pinned = confinement.pinned_memory(allocation.host, os.environ | dict(job.settings.env))
        limit = job.settings.memory_limit
        nodes = {node for chip in allocation.lease.chips for node in chip.nodes}

        def runtime_share(pid: int) -> int:
            return pinned if discovery.has_open(Path(f"/proc/{pid}"), nodes) else 0

        memory = MemoryLimit(limit, children, runtime_share) if limit else None
        return LocalProcesses(
            children, memory, self._oom, allocation.host.kind == "TPU", plan.size > 1
        )

    def fork_ahead(self, size: int) -> None:
        """For the next job, while this runs. A fork touches no device before its placement."""
        if size >= (os.cpu_count() or 1):
            return  # no core is idle, so it would only slow this job down
        if not self._spare and self._last and self._last.uses >= _WORTH_A_SPARE:
            with (
                self._servers.lock,
                contextlib.suppress(OSError),
            ):  # the next job will meet it again
                scratch = self._directories.scratch()
                self._spare = Children(self._last.take(), scratch, [{}] * size, None, events.Sent)

    def _take_spare(self, pool: Pool, size: int) -> Children | None:
        spare = self._spare
        if spare and pool is self._last and len(spare.members) == size and spare.is_intact():
            self._spare = None
            return spare
        self.close()
        return None

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.discard()
