"""The pytest process: starts a job's processes, from the servers that all slots share."""

import contextlib
import os
from pathlib import Path

from .._devices import confinement, discovery
from .._model import events
from .._model.job import Job, Placement
from .._model.settings import LOCK_DIR_VARIABLE
from .._process.children import Children
from .._process.client import Pool
from .._process.kernel import OomKills
from .._process.memory import MemoryLimit
from .allocator import Allocation
from .context import Context
from .local import LocalProcesses
from .servers import Servers

_WORTH_A_SPARE = 3  # uses of a pool. A second server costs as much as it saves in a few tests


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
                own_launch=allocation.own_launch,
                dumps_graphs=job.has_a_budget,
                collectives=self._context.options.collectives,
                directory=allocation.directory or children.directory,
                coverage=scratch if self._context.boot.coverage else None,
            )
            children.send(index, placement)
        pinned = confinement.pinned_memory(allocation.host, os.environ | dict(job.settings.env))
        limit = job.settings.memory_limit
        nodes = {node for chip in allocation.lease.chips for node in chip.nodes}

        def has_a_chip(pid: int) -> bool:
            return discovery.has_open(Path(f"/proc/{pid}"), nodes)

        memory = MemoryLimit(limit, children, pinned, has_a_chip) if limit else None
        return LocalProcesses(
            children, memory, self._oom, allocation.host.kind == "TPU", plan.size > 1
        )

    def fork_ahead(self, size: int) -> None:
        """For the next job, while this runs. A fork touches no device before its placement."""
        if size >= (os.cpu_count() or 1):
            return  # no core is idle, so it would only slow this job down
        if not self._spare and self._last and self._last.uses >= _WORTH_A_SPARE:
            # The next job will meet an error again.
            with self._servers.lock, contextlib.suppress(OSError):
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
