"""The pytest process: has each prefork fixture built once, and torn down after its last user.

A fixture is built by a job, so its crash or hang is reported as a test's would be. That job's
process then stays as a base. The next fixture is built in a fork of it, and so on: a stack, with
the longest-lived at the bottom. So a fixture that crashes takes no other with it.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from .._diagnostics.report import failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.job import Build, Fixture, Job
from .._model.settings import Settings
from .._process.base import Branch
from .._process.children import Children
from .._process.client import Pool
from .allocator import Allocator
from .context import Context
from .fork_servers import kind_of
from .launcher import Launcher
from .remote import Peers
from .servers import Servers
from .slot import NotBuilt, Slot

Stack = tuple[tuple[Fixture, Job], ...]  # each with a job that needs it
_Path = tuple[Hashable, ...]  # an origin, and the fixtures of a stack from its bottom


def plan_stacks(jobs: Sequence[Job]) -> dict[int, Stack]:
    """For jobs of one origin: the fixtures that each is forked with, by its index."""
    last_use = {fixture: job.index for job in jobs for fixture in job.prefork}
    in_file: dict[str, dict[Fixture, Job]] = {}
    for job in jobs:
        for fixture in job.prefork:
            in_file.setdefault(job.file, {}).setdefault(fixture, job)
    stacks: dict[int, Stack] = {}
    stack: dict[Fixture, Job] = {}
    for job in jobs:
        own = {each.home: each for each in job.prefork}
        for depth, each in enumerate(stack):
            is_over = each.rank and last_use[each] < job.index
            if is_over or own.get(each.home, each) != each or not each.is_in_scope_of(job.nodeid):
                stack = dict([*stack.items()][:depth])
                break
        new = {each: job for each in job.prefork if each not in stack}
        # One that outlasts them goes below them, even if it is not needed yet.
        highest = max((each.rank for each in new), default=0)
        for each, user in in_file[job.file].items():
            lasts = each.rank < highest and each.rank % 2 == 0 and last_use[each] > job.index
            lasts = lasts and each.is_in_scope_of(job.nodeid)
            if lasts and all(each.home != other.home for other in (*stack, *new)):
                new[each] = user
        stack |= dict(sorted(new.items(), key=lambda pair: pair[0].rank))
        needed = 1 + max([*stack].index(each) for each in job.prefork)
        stacks[job.index] = tuple(stack.items())[:needed]
    return stacks


@dataclass
class _Layer:
    """One built fixture, and the process that has it."""

    slot: Slot
    process: Children
    built: events.Built
    until: int = 0  # the index of its last user
    pool: Pool = field(init=False)

    def __post_init__(self) -> None:
        server, [child] = self.process.server, self.process.members
        self.pool = Pool(lambda: server.branch(Branch(), child.channel))


class PreforkFixtures:
    """The run's layers. Any slot's thread may ask for them."""

    def __init__(self, context: Context, allocator: Allocator, servers: Servers) -> None:
        self.notes: dict[str, None] = {}  # for the summary
        self._context = context
        self._allocator = allocator
        self._servers = servers
        self._lock = threading.Lock()
        self._stacks: dict[int, Stack] = {}
        self._files: dict[Hashable, tuple[str, ...]] = {}  # by origin
        self._until: dict[_Path, int] = {}
        self._layers: dict[_Path, _Layer] = {}  # each after the one below it
        self._failed: dict[tuple[Hashable, Fixture], str] = {}
        self._dead: list[_Layer] = []

    def plan(self, jobs: Sequence[Job]) -> None:
        by_origin: dict[Hashable, list[Job]] = {}
        for job in jobs:
            if job.prefork and (origin := self._servers.origin(job)):
                by_origin.setdefault(origin, []).append(job)
        for origin, own in by_origin.items():
            self._files[origin] = tuple({job.file: None for job in own})
            self._stacks |= (stacks := plan_stacks(own))
            for index, stack in stacks.items():
                for depth in range(len(stack)):
                    self._until[(origin, *dict(stack[: depth + 1]))] = index

    def pool_for(self, job: Job, slot: int) -> Pool | None:
        """That has the job's fixtures, or as many as it can be given. Raises NotBuilt."""
        if not (job.is_a_test and job.index in self._stacks):
            return None
        with self._lock:
            origin, pool = self._servers.origin(job), None
            path: _Path = (origin,)
            planned = path
            for fixture, user in self._stacks[job.index]:
                planned += (fixture,)
                layer = self._layer((*path, fixture), fixture, user, pool, slot)
                if layer is None:
                    if fixture in job.prefork:
                        raise NotBuilt(self._failed[origin, fixture])
                    continue
                layer.until = max(layer.until, self._until[planned])
                if why := layer.built.hazard or layer.built.refused.get(kind_of(job)):
                    self.notes[f"some tests build their prefork fixtures themselves: {why}"] = None
                    if fixture in job.prefork:
                        break
                else:
                    path, pool = (*path, fixture), layer.pool
            return pool

    def _layer(
        self, path: _Path, fixture: Fixture, user: Job, on: Pool | None, slot: int
    ) -> _Layer | None:
        if path in self._layers and not self._layers[path].process.is_quiet():
            self._dead += (self._layers.pop(p) for p in [*self._layers] if p[: len(path)] == path)
        if path not in self._layers and (path[0], fixture) not in self._failed:
            self._build(path, fixture, user, on, slot)
        return self._layers.get(path)

    def _build(
        self, path: _Path, fixture: Fixture, user: Job, on: Pool | None, number: int
    ) -> None:
        given = user.settings
        # On a TPU it takes the whole host, in case it does start the runtime.
        devices = None if self._allocator.host.is_exclusive else given.devices
        job = user._replace(
            settings=Settings(
                env=given.env, timeout=given.timeout, args=given.args, devices=devices
            ),
            batch=path,
            builds=Build(fixture.name, fixture.key, self._files[path[0]]),
            in_baseline=None,
        )
        launcher = Launcher(self._context, self._servers, number)
        slot = Slot(self._context, self._allocator, launcher, lambda *_: on)
        attempt = slot.run(job, job, Peers())
        if not attempt.outcome.failures and (process := slot.lend()):
            self._layers[path] = _Layer(slot, process, events.each(events.Built, attempt.log)[0])
            return
        slot.close()
        how = attempt.outcome.failures and failure_text(attempt, self._context.style)
        self._failed[path[0], fixture] = (
            f"the prefork fixture {fixture.name} failed: {how or 'its process ended'}"
        )

    def retire(self, last: Job | None) -> Iterator[Attempt]:
        """Tear down those that no job after ``last`` needs, or all. Yields how each ended."""
        while self._dead:
            yield from self._tear_down(self._dead.pop())
        for path, layer in reversed([*self._layers.items()]):
            if last is None or (layer.until <= last.index and not layer.pool.in_use):
                with self._lock:
                    is_ours = self._layers.pop(path, None)
                yield from self._tear_down(layer) if is_ours else ()

    def _tear_down(self, layer: _Layer) -> list[Attempt]:
        with contextlib.closing(layer.slot):
            layer.pool.close()
            return [*filter(None, [layer.slot.end_batch()])]
