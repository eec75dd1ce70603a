"""The pytest process: takes one job at a time from the wait for its devices to its outcome."""

import abc
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from .._devices import leases, topology
from .._diagnostics import diagnosis, evidence
from .._model import events
from .._model.attempt import Attempt, Course, Evidence
from .._model.causes import Broken, Cause, Refused, Skipped, Unfinished
from .._model.facts import Facts
from .._model.hosts import Host
from .._model.job import Command, Goal, Job, ListTests, Quit, Run, Stay
from .._model.judge import Expected, judge
from .._model.outcome import Finding, Kind, Outcome, Verdict, combine, decide
from .._model.policy import apply_policy
from .._process import loop
from .._process.children import Children
from .allocator import Allocation, Allocator
from .context import Context
from .debug_log import settings_text
from .group import State, WorkerGroup
from .launcher import Launcher, Origin
from .peers import NotStartedElsewhere, Peers

_BUSY_FOR = 30.0  # seconds after its owner has gone, as users report it
_LONGEST_PAUSE = 4.0


class NotPrepared(Exception):
    """A layer that the job needs has failed. ``cause`` is a message, or the failed attempt."""

    def __init__(self, cause: str | Attempt) -> None:
        self.cause = cause


class Origins(abc.ABC):
    """Where a slot's processes come from."""

    @abc.abstractmethod
    async def find(self, job: Job, processes: int, user: "Slot") -> list[Origin]:
        """Each process's origin, kept until ``user`` releases it. Raises NotPrepared, OSError."""

    def release(self, user: "Slot") -> None:  # noqa: B027
        """The slot's processes are gone."""

    def learn(self, job: Job, origin: Origin, variables: events.SetEarly) -> bool:
        """Whether the job would now start in another way, in which those variables take effect."""
        return False


class Slot:
    """Runs jobs, one at a time. Other slots may be running others, in other tasks.

    It has an allocation and a group only while it runs a job, or between the jobs of a batch.
    ``_last`` is then the attempt that will answer for the group's exit if no job follows.
    """

    def __init__(
        self, context: Context, allocator: Allocator, origins: Origins, number: int
    ) -> None:
        self.number = number
        self.on_lease: Callable[[], None] = lambda: None
        self._context = context
        self._allocator = allocator
        self._origins = origins
        self._launcher = Launcher(context, number)
        self._allocation: Allocation | None = None
        self._group: WorkerGroup | None = None
        self._ranks: list[tuple[int, ...]] = []  # of each of the group's processes
        self._last: Attempt | None = None
        self._found: list[Origin] = []  # of each of the group's processes
        self._began: float | None = None  # the job's first try, after any wait for devices
        self._stays_busy = False
        self._early: Job | None = None  # that has begun before ``run`` was called for it
        self._marks: list[tuple[str, float]] = []  # as in ``Course``

    @property
    def is_empty(self) -> bool:
        return self._group is None

    @property
    def group_number(self) -> int | None:
        return self._group.number if self._group else None

    def begin_early(self, job: Job, following: Job | None) -> None:
        """If a lone process waits for that job, it begins now. No other job may be run first."""
        group, last = self._group, self._last
        needs_watching = job.settings.spawn or job.settings.memory_limit is not None
        if group and last and last.job.shares_with(job) and not needs_watching:
            assert self._allocation is not None
            self._early, self._began = job, time.time()
            self._marks = [("", time.monotonic())]
            self._begin(group, job, following)
            self._allocation.lease.rename(job.nodeid)

    async def run(self, job: Job, following: Job | None, peers: Peers) -> Attempt:
        """If ``following`` is of the same batch, the processes may stay for it."""
        notes: list[str] = []
        retries = itertools.count(1)
        self._began = self._began if self._early else None
        try:
            while True:
                began = time.monotonic()
                attempt = await self._recorded_attempt(job, following, peers)
                if self._would_start_otherwise(job, attempt, peers):
                    self._context.log("starts again: it set what a library had read", job)
                    self._release()
                    continue
                if job.skip and not (attempt.earlier or _has_begun(attempt)):
                    # The mark may be there because the test cannot start on this host.
                    host = self._allocator.host_for(job.settings)
                    attempt = self._not_started(job, host, Kind.SKIP, Skipped(job.skip.reason))
                was_busy = not attempt.earlier and diagnosis.was_busy(attempt)
                if agreed := peers.agree(attempt, was_busy and self._may_be_busy(began)):
                    self._stays_busy = was_busy and (bool(notes) or self._stays_busy)
                    return replace(agreed, notes=[*agreed.notes, *notes]) if notes else agreed
                # A runtime that failed to start stays failed, so each try needs new processes.
                if self._group and self._group.state is State.IDLE:
                    await self._group.stop()
                self._close_group()
                retry = next(retries)
                notes = [f"{job.nodeid}: the chip was still busy after its release: retry {retry}"]
                self._context.notify(notes[0])
                await loop.wait(min(leases.SETTLING * retry, _LONGEST_PAUSE))
        finally:
            if not (self._last and self._group and self._group.state is State.IDLE):
                self._release()

    def _would_start_otherwise(self, job: Job, attempt: Attempt, peers: Peers) -> bool:
        """Whether to restart a lone test that set a variable after a library had read it."""
        found = events.of(events.SetEarly, attempt.log)
        if not found or attempt.earlier or not self._group or peers.spans_hosts:
            return False
        return self._origins.learn(job, self._found[0], found[0])

    def _may_be_busy(self, when: float) -> bool:
        """Whether the chip may still be busy. After one wait in vain, later tests do not wait."""
        if self._allocation is None or self._stays_busy:
            return False
        return self._allocation.host.is_exclusive and when < self._allocation.freed + _BUSY_FOR

    async def _recorded_attempt(self, job: Job, following: Job | None, peers: Peers) -> Attempt:
        if not self._early:
            self._marks = [("", time.monotonic())]
        verdict = "interrupted"
        try:
            attempt = await self._attempt(job, following, peers)
            verdict = attempt.outcome.verdict.value
            return attempt
        finally:
            self._record(job, verdict)

    def _record(self, job: Job, verdict: str, since: int | None = None) -> None:
        """``since``: for processes that had stayed, where their exit begins in the log."""
        self._context.log(verdict or "its processes have exited", job)
        if record := self._context.record:
            group, now = self._group, time.monotonic()
            log = group.log[since:] if group else []
            ranks = self._ranks if group and job.settings.spawn else ()
            exits = not (group and group.state is State.IDLE)
            is_an_exit = since is not None
            record(
                Course(job, self.number, self._marks, log, now, ranks, verdict, exits, is_an_exit)
            )

    def _mark(self, stage: str) -> None:
        self._marks.append((stage, time.monotonic()))

    async def _attempt(self, job: Job, following: Job | None, peers: Peers) -> Attempt:
        host = self._allocator.host_for(job.settings)
        self._last = None
        if log := self._context.log:
            where = (
                f"the processes of group {self._group.number}" if self._group else "new processes"
            )
            log(f"slot {self.number}, on {host}, in {where}; settings: {settings_text(job)}", job)
        try:
            if self._group is None:
                attempt = await self._start(job, following, host, peers)
            else:
                assert self._allocation is not None
                self.on_lease()
                peers.meet(job, self._allocation, reusing=True)
                attempt = await self._run_in(self._group, job, following, peers)
            self._last = attempt
        except NotStartedElsewhere:
            attempt = self._not_started(job, host, Kind.UNFINISHED, Unfinished("start"))
        except NotPrepared as error:
            if isinstance(error.cause, Attempt):
                return error.cause
            attempt = self._not_started(job, host, Kind.FAILURE, Refused(error.cause))
        except topology.TooSmall as error:
            attempt = self._not_started(job, host, Kind.SKIP, Skipped(str(error)))
        except (topology.NoTopology, leases.LeaseError) as error:
            attempt = self._not_started(job, host, Kind.FAILURE, Broken("start", str(error)))
        except OSError as error:
            cause = Broken("start", f"the test's process could not be started: {error}")
            attempt = self._not_started(job, host, Kind.FAILURE, cause)
        return attempt

    async def end_batch(self, unless_for: Job | None = None) -> Attempt | None:
        """End processes that stayed for another job. Return their last one again.

        It has only the failures that are new, since the others have been reported.
        """
        group, last = self._group, self._last
        if group and self._early and not (unless_for and unless_for.nodeid == self._early.nodeid):
            try:
                await group.interrupt()
            finally:
                self._release()
            return None
        if group is None or last is None or last.job.shares_with(unless_for):
            return None
        try:
            self._marks = [("exit", time.monotonic())]
            await group.stop()
            self._record(last.job, "", since=len(last.log))
            again = self._conclude(group, last.job, last.began)
            failures = self._judge(group, last.job).failures  # too late for a mark to expect them
        finally:
            self._release()
        news = [failure for failure in failures if failure.order >= len(last.log)]
        return replace(again, outcome=decide(news, again.outcome.size))

    def lend(self) -> Children | None:
        """The processes that have stayed after a job, if any. They need no device any more."""
        if self._allocation is not None:
            self._allocation.lease.release()
        return self._group.local.children if self._group else None

    def close(self) -> None:
        with contextlib.closing(self._launcher):
            self._release()

    def _close_group(self) -> None:
        group, self._group, self._early = self._group, None, None
        if group is not None:
            group.close()

    def _release(self) -> None:
        allocation, self._allocation = self._allocation, None
        self._close_group()
        if allocation is not None:  # only now that the last process is gone
            allocation.lease.release()
        self._origins.release(self)

    async def _start(self, job: Job, following: Job | None, host: Host, peers: Peers) -> Attempt:
        if job.skip and not job.skip.is_watched:  # it should wait for no device
            return self._not_started(job, host, Kind.SKIP, Skipped(job.skip.reason))
        if job.goal is Goal.TEST and (refusal := self._context.options.refuse_host(host)):
            return self._not_started(job, host, Kind.FAILURE, Refused(refusal))
        if self._allocation is None:  # or this is another try
            self._allocation = await self._allocate(job, host)
        self.on_lease()
        self._mark("waiting for the other hosts" if self._context.options.pod else "")
        allocation, others = peers.meet(job, self._allocation, reusing=False)
        self._mark("start")
        self._ranks = list(allocation.plan.ranks)
        self._began = self._began or time.time()
        local = self._launcher.launch(job, allocation, self._found)
        self._group = WorkerGroup(local, others, self._context)
        return await self._run_in(self._group, job, following, peers)

    async def _allocate(self, job: Job, host: Host) -> Allocation:
        plan = self._allocator.plan(job.settings, host)
        self._allocator.refuse_if_held(host)
        self._mark("waiting for a layer")
        self._found = await self._origins.find(job, len(plan.ranks), self)  # may take leases too
        if not self._found[0].needs_a_lease:
            return self._allocator.without_devices(job, host, plan)
        self._mark("waiting for the lease")
        return await self._allocator.allocate(job, host, plan)

    async def _run_in(
        self, group: WorkerGroup, job: Job, following: Job | None, peers: Peers
    ) -> Attempt:
        assert self._allocation is not None
        began = self._began = self._began or time.time()
        early, self._early = self._early, None
        assert early is None or early.index == job.index
        if early is None:
            if group.jobs_run:
                self._allocation.lease.rename(job.nodeid)
            self._begin(group, job, following)
        await group.wait()
        if group.state is State.IDLE:
            goes_on = job.shares_with(following) and self._may_stay(group, job)
            if not (stay := peers.finish(job, goes_on, group.watch)):
                await group.stop(together=stay is not None)
        return self._conclude(group, job, began)

    def _begin(self, group: WorkerGroup, job: Job, following: Job | None) -> None:
        goes_on = job.shares_with(following)
        commands = self._commands(job, following if goes_on else None, group.has_peers)
        has_steps = not group.jobs_run and any(origin.steps for origin in self._found)
        waits_for_them = has_steps and (job.goal is Goal.TEST or job.settings.lasts)
        start_up = self._context.start_up_time() if waits_for_them else 0
        group.run(job, commands, goes_on or group.has_peers, start_up)
        if not goes_on and following and following.is_like(job):
            self._launcher.fork_ahead()

    def _commands(self, job: Job, following: Job | None, has_peers: bool) -> list[Command]:
        """``following``: the job that the processes are to stay for."""
        if job.goal is Goal.TEST:
            return [self._run_command(job, following, has_peers)]
        if job.finish:
            return [job.finish, Quit()]
        commands: list[Command] = [ListTests()] if job.goal is Goal.LISTING else []
        if following is None:
            return [*commands, Quit()]
        return commands if job.settings.lasts else [*commands, Stay()]

    def _run_command(self, job: Job, following: Job | None, has_peers: bool) -> Run:
        settings = job.settings
        return Run(
            test=job.address,
            then=following.address if following and following.goal is Goal.TEST else None,
            tmp_path=self._context.directories.temporary() if settings.spawn else None,
            expects_exit=settings.expected_exit is not None,
            has_a_memory_limit=settings.memory_limit is not None,
            execution_count=job.execution_count,
            waits=has_peers or following is not None,
            edits=job.edits,
            earlier_results=job.earlier_results,
            prefork=tuple(fixture.key for fixture in job.prefork),
            last_of=job.last_of,
            may_be_called_idle=settings.marked or settings.spawn or not settings.lasts,
        )

    def _may_stay(self, group: WorkerGroup, job: Job) -> bool:
        if job.goal is not Goal.TEST:
            return not any(stayed.hazard for stayed in events.of(events.Stayed, group.log))
        if group.failed_as_expected or events.of(events.DeviceLost, group.log):
            return False
        # A rerun needs a new process, and after -x their exit must be this test's to answer for.
        # But a lasting process has a session to finish, unless it could run ahead of pytest.
        stays_to_finish = job.settings.lasts and self._context.options.jobs == 1
        endings = {ending.how for ending in events.of(events.EndsRun, group.log)}
        if endings and ("exit" in endings or job.settings.spawn or not stays_to_finish):
            return False
        final = job.execution_count is not None or (
            self._context.stops_at_failures and not stays_to_finish
        )
        if final or group.has_peers or len(self._ranks[0]) > 1:
            judged = self._judge(group, job)
            outcome, _ = self._apply_policy(judged, group, job)
            return Verdict.FAILED not in (judged.verdict, outcome.verdict)
        return True

    def _judge(self, group: WorkerGroup, job: Job) -> Outcome[Cause]:
        exits = group.state is not State.IDLE
        expected = Expected(
            job.settings.expected_exit, self._context.setup_only, job.goal is not Goal.TEST, exits
        )
        return combine(judge(group.log, index, expected) for index in range(group.local.size))

    def _apply_policy(
        self, judged: Outcome[Cause], group: WorkerGroup, job: Job
    ) -> tuple[Outcome[Cause], Facts]:
        assert self._allocation is not None
        if any(len(ranks) > 1 for ranks in self._ranks):  # threads race for one compile
            job = job._replace(in_baseline=None)
        context, host, earlier = self._context, self._allocation.host, _earlier(group, job)
        return apply_policy(
            judged, group.log, job, context.options, host, context.baseline, earlier
        )

    def _conclude(self, group: WorkerGroup, job: Job, began: float) -> Attempt:
        log, earlier, children = list(group.log), _earlier(group, job), group.local.children
        judged = self._judge(group, job)
        outcome, facts = self._apply_policy(judged, group, job)
        for index, event in log:
            if isinstance(event, events.Renumbered):
                self._ranks[index] = event.ranks
        found: list[Evidence] = [
            evidence.gather(member.traces, member.pid, with_dumps=bool(judged.failures))
            for member in children.members
        ]
        ranks = tuple(self._ranks) if job.settings.spawn else ()
        leftovers = [] if events.of(events.Stopped, log) else children.leftovers
        for pid, _ in children.leftovers:
            self._context.log(f"pid {pid} got SIGKILL, since it was left behind", job)
        attempt = Attempt(
            job, outcome, facts, log, began, found, ranks, earlier, leftovers, group=group.number
        )
        if outcome.failures:
            attempt = replace(attempt, before=group.history.so_far())
        if not job.is_a_trial:
            attempt = self._keep_logs(attempt, group)
        if group.state is State.IDLE:
            for traces in group.local.traces:
                traces.forget_ended_workers()
        return attempt

    def _keep_logs(self, attempt: Attempt, group: WorkerGroup) -> Attempt:
        root = self._context.options.logs
        try:
            if root is None and attempt.outcome.failures and not diagnosis.is_ordinary(attempt):
                root = self._context.directories.temporary("logs")  # for what the report leaves out
            if root is None:
                return attempt
            return replace(attempt, kept=str(evidence.keep(root, attempt, group.local.traces)))
        except OSError as error:
            note = f"{attempt.job.nodeid}: its logs could not be kept: {error}"
            return replace(attempt, notes=[note])

    def _not_started(self, job: Job, host: Host, kind: Kind, cause: Cause) -> Attempt:
        self._context.log(f"not started: {cause}", job)
        judged = decide([Finding(kind, cause)])
        outcome, facts = apply_policy(judged, [], job, self._context.options, host)
        return Attempt(job, outcome, facts, [], time.time())


def _earlier(group: WorkerGroup, job: Job) -> int:
    """How many tests its processes ran before that job."""
    return group.tests_run - (job.goal is Goal.TEST)


def _has_begun(attempt: Attempt) -> bool:
    return any(phase.name == "setup" for phase in events.of(events.Phase, attempt.log))
