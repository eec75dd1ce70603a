"""The pytest process: rounds in which every host speaks, and host 0 answers them all.

Each round costs two messages per host. Beside the rounds, any host can raise an alarm, which
host 0 passes on at once. A host that leaves or falls silent breaks the pod for good.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .line import Line, Message, serve

_ARRIVAL = 10  # times the limit on silence: hosts are slow to start, and to collect
_TO_HANG_UP = 3.0


class Broken(Exception):
    """The hosts cannot go on together."""


class Slice(NamedTuple):
    hosts: tuple[str, ...]
    index: int  # type: ignore[assignment]
    port: int
    timeout: float

    @property
    def arrival_limit(self) -> float:
        return _ARRIVAL * self.timeout

    def name(self, index: int) -> str:
        return f"host {index} ({self.hosts[index]})"


class Pod:
    def __init__(self, slice_: Slice) -> None:
        """Raises OSError if host 0 cannot listen."""
        self.slice = slice_
        self._leads = slice_.index == 0
        self._changed = threading.Condition()
        self._inboxes: dict[int, collections.deque[Message]] = {}
        self._gone: dict[int, str] = {}
        self._broken: str | None = None
        self._round = 0
        self._alarms: dict[int, list[tuple[int, float]]] = {}  # by round: hosts, and their grace
        self._store = serve(slice_.hosts[0], slice_.port) if self._leads else None
        self._began = time.monotonic()
        self._lines: dict[int, Line] = {}
        with self._changed:
            for peer in range(1, len(slice_.hosts)) if self._leads else [0]:
                self._inboxes[peer] = collections.deque()
                self._lines[peer] = self._open_line(peer)

    def _open_line(self, peer: int) -> Line:
        me = self.slice.index
        names = f"{me}-to-{peer}", f"{peer}-to-{me}"
        return Line(self.slice.hosts[0], self.slice.port, names, lambda m: self._receive(peer, m))

    def _receive(self, peer: int, message: Message) -> None:
        with self._changed:
            match message:
                case {"bye": reason}:
                    self._gone.setdefault(peer, str(reason)[:500])
                case {"alarm": [int(number), int(host), float(grace)]}:
                    self._note_alarm(number, host, grace)
                case _:
                    self._inboxes[peer].append(message)
            self._changed.notify_all()

    def _note_alarm(self, number: int, host: int, grace: float) -> None:
        known = self._alarms.setdefault(number, [])
        is_news = all(grace < earlier for _, earlier in known)
        known.append((host, grace))
        if is_news and (self._leads or host == self.slice.index):
            self._tell_all({"alarm": [number, host, grace]})

    def _tell_all(self, message: Message) -> None:
        for line in self._lines.values():
            line.send(message)

    def raise_alarm(self, grace: float) -> None:
        """Have every host stop its ranks, after ``grace`` seconds."""
        with self._changed:
            self._note_alarm(self._round, self.slice.index, float(grace))

    def alarm(self) -> float | None:
        """The shortest grace that a host has asked for since the last round."""
        with self._changed:
            told = any("broken" in each for inbox in self._inboxes.values() for each in inbox)
            if told or self._look_for_a_break():
                return 0
            return min((grace for _, grace in self._alarms.get(self._round, ())), default=None)

    def _look_for_a_break(self) -> str | None:
        now, timeout, arrival = time.monotonic(), self.slice.timeout, self.slice.arrival_limit
        missing = []
        for peer, line in self._lines.items():
            if peer in self._gone and not self._inboxes[peer]:
                missing.append(f"{self.slice.name(peer)} {self._gone[peer]}")
            elif line.last_heard is None and now - self._began > arrival:
                missing.append(f"{self.slice.name(peer)} did not arrive within {arrival:g} s")
            elif line.last_heard is not None and now - line.last_heard > timeout:
                missing.append(
                    f"{self.slice.name(peer)} has died or frozen: silent for {timeout:g} s"
                )
        if missing:
            self._break("; ".join(missing))
        return self._broken

    def _break(self, reason: str) -> None:
        if self._broken is None and self._leads:
            self._tell_all({"broken": reason})
        self._broken = self._broken or reason

    def exchange(
        self, said: Message, decide: Callable[[list[Message], list[int]], Message], patience: float
    ) -> Message:
        """``decide`` runs on host 0, with what each host said and who raised alarms, in order."""
        with self._changed:
            if self._broken:
                raise Broken(self._broken)
            if not self._leads:
                self._lines[0].send(said)
            heard = self._gather(time.monotonic() + patience)
            alarms = [host for host, _ in self._alarms.pop(self._round, [])]
            self._round += 1
            try:
                answer = decide([said, *heard], alarms) if self._leads else heard[0]
            except (KeyError, TypeError, AttributeError):
                answer = {"broken": "a host sent something that is not a message of ours"}
            if "broken" in answer:
                self._break(str(answer["broken"]))
                raise Broken(self._broken)
            if self._leads:
                self._tell_all(answer)
            return answer

    def _gather(self, limit: float) -> list[Message]:
        while late := [peer for peer, inbox in self._inboxes.items() if not inbox]:
            if time.monotonic() > limit:
                self._break(
                    f"{', '.join(map(self.slice.name, late))} did not come to this test in time"
                )
            if reason := self._look_for_a_break():
                raise Broken(reason)
            self._changed.wait(0.1)
        return [inbox.popleft() for inbox in self._inboxes.values()]

    def close(self, reason: str) -> None:
        """Host 0 keeps the store up until the others have read their last answer."""
        for line in self._lines.values():
            line.hang_up(reason)
        limit = time.monotonic() + _TO_HANG_UP
        for line in self._lines.values():
            line.wait_closed(limit, self._store)
