"""The pytest process: follows one attempt at a test, and ends it if it must.

Stopping escalates. A process is asked to tear down; if it does not react, or its teardown
takes too long, it gets SIGTERM; and then SIGKILL. Every wait here has a limit.
"""

import math
import signal
from collections.abc import Callable
from time import monotonic

from .. import _events
from .._process import tree
from .._process.group import Group, Lost
from .._process.template import Reaped
from .._process.traces import STOP_SIGNAL
from .._settings import Settings

_TO_FAIL_ALIKE = 0.2  # ranks that are about to fail in the same way get to say so
_TO_SKIP_ALIKE = 30.0  # after that, the others are taken to be waiting for the rank that skipped
_TO_REACT = 0.8
_TO_TEAR_DOWN = 3.0
_TO_TERMINATE = 0.3
_TO_ANSWER = 3.0  # for the template, once there is nothing left to wait for


class Watch:
    def __init__(self, group: Group, settings: Settings) -> None:
        self.log: _events.Log = []
        self._group = group
        self._settings = settings
        self._phases = ["start"] * len(group.members)
        self._finished: set[int] = set()
        self._skipped: set[int] = set()
        self._troubled = False
        # When each limit passes, by the setting that it comes from.
        self._limits: dict[str, float] = {}
        self._set_limit("timeout")

    def _set_limit(self, name: str) -> None:
        if seconds := getattr(self._settings, name):
            self._limits.setdefault(name, monotonic() + seconds)

    def follow(self) -> None:
        """Return once the group is gone."""
        try:
            self._follow()
        except KeyboardInterrupt:
            self._stop()  # for teardown's sake; a second Ctrl-C cuts this short
            raise
        if self._troubled and len(self._phases) > 1:
            self._wait(_TO_FAIL_ALIKE, lambda: not self._running())
        self._stop()

    def _follow(self) -> None:
        while not self._group.gone and not self._troubled:
            name = min(self._limits, key=self._limits.__getitem__, default=None)
            left = self._limits[name] - monotonic() if name else math.inf
            self._hear(max(left, 0))
            if name == "skip" and left <= 0:
                return
            if name and left <= 0 and name in self._limits and (running := self._running()):
                overdue = _events.Overdue(getattr(self._settings, name))
                self.log += [(index, overdue) for index in running]
                self._group.dump_stacks()
                return
            if not self._running():
                self._limits.clear()
                return

    def _hear(self, timeout: float) -> None:
        for index, news in self._group.poll(timeout):
            self._note(index, news)

    def _note(self, index: int, news: _events.Sent | Lost | Reaped) -> None:
        event: _events.Event
        match news:
            case Reaped(code=code):
                event = _events.Exited(code)
            case Lost(reason):
                event = _events.Trouble(f"lost the test's process: {reason}")
            case _:
                event = news
        self.log.append((index, event))
        match event:
            case _events.Phase(name):
                self._phases[index] = name
                if name == "call":
                    self._set_limit("call_timeout")
                elif "call" not in self._phases:
                    self._limits.pop("call_timeout", None)
            case _events.Debugging():
                self._limits.clear()
            case _events.Report(_, "skipped", subtest=False):
                self._skipped.add(index)
                self._limits.setdefault("skip", monotonic() + _TO_SKIP_ALIKE)
                if len(self._skipped) == len(self._phases):
                    del self._limits["skip"]
            case _events.Finished():
                self._finished.add(index)
            case _events.Trouble():
                self._troubled = True
            # The other ranks would wait for this one until the deadline.
            case _events.Exited(code) if code or index not in self._finished:
                self._troubled = True
            case _events.Report(_, "failed" | "xfailed", subtest=False) if len(self._phases) > 1:
                self._troubled = True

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
        self._group.signal(self._running(), STOP_SIGNAL)
        for seconds, late in (
            (_TO_REACT, not_reacting),
            (_TO_TEAR_DOWN - _TO_REACT, self._running),
        ):
            self._end(late, seconds)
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
