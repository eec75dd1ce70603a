"""The pytest process: starts a job's processes, and sends each its placement and its steps."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._devices import confinement, discovery
from .._model import events, hosts
from .._model.job import Goal, Job, Placement
from .._model.settings import LOCK_DIR_VARIABLE
from .._model.steps import Interpreter, Steps
from .._process.children import Children, Request
from .._process.client import Pool
from .._process.kernel import OomKills
from .._process.memory import MemoryLimit
from .allocator import Allocation
from .context import Context
from .debug_log import steps_text, variables_text
from .local import LocalProcesses

_WORTH_A_SPARE = 3  # uses of a pool. A second server costs as much as it saves in a few tests


class Origin(NamedTuple):
    """How one process comes to be: from a layer or as a new interpreter, then by these steps."""

    request: Request
    steps: Steps
    all_steps: Steps  # with those that its layer has taken
    taken: Steps = ()  # those of its layer
    needs_a_lease: bool = True


class Launcher:
    """Starts one slot's processes, some ahead of their job, and gives each its placement."""

    def __init__(self, context: Context, slot: int) -> None:
        self._slot = slot
        self._context = context
        self._directories = context.directories
        self._oom = OomKills()
        self._cores = os.cpu_count() or 1
        self._last: list[Pool] = []  # that have forked the last job's processes
        self._spare: Children | None = None  # of those pools

    def launch(self, job: Job, allocation: Allocation, origins: Sequence[Origin]) -> LocalProcesses:
        """Raises OSError."""
        scratch, plan = self._directories.scratch(), allocation.plan
        # One each, or a session fixture's mktemp(numbered=False) would work only once.
        temporary = [self._directories.temporary() for _ in plan.ranks]
        # A pytest run inside the test is already covered by the test's lease.
        nested = {LOCK_DIR_VARIABLE: os.path.join(scratch, "nested-locks")}
        # The rest of env= is set by the steps, before the imports, which may change it.
        env = dict(job.settings.env)
        changes = [
            {name: env.get(name, value) for name, value in (nested | own).items()}
            | allocation.fixed
            for own in allocation.variables
        ]
        # A layer that started with this job's variables could not undo them for its forks.
        requests = [
            origin.request._replace(
                changes=own if job.goal is not Goal.LAYER else {**allocation.fixed}
            )
            for origin, own in zip(origins, changes, strict=True)
        ]
        pools = [] if any(request.program for request in requests) else [r.pool for r in requests]
        children = self._take_spare(pools) or Children(requests, scratch, events.Sent)
        self._last = pools
        for member in children.members if allocation.lease.descriptors else ():
            member.server.hold(self._slot, allocation.lease.descriptors)
        for index, ranks in enumerate(plan.ranks):
            placement = Placement(
                pytest_pid=os.getpid(),
                changes=changes[index],
                basetemp=temporary[index],
                junit_family=self._context.junit_family,
                host=hosts.to_plain(allocation.host),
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
                is_a_trial=job.is_a_trial,
            )
            steps = (step for step in origins[index].steps if not isinstance(step, Interpreter))
            children.send(index, placement, *steps)
        if self._context.log:
            self._log(job, allocation, origins)
        memory = _memory_limit(job, allocation, children)
        return LocalProcesses(
            children, memory, self._oom, allocation.host.kind == "TPU", plan.size > 1
        )

    def _log(self, job: Job, allocation: Allocation, origins: Sequence[Origin]) -> None:
        log, lease = self._context.log, allocation.lease
        what = "the whole host" if allocation.plan.alone else "a share of the host"
        chips = [chip.number for chip in lease.chips]
        log(f"leased {what}, chips {chips}" if lease.descriptors else "needs no lease", job)
        for index, (origin, variables) in enumerate(zip(origins, allocation.variables)):  # noqa: B905
            how = f"a fork of {steps_text(origin.taken)}" if origin.taken else "a new interpreter"
            log(
                f"process {index} is {how}, and takes {steps_text(origin.steps)};"
                f" variables: {variables_text(variables.items())}",
                job,
            )

    def fork_ahead(self) -> None:
        """Fork the next job's processes early. A fork touches no device before its placement."""
        if self._spare or not 0 < len(self._last) < self._cores:
            return  # with no core idle, it would only slow this job down
        if all(pool.uses >= _WORTH_A_SPARE for pool in self._last):
            with contextlib.suppress(OSError):  # the next job will meet that error again
                requests = [*map(Request, self._last)]
                self._spare = Children(requests, self._directories.scratch(), events.Sent)

    def _take_spare(self, pools: list[Pool]) -> Children | None:
        spare = self._spare
        if spare and pools == self._last and spare.is_intact():
            self._spare = None
            return spare
        self.close()
        return None

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.discard()


def _memory_limit(job: Job, allocation: Allocation, children: Children) -> MemoryLimit | None:
    if not (limit := job.settings.memory_limit):
        return None
    pinned = confinement.pinned_memory(allocation.host, os.environ | dict(job.settings.env))
    nodes = {node for chip in allocation.lease.chips for node in chip.nodes}

    def has_a_chip(pid: int) -> bool:
        return discovery.has_open(Path(f"/proc/{pid}"), nodes)

    return MemoryLimit(limit, children, pinned, has_a_chip)
