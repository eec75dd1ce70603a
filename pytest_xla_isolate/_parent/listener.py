"""The pytest process: makes an attempt's log from a group's news, and from what we can see."""

import signal
from collections.abc import Callable
from time import monotonic

from .. import _events
from .._process import kernel, tree
from .._process.fork_server import Reaped
from .._process.group import Group, Lost


class Listener:
    def __init__(self, group: Group, react: Callable[[int, _events.Event], None]) -> None:
        """``react`` is called with each event, once it is in the log."""
        self.group = group
        self.log: _events.Log = []
        self.phases = ["start"] * len(group.members)
        self._react = react
        self._crashed: set[int] = set()  # pids
        self._oom_kills = kernel.OomKills()
        self._oom_kills.mark()

    def running(self) -> list[int]:
        return [index for index, member in enumerate(self.group.members) if member.running]

    def has_heard(self, *kinds: type[_events.Event]) -> bool:
        return any(isinstance(event, kinds) for _, event in self.log)

    def hear(self, timeout: float) -> None:
        for index, news in self.group.poll(timeout):
            self.note(index, news)

    def wait(self, seconds: float, done: Callable[[], bool] = lambda: False) -> None:
        """Or until the group is gone."""
        limit = monotonic() + seconds
        while not self.group.gone and not done() and (left := limit - monotonic()) > 0:
            self.hear(left)

    def note(self, index: int, news: _events.Event | Lost | Reaped) -> None:
        event: _events.Event
        match news:
            case Reaped(code=code, peak=peak):
                event = _events.Exited(self._true_code(index, code), peak)
            case Lost(reason):
                event = _events.Trouble(f"lost the test's process: {reason}")
            case _:
                event = news
        self.log.append((index, event))
        if isinstance(event, _events.Phase):
            self.phases[index] = event.name
        self._react(index, event)
        if isinstance(event, _events.Finished):
            self._look_for_stuck_workers(index)

    def look_for_a_kernel_kill(self, index: int) -> None:
        if self._oom_kills.any_since_the_mark():
            self.note(index, _events.KernelKilled())

    def finish_stuck_crashes(self) -> None:
        """End any process that had crashed at the last look too: its handler is stuck."""
        for member in self.group.members:
            for pid in member.traces.pids():
                if fault := member.traces.fault(pid):
                    if pid in self._crashed and tree.exists(pid):
                        tree.send((p for p in self.group.processes() if p.pid == pid), fault)
                    self._crashed.add(pid)

    def _look_for_stuck_workers(self, index: int) -> None:
        """A worker whose crash handler of ours got stuck may have looked alive to the test."""
        member = self.group.members[index]
        for pid in member.traces.pids():
            if pid != member.pid and member.traces.is_stuck_in_a_crash(pid):
                reason = f"a process that the test started crashed (pid {pid})"
                self.note(index, _events.Trouble(reason))

    def _true_code(self, index: int, code: int) -> int:
        if code == -signal.SIGKILL:
            self.look_for_a_kernel_kill(index)
        # While one thread was recording its crash, another may have exited, or we may have.
        member = self.group.members[index]
        fault = member.traces.fault(member.pid) if member.pid else None
        return -fault if fault else code
