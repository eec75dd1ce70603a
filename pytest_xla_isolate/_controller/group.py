"""The pytest process: the participants that run a job, or a batch of jobs, under one lease.

    STARTING --run--> RUNNING --all have finished, and wait for a command-------> IDLE
                       |   ^-----------------------------run--------------------- |
                       +--> STOPPING <--------------------stop--------------------+
                               +--close--> CLOSED

A running job is given up as soon as it cannot pass, since the other ranks would wait for the
failed one until the deadline. After an expected failure they may still fail it, so they go on
until they finish, or are seen to wait for a peer. After a failed teardown they may end their calls.

Stopping then escalates: a process is asked to tear down; if it does not react, or its teardown
takes too long, it gets SIGTERM; and then SIGKILL. Every wait on the way has a limit.
"""

import enum
import functools
import itertools
import math
import signal
from collections.abc import Awaitable, Callable, Hashable, Sequence
from time import monotonic
from typing import Protocol

from .._model import events
from .._model.history import History
from .._model.job import Command, Goal, Job, Quit
from .._process.traces import STOP_SIGNAL
from .._process.tree import KILL_LIMIT
from .context import Context
from .debug_log import event_text
from .local import LocalProcesses
from .waiting import Standstill

_NUMBERS = itertools.count(1)
_TICK = 0.1  # how often participants that cannot wake us are asked
_SLOW = 60.0
_TO_FAIL_ALIKE = 0.2  # seconds for ranks that are about to fail in the same way to report it
TO_SKIP_ALIKE = 30.0  # after that, the others are taken to be waiting for the rank that skipped
_MAY_LEAVE = 1e9  # an endless grace, like math.inf, but ranks that are done may exit
_TO_HANG_ALIKE = 1.0
_TO_LEARN_THE_CAUSE = 0.5  # of a secondary failure, which may turn out to be an expected one
_CHECK_WAITS = 0.5
_TO_REACT = 0.8
_TO_TEAR_DOWN = 3.0
_TO_TERMINATE = 0.3
_TO_ANSWER = 3.0  # for the fork server, once there is nothing left to wait for

_Action = Callable[[], Awaitable[None] | None]  # of a timer


class Participant(Protocol):
    """Something that takes part in a job, and yields events."""

    def send(self, command: Quit) -> None: ...

    def receive(self) -> events.Log: ...


class State(enum.Enum):
    """Where a group is in its life."""

    STARTING = enum.auto()
    RUNNING = enum.auto()
    IDLE = enum.auto()
    STOPPING = enum.auto()
    CLOSED = enum.auto()


class _Timer(enum.Enum):
    """What a group may be waiting out."""

    DEADLINE = enum.auto()
    CALL = enum.auto()  # the limit on the body alone
    SLOW = enum.auto()
    SKIP = enum.auto()
    SECONDARY = enum.auto()
    WAITS = enum.auto()
    CALLED_OFF = enum.auto()
    INTERRUPTED = enum.auto()


_NEXT = {
    State.STARTING: {State.RUNNING},
    State.RUNNING: {State.IDLE, State.STOPPING},
    State.IDLE: {State.RUNNING, State.STOPPING},
}


class WorkerGroup:
    """Follows its participants through each job, and ends them.

    ``log`` has the events of the present job, or of the last. That, the timers and what is known
    of each process's progress all begin anew with ``run``.
    """

    def __init__(
        self,
        local: LocalProcesses,
        others: Sequence[Participant],
        context: Context,
    ) -> None:
        self.state = State.STARTING
        self.local = local
        self.number = next(_NUMBERS)
        self.jobs_run = self.tests_run = 0
        self.history = History()  # up to the present job
        self._others = others
        self._context = context
        self.has_peers = local.size > 1 or bool(others)

    def run(self, job: Job, commands: Sequence[Command], stays: bool, start_up: float) -> None:
        """Begin a job. ``wait`` sees it through.

        ``stays``: its processes then wait for a command. ``start_up``: the seconds that they may
        take over their steps, beyond the deadline, which begins anew with the test.
        """
        self._enter(State.RUNNING)
        if self.jobs_run:
            self.history.add(self._job, self.log)
        self.jobs_run += 1
        self.tests_run += job.goal is Goal.TEST
        self.log: events.Log = []
        self._job: Job = job
        self._timers = _Timers()
        self._stays = stays
        self._start_up = start_up
        self._phases: list[events.Stage] = ["start"] * self.local.size
        self._finished: set[int] = set()
        self._skipped: set[int] = set()
        self._lost_a_peer: set[int] = set()
        self._may_crash: set[int] = set()  # as an xfail mark expects
        self._at_the_prompt: int | None = None
        self._given_up = self.failed_as_expected = self._failed_in_teardown = False
        self.local.begin()
        self.local.send(*commands)

    async def wait(self) -> None:
        """Return once the group is IDLE, or is STOPPING with no process left."""
        self._start_timers()  # only now: a process can be held up until we read what it sends
        await self._follow(lambda: self._stays and self._all_have_finished())
        if self._stays and not self._given_up and len(self.local.running()) == self.local.size:
            self._enter(State.IDLE)
        else:
            await self._stop()

    def watch(self) -> None:
        """While IDLE: note a process that has died, and what the other hosts say."""
        self._note_news()

    async def stop(self, together: bool = True) -> None:
        """End an IDLE group. How it ends is added to its last job's log.

        ``together``: the ranks of all other hosts are told the same.
        """
        self._start_timers()
        if self._context.interrupted.is_set():
            self._timers.set(_Timer.INTERRUPTED, _TO_REACT, self._give_up)
        if not together:
            self.local.send(Quit(grace=math.inf))
        await self._stop()

    async def interrupt(self) -> None:
        """End the job, which gets the time to tear down. Another Ctrl-C cuts that short."""
        self._give_up()
        await self._terminate()

    def close(self) -> None:
        """From any state. No process is left afterwards, and none of their files."""
        self.state = State.CLOSED
        self.local.children.close()

    def _enter(self, state: State) -> None:
        assert state in _NEXT[self.state], (self.state, state)
        self.state = state

    def _send(self, command: Quit) -> None:
        for participant in (self.local, *self._others):
            participant.send(command)

    # Following a job.

    async def _follow(self, done: Callable[[], bool] = lambda: False) -> None:
        """Handle events until ``done``, until the job is given up, or its processes exit."""
        try:
            while self.local.running() and not self._given_up and not done():
                due = self._timers.due()
                await self._receive(0 if due else self._timers.time_left())  # it may cancel a timer
                while self._at_the_prompt in self.local.running():
                    await self._receive(_TICK)
                if self.local.running():
                    await self._timers.fire(due)
        except KeyboardInterrupt:
            await self.interrupt()
            raise

    async def _receive(self, timeout: float) -> None:
        await self.local.children.wait(min(timeout, _TICK))
        self._note_news()

    def _note_news(self) -> None:
        for participant in (self.local, *self._others):
            self._note(participant.receive())

    def _note(self, log: events.Log) -> None:
        for index, event in log:
            if self._context.log:
                self._context.log(f"{self._name(index)}: {event_text(event)}", self._job)
            self.log.append((index, event))
            self._react(index, event)

    def _name(self, index: int) -> str:
        if index == events.ELSEWHERE:
            return "another host"
        return f"process {index} (pid {self.local.children.members[index].pid or 'to come'})"

    def _signal(self, processes: list[int], number: int, why: str) -> None:
        for index in processes:
            name = (
                "the signal to tear down" if number == STOP_SIGNAL else signal.Signals(number).name
            )
            self._context.log(f"{self._name(index)} gets {name}, since {why}", self._job)
        self.local.signal(processes, number)

    def _react(self, index: int, event: events.Event) -> None:
        if self._at_the_prompt == index and isinstance(event, events.Phase | events.Finished):
            self._react(index, events.Debugging(at_the_prompt=False))  # however it got away
        match event:
            case events.Phase(name):
                self._phases[index] = name
                self._finished.discard(index)
                if name == "setup" and self._start_up:
                    self._start_up = 0
                    self._start_timers()
                if name == "call":
                    self._set_deadline(_Timer.CALL, self._job.settings.call_timeout)
                elif "call" not in self._phases:
                    self._timers.cancel(_Timer.CALL)
            case events.Collecting(timeout=timeout):
                self._start_timers(timeout)
            case events.Debugging(at_the_prompt):
                self._at_the_prompt = index if at_the_prompt else None
                self._start_timers()
            case events.Expects(crash=True):
                self._may_crash.add(index)
            case events.Raised(secondary=secondary):
                (self._lost_a_peer.add if secondary else self._lost_a_peer.discard)(index)
            case events.Report(status="skipped", subtest=None):
                self._skipped.add(index)
                self._timers.set(_Timer.SKIP, TO_SKIP_ALIKE, self._give_up)
                if len(self._skipped) == self.local.size:
                    self._timers.cancel(_Timer.SKIP)
                    self._tell_the_other_hosts(TO_SKIP_ALIKE)
            case events.LostAPeer():
                self._lost_a_peer.add(index)
            case events.Exited() if index in self._lost_a_peer:
                self._timers.set(_Timer.SECONDARY, _TO_LEARN_THE_CAUSE, self._give_up_if_unexpected)
            case events.Finished():
                self._finished.add(index)
            case events.XFailing() | events.CalledOff(math.inf):
                self._let_the_others_go_on()
            case events.CalledOff(grace) if grace == _MAY_LEAVE:
                self._let_the_others_go_on()
                self._let_ranks_leave()
            case events.CalledOff(grace):
                # Hosts reach a deadline together, and each should get to take its stacks.
                if self._timers.time_left(_Timer.DEADLINE) > _TO_HANG_ALIKE:
                    self._timers.set((_Timer.CALLED_OFF, grace), grace, self._call_off)
            case events.Trouble() | events.SetEarly() | events.Overdue() | events.OverLimit():
                self._give_up()
            case events.Exited(code) if code or index not in self._finished:
                (self._let_the_others_go_on if index in self._may_crash else self._give_up)()
            case events.Report(status="xfailed", subtest=None) if self.has_peers:
                self._let_the_others_go_on()
            case events.Report(status="failed", subtest=None, when=when) if self.has_peers:
                if index in self._lost_a_peer:
                    self._timers.set(
                        _Timer.SECONDARY, _TO_LEARN_THE_CAUSE, self._give_up_if_unexpected
                    )
                elif when == "teardown":
                    self._failed_in_teardown = True
                else:
                    self._give_up()
        if self._failed_in_teardown and not self._before_teardown():
            self._give_up()

    def _waits(self) -> bool:
        """Whether a process that has finished is to wait for a command."""
        return self._stays and self.state is State.RUNNING

    def _give_up(self) -> None:
        if not self._given_up:
            self._given_up = True
            self._send(Quit(grace=0))

    def _give_up_if_unexpected(self) -> None:
        if not self.failed_as_expected:
            self._give_up()

    def _let_the_others_go_on(self) -> None:
        if not self.failed_as_expected:
            self.failed_as_expected = True
            self._tell_the_other_hosts(math.inf)
            self._timers.set(_Timer.WAITS, _CHECK_WAITS, self._check_waits)

    def _let_ranks_leave(self) -> None:
        self._stays = False
        self.local.send(Quit(grace=math.inf))
        self._tell_the_other_hosts(_MAY_LEAVE)

    def _tell_the_other_hosts(self, grace: float) -> None:
        for participant in self._others:
            participant.send(Quit(grace))

    async def _check_waits(self) -> None:
        """Keep finished ranks while the others make progress, since an exit may abort those."""
        unfinished = [index for index in self.local.running() if index not in self._finished]
        standstill = await self.local.standstill(unfinished)
        if self._stays and (standstill or not unfinished):
            self._let_ranks_leave()
        if standstill is Standstill.FOR_A_PEER:
            self._given_up = True  # only here: the ranks of other hosts may still go on
        else:
            self._timers.set(_Timer.WAITS, _CHECK_WAITS, self._check_waits)

    def _call_off(self) -> None:
        if not self._all_have_finished():  # or they wait for nobody, and their exit must be seen
            self._give_up()

    def _start_timers(self, timeout: float | None = None) -> None:
        """The deadlines begin anew."""
        self._timers.cancel(_Timer.DEADLINE, _Timer.CALL, _Timer.SLOW)
        timeout = self._job.settings.timeout if timeout is None else timeout
        self._set_deadline(_Timer.DEADLINE, timeout and timeout + self._start_up)
        self._timers.set(_Timer.SLOW, _SLOW, self._say_slow)

    def _set_deadline(self, name: Hashable, seconds: float) -> None:
        if seconds:
            self._timers.set(name, seconds, functools.partial(self._time_out, seconds))

    async def _time_out(self, seconds: float) -> None:
        waiting = self._finished if self._waits() else ()
        running = [index for index in self.local.running() if index not in waiting]
        await self.local.record_stacks()
        self._note([(index, events.Overdue(seconds)) for index in running])

    def _say_slow(self) -> None:
        limit = self._job.settings.timeout
        deadline = f"its deadline is {limit:g} s" if limit else "it has no deadline"
        self._context.notify_on_a_terminal(
            f"{self._job.nodeid}: still running after {_SLOW:g} s; {deadline}"
        )

    def _all_have_finished(self) -> bool:
        return len(self._finished) == self.local.size

    def _has_seen(self, *kinds: type[events.Event]) -> bool:
        return any(isinstance(event, kinds) for _, event in self.log)

    def _has_reported(self, status: events.Status) -> bool:
        return any(report.status == status for report in events.of(events.Report, self.log))

    # Stopping.

    async def _stop(self) -> None:
        self._enter(State.STOPPING)
        if self._stays:
            all_are_here = len(self.local.running()) == self.local.size
            self._send(Quit(None if all_are_here else math.inf))
            await self._follow()
        if self.has_peers and not self._has_seen(events.Overdue, events.OverLimit):
            await self._wait(_TO_FAIL_ALIKE, lambda: not self.local.running())
            if self.failed_as_expected:
                await self._await_clean_exits()
        await self._terminate()
        if self._has_reported("failed"):
            self._note(self.local.kernel_kills(0))  # of a worker, perhaps

    async def _await_clean_exits(self) -> None:
        """Ranks that wait for a failed one are interrupted. That excuses no hang at their exit."""
        self._ask_to_tear_down()
        await self._wait(_TO_REACT, lambda: not self._before_teardown())
        if not self._before_teardown():
            await self._wait(_TO_TEAR_DOWN - _TO_REACT, self._all_have_finished)
        if self._all_have_finished():
            self._given_up = False
            await self._follow()

    async def _terminate(self) -> None:
        """Return once all processes are gone."""
        local = self.local
        if self._has_seen(events.OverLimit):
            self._context.log("all get SIGKILL, since they are over the memory_limit", self._job)
            local.kill()  # they may still be growing
        self._ask_to_tear_down()
        await self._escalate(self._before_teardown, _TO_REACT)
        await self._escalate(local.running, _TO_TEAR_DOWN - _TO_REACT)
        limit = monotonic() + KILL_LIMIT
        while not local.gone and monotonic() < limit:
            dying = local.are_dying()
            await self._wait(_TO_ANSWER)
            if not dying:
                break
        if not local.gone:
            self._note(local.abandon("it outlasted SIGKILL, or the fork server froze"))

    def _ask_to_tear_down(self) -> None:
        running = self.local.running()
        self._note([(index, events.Stopped()) for index in running])
        self._signal(running, STOP_SIGNAL, "the job is over or cannot pass")

    def _before_teardown(self) -> list[int]:
        return [index for index in self.local.running() if self._phases[index] != "teardown"]

    async def _escalate(self, late: Callable[[], list[int]], patience: float) -> None:
        for seconds, number in ((patience, signal.SIGTERM), (_TO_TERMINATE, signal.SIGKILL)):
            await self._wait(seconds, lambda: not late())
            self._signal(late(), number, f"it is still there after {seconds:g} s")

    async def _wait(self, seconds: float, done: Callable[[], bool] = lambda: False) -> None:
        """Wait that long, until ``done``, or until all processes are gone. No timer fires."""
        limit = monotonic() + seconds
        while not self.local.gone and not done() and (left := limit - monotonic()) > 0:
            await self._receive(left)


class _Timers:
    """What is to happen when, by name."""

    def __init__(self) -> None:
        self._set: dict[Hashable, tuple[float, _Action]] = {}

    def set(self, name: Hashable, seconds: float, action: _Action) -> None:
        """One that is already set keeps its time."""
        self._set.setdefault(name, (monotonic() + seconds, action))

    def cancel(self, *names: Hashable) -> None:
        for name in names:
            self._set.pop(name, None)

    def time_left(self, name: Hashable = None) -> float:
        """The seconds until that timer is due, or without a name until the first is."""
        times = (time for timer, (time, _) in self._set.items() if name in (None, timer))
        return max(min(times, default=math.inf) - monotonic(), 0)

    def due(self) -> Hashable:
        first = min(self._set, key=lambda name: self._set[name][0], default=None)
        return first if first and not self.time_left(first) else None

    async def fire(self, name: Hashable) -> None:
        """Run that timer's action, unless it has been cancelled or set anew."""
        if name in self._set and not self.time_left(name) and (rest := self._set.pop(name)[1]()):
            await rest
