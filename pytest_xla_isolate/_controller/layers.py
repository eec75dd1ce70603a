"""The pytest process: the cache of layers, from which every process of the run is started.

A job's processes are forked from the deepest layer on their way, and take the remaining steps
themselves. With no layer at all, a process is a new interpreter. See ``steps``.

A layer is made by a job of its own, so its crash or hang is reported as a test's would be, and has
a deadline. One that would be unsafe to fork is not kept, and is not tried again.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from .._diagnostics.report import failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.job import Fixture, Goal, Job
from .._model.settings import Settings
from .._model.steps import (
    Build,
    Collect,
    Interpreter,
    Preload,
    PytestProcess,
    StartPytest,
    Step,
    Steps,
)
from .._process import forking, kernel, loop
from .._process.children import Request
from .._process.client import ForkServer, Pool
from .allocator import Allocator
from .context import Context
from .debug_log import steps_text
from .interpreters import Interpreters
from .launcher import Origin
from .peers import Peers
from .plan import UNTIL_THE_END, Plan
from .slot import NotPrepared, Origins, Slot
from .stacks import Stack, plan_stacks

_MOST_MEMORY = 2 << 30  # of all layers together
_LEAST_SPARE = 1 << 30  # that they leave to the tests, in the machine or the container
_MOST_LAYERS = 48
_LEAST_PATIENCE, _MOST_PATIENCE = 60.0, 180.0  # for libraries; between them, the test's deadline


@dataclass(eq=False)
class _Layer:
    """A process that has stopped after its steps, and the fork servers that were made from it."""

    pool: Pool
    is_alive: Callable[[], bool]
    until: int  # the index of its last user
    slot: Slot | None = None  # that made it. None: it is a fork of the pytest process
    unseeded: dict[str | None, str] = field(default_factory=dict)
    size: int = 0
    used: int = 0  # a counter's value when it was last used
    users: set[object] = field(default_factory=set)


class Layers(Origins):
    """Every layer of the run, by the steps that led to it."""

    def __init__(self, context: Context, allocator: Allocator) -> None:
        self.notes: dict[str, None] = {}  # for the summary
        self.collected: list[events.Collected] = []  # by those that were made under an env
        self._context = context
        self._allocator = allocator
        self._plan = Plan(context, allocator.host)
        self._interpreters = Interpreters(context)
        self._layers: dict[Steps, _Layer] = {}
        self._under_way: set[Steps] = set()
        self._exiting: dict[_Layer, Steps] = {}  # they still need the layers below them
        self._stacks: dict[int, Stack] = {}  # by job
        self._failed: dict[tuple[Steps, Fixture], str] = {}
        self._ended: list[Attempt] = []
        self._count = itertools.count()
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._interpreters.close)

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this before any test has run in this process, which may be forked now."""
        if any(job.source is None for job in jobs):
            self._context.imported()  # now, before a test imports more
        plan, count = self._plan, self._allocator.count_processes
        users = [
            job
            for job in jobs
            if plan.could_use_the_pytest_process(job) and (job.prefork or count(job) == 1)
        ]
        if users:
            self._fork_this_process(users)
        plan.add(jobs, count)
        for steps, layer in self._layers.items():
            if layer.slot:
                layer.until = plan.last_use(steps)
        by_origin: dict[Steps, list[Job]] = {}
        for job in jobs:
            if job.prefork and plan.may_cache(job):
                by_origin.setdefault(plan.steps(job, None), []).append(job)
        for own in by_origin.values():
            self._stacks |= plan_stacks(own)

    def _fork_this_process(self, users: Sequence[Job]) -> None:
        context = self._context
        if (hazard := context.fork_safety.hazard()) and context.options.start == "auto":
            self._note(f"the pytest process cannot be forked, which costs an import: {hazard}")
            return
        many_forks = sum(not job.batch for job in users) >= forking.MANY
        inherited = forking.prepare(many_forks, streams=context.streams)
        for_ranks = any(job.settings.spawn or job.settings.devices for job in users)
        prepare = functools.partial(
            context.become_a_layer, for_ranks or self._allocator.host.simulated
        )
        with contextlib.suppress(OSError):  # each test tries on its own, and fails with the cause
            scratch = context.directories.scratch()
            base = ForkServer.forked(scratch, prepare, inherited)
            self._closing.callback(base.close)
            self._layers[PytestProcess(),] = _Layer(
                Pool(base.branch),
                base.is_alive,
                UNTIL_THE_END,
                unseeded=context.fork_safety.unseeded,
            )
            self._plan.has_the_pytest_process = True
            context.log(
                f"the pytest process is safe to fork, and is the layer of {len(users)} jobs"
            )

    def _note(self, text: str) -> None:
        self.notes[text] = None
        self._context.log(text)

    # Where a job's processes come from.

    async def find(self, job: Job, processes: int, user: Slot) -> list[Origin]:
        await self._forget_the_dead()
        has_fixtures = job.index in self._stacks and not job.skip
        if has_fixtures and (origin := await self._with_fixtures(job, processes, user)):
            return [origin] * processes
        if processes == 1:
            return [await self._origin(job, None, user)]
        ranks = self._plan.ranks(job, processes)
        return await self._context.loop.gather(self._origin(job, rank, user) for rank in ranks)

    def release(self, user: Slot) -> None:
        for layer in self._layers.values():
            layer.users.discard(user)

    def learn(self, job: Job, origin: Origin, variables: events.SetEarly) -> bool:
        return self._plan.learn(job, origin.all_steps, variables)

    async def list_tests(self, job: Job, user: Slot) -> Attempt:
        """The process that lists a file's tests stays as that file's layer, if it can."""
        await self._forget_the_dead()
        try:
            while True:
                origin = await self._origin(job, None, user)
                attempt = await self._run(job, origin, user, stays=self._plan.may_cache(job))
                if not self._should_try_again(job, origin, attempt):
                    return attempt
        except NotPrepared as error:
            return cast(Attempt, error.cause)  # a listing has no fixtures
        finally:
            self.release(user)
            await self._make_room()

    async def _origin(self, job: Job, rank: int | None, user: Slot) -> Origin:
        """Makes each layer on the way that is worth it. Raises NotPrepared."""
        plan = self._plan
        while True:
            steps = plan.steps(job, rank)
            origin = self._deepest(steps, job, user)
            ahead = range(len(steps) - len(origin.steps) + 1, len(steps) + 1)
            worthwhile = (
                steps[:depth]
                for depth in (ahead if plan.may_cache(job) else ())
                if plan.is_worth_a_layer(job, steps[:depth], (*steps, None)[depth])
            )
            if (wanted := next(worthwhile, None)) is None:
                return origin if job.goal is Goal.LISTING else _without_preloads(origin)
            if wanted in self._under_way:  # for another rank
                await loop.wait(until=functools.partial(self._under_way.isdisjoint, [wanted]))
            else:
                await self._make(job, self._deepest(wanted, job, user), user)

    def _deepest(self, steps: Steps, job: Job, user: Slot) -> Origin:
        """Start from the deepest layer on the way. That is kept until ``user`` releases it."""
        for depth in range(len(steps), 0, -1) if self._plan.may_cache(job) else ():
            if layer := self._layers.get(steps[:depth]):
                layer.users.add(user)
                layer.used = next(self._count)
                if not isinstance(steps[depth - 1], Build):  # whose stack says how long it lasts
                    layer.until = max(layer.until, self._plan.last_use(steps[:depth], job))
                return Origin(Request(layer.pool), steps[depth:], steps, steps[:depth])
        assert isinstance(steps[0], Interpreter)
        return Origin(self._interpreters.request(steps[0]), steps, steps)

    async def _make(self, job: Job, origin: Origin, user: Slot) -> None:
        steps, given = origin.all_steps, job.settings
        timeout = given.timeout and given.timeout + self._context.start_up_time()
        if isinstance(steps[-1], Interpreter | Preload):
            timeout = min(max(timeout or _MOST_PATIENCE, _LEAST_PATIENCE), _MOST_PATIENCE)
        elif job.source is None and not self._plan.is_shared(steps):
            origin = _without_preloads(origin)
        devices = steps[-1].devices if isinstance(steps[-1], Collect) else None
        attempt = await self._run(_for_a_layer(job, timeout, devices), origin, user)
        if attempt.outcome.failures and not self._should_try_again(job, origin, attempt):
            self._plan.unsafe.add(steps)
            if not isinstance(steps[-1], Preload):
                raise NotPrepared(dataclasses.replace(attempt, job=job))
            first_line = failure_text(attempt, self._context.style).partition("\n")[0]
            self._note(f"{_WITHOUT_A_LAYER[Preload]}: {first_line}")
        await self._make_room()

    def _should_try_again(self, job: Job, origin: Origin, attempt: Attempt) -> bool:
        found = events.of(events.SetEarly, attempt.log)
        return bool(found) and self.learn(job, origin, found[0])

    async def _run(self, job: Job, origin: Origin, user: Slot, stays: bool = True) -> Attempt:
        """Take the steps in a new process, and keep that if it has become a layer."""
        steps = origin.all_steps
        job = job._replace(batch=steps if stays else None)
        if job.goal is Goal.LAYER:
            origin = origin._replace(
                needs_a_lease=self._plan.may_start_a_runtime(job, origin.steps)
            )
        slot = Slot(self._context, self._allocator, _Given(origin), user.number)
        with contextlib.ExitStack() as stack:
            self._under_way.add(steps)
            stack.callback(self._under_way.discard, steps)
            on_failure = stack.enter_context(contextlib.ExitStack())
            on_failure.callback(slot.close)
            attempt = await slot.run(job, job, Peers())
            self.collected += events.of(events.Collected, attempt.log)
            for stayed in events.of(events.Stayed, attempt.log):
                if isinstance(steps[-1], Collect):
                    self._plan.note_the_import(job, is_safe=not stayed.hazard)
                if stayed.hazard:
                    self._plan.unsafe.add(steps)
                    self._note(f"{_WITHOUT_A_LAYER[type(steps[-1])]}: {stayed.hazard}")
                elif not attempt.outcome.failures and (process := slot.lend()):
                    await self._end(steps)  # pytest may list a file twice
                    [child] = process.members
                    pool = Pool(functools.partial(child.server.branch, child.channel))
                    is_planned = job.goal is not Goal.LISTING
                    until = job.index if is_planned else UNTIL_THE_END + next(self._count)
                    self._layers[steps] = _Layer(
                        pool, process.is_quiet, until, slot, stayed.unseeded, stayed.size
                    )
                    self._layers[steps].users.add(user)
                    self._context.log(f"is kept as the layer {steps_text(steps)}", job)
                    on_failure.pop_all()
        return attempt

    async def _with_fixtures(self, job: Job, processes: int, user: Slot) -> Origin | None:
        """The deepest layer that has one of the job's prefork fixtures. Its ranks share that."""
        origin, found = await self._origin(job, None, user), None
        base = steps = origin.all_steps
        for fixture, needed_by, until in () if origin.steps else self._stacks[job.index]:
            wanted = (*steps, _build(fixture, needed_by))
            is_new = wanted not in self._layers and wanted not in self._plan.unsafe
            if is_new and (base, fixture) not in self._failed:
                builder = job if fixture in job.prefork else needed_by
                await self._build(fixture, builder, base, steps, user)
            layer = self._layers.get(wanted)
            if layer:
                layer.until = max(layer.until, until)
                drawn = layer.unseeded.get(None) or layer.unseeded.get(job.file)
                if drawn and processes > 1:
                    self._note(f"{_WITHOUT_A_LAYER[Build]}: {drawn}, and ranks must differ")
                    break
                steps = wanted
                found = self._deepest(steps, job, user) if fixture in job.prefork else found
            elif fixture in job.prefork:
                if text := self._failed.get((base, fixture)):
                    raise NotPrepared(text)
                break
        return found

    async def _build(self, fixture: Fixture, job: Job, base: Steps, on: Steps, user: Slot) -> None:
        # On a TPU it takes the whole host, in case it does start the runtime.
        devices = None if self._allocator.host.is_exclusive else job.settings.devices
        own = _for_a_layer(job, job.settings.timeout, devices)._replace(builds=fixture.name)
        attempt = await self._run(own, self._deepest((*on, _build(fixture, job)), job, user), user)
        if attempt.outcome.failures:
            how = failure_text(attempt, self._context.style)
            self._failed[base, fixture] = f"the prefork fixture {fixture.name} failed: {how}"

    # Ending layers.

    async def retire(self, last: Job | None) -> list[Attempt]:
        """End the layers that no job after ``last`` needs, or all. Returns how each ended."""
        if last is None:
            await self._forget_the_dead()
            for layer in self._layers.values():
                layer.until, layer.users = -1, set()
        index = last.index if last else 0
        while over := [steps for steps in self._idle() if self._layers[steps].until <= index]:
            # Out of the cache before any other task runs, and may ask for one.
            layers = [*map(self._withdraw, over)]
            await self._context.loop.gather(map(self._await_the_exit, layers))
        ended, self._ended = self._ended, []
        return ended

    def _idle(self) -> list[Steps]:
        """The layers that nobody is using, and that no other layer was forked from."""
        alive = [*self._layers, *self._exiting.values()]
        below = {steps[:depth] for steps in alive for depth in range(1, len(steps))}
        return [
            steps for steps, layer in self._layers.items() if not (layer.users or steps in below)
        ]

    async def _make_room(self) -> None:
        """End layers until memory suffices: first the file that is needed last, as cheapest."""

        def dispensability(steps: Steps) -> tuple[bool, int]:
            layer, is_a_file = self._layers[steps], isinstance(steps[-1], Collect)
            return is_a_file, layer.until if is_a_file else -layer.used

        while self._is_full():
            idle = [steps for steps in self._idle() if not isinstance(steps[-1], _KEPT)]
            if not idle:
                return
            if not isinstance((steps := max(idle, key=dispensability))[-1], Collect):
                self._note("memory was short, so some environments were started twice")
            await self._end(steps)

    def _is_full(self) -> bool:
        sizes = [
            layer.size for steps, layer in self._layers.items() if not isinstance(steps[-1], _KEPT)
        ]
        is_short = kernel.spare_memory() < _LEAST_SPARE
        return is_short or len(sizes) > _MOST_LAYERS or sum(sizes) > _MOST_MEMORY

    async def _forget_the_dead(self) -> None:
        for dead in [steps for steps, layer in self._layers.items() if not layer.is_alive()]:
            above = [steps for steps in self._layers if steps[: len(dead)] == dead]
            for steps in sorted(above, key=len, reverse=True):
                await self._end(steps, was_lost=True)
            self._plan.has_the_pytest_process &= dead != (PytestProcess(),)

    async def _end(self, steps: Steps, was_lost: bool = False) -> None:
        if steps in self._layers:
            await self._await_the_exit(self._withdraw(steps), was_lost)

    def _withdraw(self, steps: Steps) -> _Layer:
        """Take a layer out of use, and have it begin to end."""
        layer = self._layers.pop(steps)
        self._exiting[layer] = steps
        layer.pool.dismiss()
        return layer

    async def _await_the_exit(self, layer: _Layer, was_lost: bool = False) -> None:
        """Record how a layer ends. A lost one counts only if it had a fixture."""
        steps = self._exiting[layer]
        self._context.log(f"the layer {steps_text(steps)} {'was lost' if was_lost else 'ends'}")
        with contextlib.ExitStack() as stack:
            stack.callback(self._exiting.pop, layer)
            if layer.slot:
                stack.callback(layer.slot.close)
            layer.pool.close()
            if layer.slot and (not was_lost or isinstance(steps[-1], Build)):
                self._ended += filter(None, [await layer.slot.end_batch()])

    def close(self) -> None:
        with self._closing:
            left = {layer: steps for steps, layer in self._layers.items()} | self._exiting
            for layer in sorted(left, key=lambda layer: len(left[layer])):
                if layer.slot:
                    self._closing.callback(layer.slot.close)
                self._closing.callback(layer.pool.close)
            self._layers.clear()


class _Given(Origins):
    """The origin of a job that makes a layer, which has been found already."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    async def find(self, job: Job, processes: int, user: Slot) -> list[Origin]:
        return [self._origin]


_KEPT = (PytestProcess, Build)  # they cannot be made again
_WITHOUT_A_LAYER: dict[type[Step], str] = {
    Interpreter: "some tests start in new interpreters, which is much slower",
    Preload: "some tests import their libraries themselves, which is much slower",
    StartPytest: "some tests load their conftest files themselves, which is slower",
    Collect: "some tests import their module themselves, which is slower",
    Build: "some tests build their prefork fixtures themselves",
}


def _for_a_layer(job: Job, timeout: float, devices: int | None) -> Job:
    settings = Settings(env=job.settings.env, timeout=timeout, devices=devices)
    return job._replace(
        goal=Goal.LAYER, settings=settings, skip=None, in_baseline=None, has_a_budget=False
    )


def _build(fixture: Fixture, job: Job) -> Build:
    return Build(fixture.name, fixture.key, job.address, tuple(own.key for own in job.prefork))


def _without_preloads(origin: Origin) -> Origin:
    """A process that is no layer for others gains nothing by importing ahead."""
    return origin._replace(steps=tuple(s for s in origin.steps if not isinstance(s, Preload)))
