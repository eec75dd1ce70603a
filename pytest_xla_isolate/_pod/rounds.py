"""The pytest process: rounds in which every host of a pod speaks, and host 0 answers them all.

Each round costs two messages per host. Beside the rounds, any host can raise an alarm, which
host 0 passes on at once. A host that leaves or falls silent breaks the pod for good.

No call here waits on a socket, since any host may be frozen. The caller only ever looks at the time
of the last sign of life.
"""

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .connections import Message, PeerConnection, PodListener, call

_ARRIVAL = 10  # times the limit on silence: hosts are slow to start, and to collect
_TO_CLOSE = 3.0


class PodBroken(Exception):
    """The hosts cannot go on together."""


class Slice(NamedTuple):
    """The hosts of a pod, and this one's place among them."""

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
    """This host's side of the rounds and alarms."""

    def __init__(self, slice_: Slice) -> None:
        """Raises OSError if host 0 cannot listen."""
        self.slice = slice_
        self._leads = slice_.index == 0
        self._changed = threading.Condition()
        self._inboxes: dict[int, collections.deque[Message]] = {}
        self._gone: dict[int, str] = {}
        self._broken: str | None = None
        self._attempt = 0
        self._alarms: dict[int, list[tuple[int, float]]] = {}  # by attempt: hosts, and their grace
        self._began = time.monotonic()
        peers = range(1, len(slice_.hosts)) if self._leads else [0]
        self._inboxes.update({peer: collections.deque() for peer in peers})
        self._connections = {
            peer: PeerConnection(functools.partial(self._receive, peer)) for peer in peers
        }
        where = slice_.hosts[0], slice_.port
        self._listener = PodListener(where, self._connections) if self._leads else None
        if not self._leads:
            call(where, slice_.index, self._connections[0])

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
            self._send_all({"alarm": [number, host, grace]})

    def _send_all(self, message: Message) -> None:
        for connection in self._connections.values():
            connection.send(message)

    def raise_alarm(self, grace: float) -> None:
        """Have every host stop its ranks, after ``grace`` seconds."""
        with self._changed:
            self._note_alarm(self._attempt, self.slice.index, float(grace))

    def alarm(self) -> float | None:
        """The shortest grace that a host has asked for in this attempt at a test."""
        with self._changed:
            told = any("broken" in message for inbox in self._inboxes.values() for message in inbox)
            if told or self._look_for_a_break():
                return 0
            return min((grace for _, grace in self._alarms.get(self._attempt, ())), default=None)

    def _look_for_a_break(self) -> str | None:
        now, timeout, arrival = time.monotonic(), self.slice.timeout, self.slice.arrival_limit
        missing = []
        for peer, connection in self._connections.items():
            if peer in self._gone and not self._inboxes[peer]:
                missing.append(f"{self.slice.name(peer)} {self._gone[peer]}")
            elif connection.last_heard is None and now - self._began > arrival:
                missing.append(f"{self.slice.name(peer)} did not arrive within {arrival:g} s")
            elif connection.last_heard is not None and now - connection.last_heard > timeout:
                missing.append(
                    f"{self.slice.name(peer)} has died or frozen: silent for {timeout:g} s"
                )
        if missing:
            late = any(connection.last_heard is None for connection in self._connections.values())
            missing += self._listener.refusals if self._listener and late else ()
            self._break("; ".join(missing))
        return self._broken

    def _break(self, reason: str) -> None:
        if self._broken is None and self._leads:
            self._send_all({"broken": reason})
        self._broken = self._broken or reason

    def exchange(
        self,
        said: Message,
        decide: Callable[[list[Message], list[int]], Message],
        patience: float,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Message:
        """``decide`` runs on host 0, with what each host said and who raised alarms, in order."""
        with self._changed:
            if self._broken:
                raise PodBroken(self._broken)
            if not self._leads:
                self._connections[0].send(said)
            heard = self._gather(time.monotonic() + patience, meanwhile)
            alarms = [host for host, _ in self._alarms.get(self._attempt, [])]
            try:
                answer = decide([said, *heard], alarms) if self._leads else heard[0]
            except (KeyError, TypeError, AttributeError, ValueError):
                answer = {"broken": "a host sent something that is not a message of ours"}
            if "broken" in answer:
                self._break(str(answer["broken"]))
                raise PodBroken(self._broken)
            if self._leads:
                self._send_all(answer)
            if not answer.get("goes_on"):  # with the same attempt
                self._alarms.pop(self._attempt, None)
                self._attempt += 1
            return answer

    def _gather(self, limit: float, meanwhile: Callable[[], None]) -> list[Message]:
        while late := [peer for peer, inbox in self._inboxes.items() if not inbox]:
            if time.monotonic() > limit:
                self._break(
                    f"{', '.join(map(self.slice.name, late))} did not come to this test in time"
                )
            if reason := self._look_for_a_break():
                raise PodBroken(reason)
            self._changed.wait(0.1)
            meanwhile()
        return [inbox.popleft() for inbox in self._inboxes.values()]

    def close(self, reason: str) -> None:
        if self._listener:
            self._listener.close()
        for connection in self._connections.values():
            connection.send({"bye": reason})
        limit = time.monotonic() + _TO_CLOSE
        for connection in self._connections.values():
            connection.close(limit)
