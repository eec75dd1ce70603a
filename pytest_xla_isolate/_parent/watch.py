"""The pytest process: follows one attempt at a test, and decides when it must be stopped."""

import functools
from collections.abc import Callable

from .. import _events, _orders
from .._pod.pod import Pod
from .._process import snapshot
from .._process.group import Group
from .._process.memory import MemoryLimit
from .._settings.per_test import Settings
from .alarms import Alarms
from .listener import Listener
from .stopping import interrupt, stop

_TO_FAIL_ALIKE = 0.2  # ranks that are about to fail in the same way get to say so
TO_SKIP_ALIKE = 30.0  # after that, the others are taken to be waiting for the rank that skipped
_TO_HANG_ALIKE = 1.0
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
        pod: Pod | None,
        gauge: MemoryLimit | None,
    ) -> None:
        """``notify`` is told when the test has run for long. ``pod``: if the test spans one."""
        self._listener = Listener(group, self._react)
        self.log = self._listener.log
        self._group = group
        self._settings = settings
        self._notify = notify
        self._pod = pod
        self._size = len(group.members)
        self._has_peers = self._size > 1 or pod is not None
        self._finished: set[int] = set()
        self._skipped: set[int] = set()
        self._troubled = False
        self._gauge = gauge
        self._alarms = Alarms()
        self._set_deadline("deadline", settings.timeout)
        self._alarms.repeat("crashes", _CHECK_CRASHES, self._listener.finish_stuck_crashes)
        self._alarms.set("slow", _SLOW, self._say_slow)
        if gauge is not None:
            self._alarms.repeat(
                "memory", _CHECK_MEMORY, functools.partial(self._check_memory, gauge)
            )
        if pod is not None:
            self._alarms.repeat("pod", _CHECK_POD, functools.partial(self._check_pod, pod))

    def follow_until_idle(self) -> bool:
        """Return whether every process has finished the test, and is fit for another."""
        self._follow(self._all_have_finished)
        return not self._troubled and len(self._listener.running()) == self._size

    def follow_to_the_end(self) -> None:
        """Return once the group is gone."""
        listener = self._listener
        self._group.tell_all(_orders.Quit())
        self._follow(lambda: False)
        if self._troubled and self._pod is not None:
            self._pod.raise_alarm(0)
        if self._has_peers and not listener.has_heard(_events.Overdue, _events.OverLimit):
            listener.wait(_TO_FAIL_ALIKE, lambda: not listener.running())
            if self._has_reported("xfailed"):
                self._see_them_out()
        stop(listener)
        if self._has_reported("failed"):
            listener.look_for_a_kernel_kill(0)  # of a worker, perhaps

    def _see_them_out(self) -> None:
        """An expected failure ends the ranks' test, but does not excuse a hang at their exit."""
        interrupt(self._listener, self._all_have_finished)
        if self._all_have_finished():
            self._troubled = False
            self._follow(lambda: False)

    def _all_have_finished(self) -> bool:
        return len(self._finished) == self._size

    def _has_reported(self, outcome: str) -> bool:
        return any(isinstance(e, _events.Report) and e.outcome == outcome for _, e in self.log)

    def _follow(self, done: Callable[[], bool]) -> None:
        listener = self._listener
        try:
            while listener.running() and not self._troubled and not done():
                name = self._alarms.first()
                left = self._alarms.time_left(name)
                listener.hear(left)  # first: what has arrived may call the alarm off
                if not left and listener.running():
                    self._alarms.ring(name)
        except KeyboardInterrupt:
            self._group.tell_all(_orders.Quit())
            stop(listener)  # for teardown's sake; a second Ctrl-C cuts this short
            raise

    def _react(self, index: int, event: _events.Event) -> None:
        match event:
            case _events.Weighed(pid, resident, held) if self._gauge:
                if self._gauge.is_exceeded_with(index, pid, resident, held):
                    self._over_limit(self._gauge)
            case _events.Phase(name):
                if name == "call":
                    self._set_deadline("call", self._settings.call_timeout)
                elif "call" not in self._listener.phases:
                    self._alarms.cancel("call")
            case _events.Debugging():
                self._alarms.cancel("deadline", "call", "slow")
            case _events.Report(_, "skipped", subtest=False):
                self._skipped.add(index)
                self._alarms.set("skip", TO_SKIP_ALIKE, self._give_up)
                if len(self._skipped) == self._size:
                    self._alarms.cancel("skip")
            case _events.Finished():
                self._finished.add(index)
            case _events.Trouble() | _events.Overdue() | _events.OverLimit():
                self._give_up()
            # The other ranks would wait for this one until the deadline.
            case _events.Exited(code) if code or index not in self._finished:
                self._give_up()
            case _events.Report(_, "failed" | "xfailed", subtest=False) if self._has_peers:
                self._give_up()

    def _give_up(self) -> None:
        self._troubled = True

    def _set_deadline(self, name: str, seconds: float) -> None:
        def overdue() -> None:
            for index in self._listener.running():
                self._listener.note(index, _events.Overdue(seconds))
            traces = [member.traces for member in self._group.members]
            snapshot.take(list(zip(traces, self._group.trees(), strict=True)))

        if seconds:
            self._alarms.set(name, seconds, overdue)

    def _check_memory(self, gauge: MemoryLimit) -> None:
        if gauge.is_exceeded():
            self._over_limit(gauge)

    def _over_limit(self, gauge: MemoryLimit) -> None:
        if not self._listener.has_heard(_events.OverLimit):
            for index, added in enumerate(gauge.added):
                self._listener.note(index, _events.OverLimit(gauge.limit, added))

    def _check_pod(self, pod: Pod) -> None:
        grace = pod.alarm()
        # Hosts reach a deadline together, and each should get to take its stacks.
        if grace is not None and self._alarms.time_left("deadline") > _TO_HANG_ALIKE:
            self._alarms.set(f"pod, after {grace}", grace, self._give_up)

    def _say_slow(self) -> None:
        limit = self._settings.timeout
        deadline = f"its deadline is {limit:g} s" if limit else "it has no deadline"
        self._notify(f"still running after {_SLOW:g} s; {deadline}")
