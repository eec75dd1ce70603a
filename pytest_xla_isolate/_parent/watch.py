"""The pytest process: follows one attempt at a test, and ends it if it must.

Stopping escalates. A process is asked to tear down; if it does not react, or its teardown
takes too long, it gets SIGTERM; and then SIGKILL. Every wait here has a limit.
"""

import math
import signal
from collections.abc import Callable
from time import monotonic

from .. import _events, _orders
from .._pod.pod import Pod
from .._process import memory, snapshot, tree
from .._process.group import Group, Lost
from .._process.template import Reaped
from .._process.traces import STOP_SIGNAL
from .._settings import Settings

_TO_FAIL_ALIKE = 0.2  # ranks that are about to fail in the same way get to say so
TO_SKIP_ALIKE = 30.0  # after that, the others are taken to be waiting for the rank that skipped
_TO_HANG_ALIKE = 1.0
_TO_REACT = 0.8
_TO_TEAR_DOWN = 3.0
_TO_TERMINATE = 0.3
_TO_ANSWER = 3.0  # for the template, once there is nothing left to wait for
_CHECK_MEMORY = 0.1
_CHECK_CRASHES = 0.5
_CHECK_POD = 0.1
_SLOW = 60.0


class Watch:
    def __init__(
        self,
        group: Group,
        settings: Settings,
        notify: Callable[[str], None],
        pod: Pod | None = None,
    ) -> None:
        """``notify`` is told when the test has run for long. ``pod``: if the test spans one."""
        self.log: _events.Log = []
        self._group = group
        self._settings = settings
        self._notify = notify
        self._pod = pod
        self._has_peers = len(group.members) > 1 or pod is not None
        self._phases = ["start"] * len(group.members)
        self._finished: set[int] = set()
        self._skipped: set[int] = set()
        self._crashed: set[int] = set()  # pids
        self._troubled = False
        self._oom_kills = memory.oom_kills(max_age=1.0)
        # What is to happen when, by name.
        self._alarms: dict[str, tuple[float, Callable[[], None]]] = {}
        self._set_deadline("deadline", settings.timeout)
        self._set("crashes", _CHECK_CRASHES, self._check_crashes)
        self._set("slow", _SLOW, self._say_slow)
        if pod is not None:
            self._set("pod", _CHECK_POD, self._check_pod)
        self._gauge: memory.Gauge | None = None

    def follow_until_idle(self) -> bool:
        """Return whether every process has finished the test, and is fit for another."""
        self._follow(lambda: len(self._finished) == len(self._phases))
        return not self._troubled and len(self._running()) == len(self._phases)

    def _follow(self, done: Callable[[], bool]) -> None:
        try:
            while self._running() and not self._troubled and not done():
                name, (due, action) = min(self._alarms.items(), key=lambda alarm: alarm[1][0])
                left = due - monotonic()
                self._hear(max(left, 0))
                if left <= 0 and self._running() and name in self._alarms:
                    del self._alarms[name]
                    action()
        except KeyboardInterrupt:
            self._group.tell_all(_orders.Quit())
            self._stop()  # for teardown's sake; a second Ctrl-C cuts this short
            raise

    def follow_to_the_end(self) -> None:
        """Return once the group is gone."""
        self._group.tell_all(_orders.Quit())
        self._follow(lambda: False)
        if self._troubled and self._pod is not None:
            self._pod.raise_alarm(0)
        if self._has_peers and not self._is_hopeless():
            self._wait(_TO_FAIL_ALIKE, lambda: not self._running())
        self._stop()
        if any(isinstance(e, _events.Report) and e.outcome == "failed" for _, e in self.log):
            self._note_kernel_kill(0)  # of a worker, perhaps

    def _is_hopeless(self) -> bool:
        return any(isinstance(e, _events.Overdue | _events.OverLimit) for _, e in self.log)

    def _set(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._alarms.setdefault(name, (monotonic() + seconds, action))

    def _set_deadline(self, name: str, seconds: float) -> None:
        def overdue() -> None:
            self.log += [(index, _events.Overdue(seconds)) for index in self._running()]
            self._troubled = True
            traces = [member.traces for member in self._group.members]
            snapshot.take(list(zip(traces, self._group.trees(), strict=True)))

        if seconds:
            self._set(name, seconds, overdue)

    def _give_up(self) -> None:
        self._troubled = True

    def _check_pod(self) -> None:
        assert self._pod is not None
        if (grace := self._pod.alarm()) is not None:
            # Hosts reach a deadline together, and each should get to take its stacks.
            due = (
                self._alarms["deadline"][0] - monotonic()
                if "deadline" in self._alarms
                else math.inf
            )
            if due > _TO_HANG_ALIKE:
                self._set(f"pod, after {grace}", grace, self._give_up)
        self._set("pod", _CHECK_POD, self._check_pod)

    def _say_slow(self) -> None:
        limit = self._settings.timeout
        deadline = f"its deadline is {limit:g} s" if limit else "it has no deadline"
        self._notify(f"still running after {_SLOW:g} s; {deadline}")

    def _check_memory(self) -> None:
        limit = self._settings.memory_limit
        assert limit
        assert self._gauge
        if not self._gauge.is_exceeded():
            return self._set("memory", _CHECK_MEMORY, self._check_memory)
        self.log += [
            (i, _events.OverLimit(limit, added)) for i, added in enumerate(self._gauge.added)
        ]
        self._troubled = True
        return None

    def _check_crashes(self) -> None:
        """Finish any process that had crashed at the last look too: its handler is stuck."""
        for member in self._group.members:
            for pid in member.traces.pids():
                if fault := member.traces.fault(pid):
                    if pid in self._crashed and tree.exists(pid):
                        tree.send((p for p in self._group.processes() if p.pid == pid), fault)
                    self._crashed.add(pid)
        self._set("crashes", _CHECK_CRASHES, self._check_crashes)

    def _check_workers(self, index: int) -> None:
        """A worker whose crash handler of ours got stuck may have looked alive to the test."""
        member = self._group.members[index]
        for pid in member.traces.pids():
            if pid != member.pid and member.traces.is_stuck_in_a_crash(pid):
                self._note(
                    index, _events.Trouble(f"a process that the test started crashed (pid {pid})")
                )

    def _hear(self, timeout: float) -> None:
        for index, news in self._group.poll(timeout):
            self._note(index, news)

    def _note(self, index: int, news: _events.Sent | Lost | Reaped) -> None:
        event: _events.Event
        match news:
            case Reaped(code=code, peak=peak):
                event = _events.Exited(self._true_code(index, code), peak)
            case Lost(reason):
                event = _events.Trouble(f"lost the test's process: {reason}")
            case _:
                event = news
        self.log.append((index, event))
        match event:
            case _events.Phase(name):
                self._phases[index] = name
                if (
                    (limit := self._settings.memory_limit)
                    and not self._gauge
                    and "start" not in self._phases
                ):
                    self._gauge = memory.Gauge(limit, self._group.trees, self._group.forked_from)
                    self._set("memory", _CHECK_MEMORY, self._check_memory)
                if name == "call":
                    self._set_deadline("call", self._settings.call_timeout)
                elif "call" not in self._phases:
                    self._alarms.pop("call", None)
            case _events.Debugging():
                for name in ("deadline", "call", "slow"):
                    self._alarms.pop(name, None)
            case _events.Report(_, "skipped", subtest=False):
                self._skipped.add(index)
                self._set("skip", TO_SKIP_ALIKE, self._give_up)
                if len(self._skipped) == len(self._phases):
                    del self._alarms["skip"]
            case _events.Finished():
                self._finished.add(index)
                self._check_workers(index)
            case _events.Trouble():
                self._troubled = True
            # The other ranks would wait for this one until the deadline.
            case _events.Exited(code) if code or index not in self._finished:
                self._troubled = True
            case _events.Report(_, "failed" | "xfailed", subtest=False) if self._has_peers:
                self._troubled = True

    def _note_kernel_kill(self, index: int) -> None:
        kills = memory.oom_kills()
        if kills is not None and self._oom_kills is not None and kills > self._oom_kills:
            self.log.append((index, _events.KernelKilled()))

    def _true_code(self, index: int, code: int) -> int:
        if code == -signal.SIGKILL:
            self._note_kernel_kill(index)
        # While one thread was recording its crash, another may have exited, or we may have.
        member = self._group.members[index]
        fault = member.traces.fault(member.pid) if member.pid else None
        return -fault if fault else code

    def _running(self) -> list[int]:
        return [index for index, member in enumerate(self._group.members) if member.running]

    def _wait(self, seconds: float, done: Callable[[], bool]) -> None:
        limit = monotonic() + seconds
        while not self._group.gone and not done() and (left := limit - monotonic()) > 0:
            self._hear(left)

    def _stop(self) -> None:
        def not_reacting() -> list[int]:
            return [index for index in self._running() if self._phases[index] != "teardown"]

        self.log += [(index, _events.Stopped()) for index in self._running()]
        if any(isinstance(event, _events.OverLimit) for _, event in self.log):
            tree.send(self._group.processes(), signal.SIGKILL)  # they may still be growing
        self._group.signal(self._running(), STOP_SIGNAL)
        self._end(not_reacting, _TO_REACT)
        self._end(self._running, _TO_TEAR_DOWN - _TO_REACT)
        limit = monotonic() + tree.KILL_LIMIT
        while not self._group.gone and monotonic() < limit:
            dying = bool(self._running()) and any(map(tree.is_alive, self._group.processes()))
            self._wait(_TO_ANSWER, lambda: False)
            if not dying:
                break
        if not self._group.gone:
            for index, news in self._group.abandon("it outlasted SIGKILL, or the template froze"):
                self._note(index, news)

    def _end(self, late: Callable[[], list[int]], patience: float) -> None:
        for seconds, number in ((patience, signal.SIGTERM), (_TO_TERMINATE, signal.SIGKILL)):
            self._wait(seconds, lambda: not late())
            self._group.signal(late(), number)
