"""The pytest process: rounds in which every host of a pod speaks, and host 0 answers them all.

Each round costs two messages per host. Beside the rounds, any host can raise an alarm, which
host 0 passes on at once. A host that leaves or falls silent breaks the pod for good.

The messages go through a TCPStore: each is a key that its writer sets, and that its reader waits
for and deletes. A store call blocks for as long as host 0 is frozen, so all are made in threads,
and the caller only ever looks at the time of the last sign of life. The store has no
authentication: messages are JSON, of bounded size.
"""

import collections
import contextlib
import datetime
import itertools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Message = dict[str, Any]

MAX_BYTES = 4_000_000
_HEARTBEAT = 0.5
_FOREVER = datetime.timedelta(days=7)


def serve(address: str, port: int) -> Any:
    """Listen on that address alone: TCPStore by itself would listen on all. Raises OSError."""
    import torch
    from torch.distributed import TCPStore

    family, *_, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(where[:2], family=family, backlog=4096)
    return TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # before that, it takes no listener of ours
    )


class PeerConnection:
    """Messages and heartbeats, both ways, between host 0 and one other host."""

    def __init__(
        self, address: str, port: int, names: tuple[str, str], deliver: Callable[[Message], None]
    ) -> None:
        """``names``: of the keys that we write, and of those that we read.

        ``deliver`` is called in a thread. Its last message has the key "bye".
        """
        from torch.distributed import TCPStore

        self.last_heard: float | None = None
        self._connect: Callable[[], Any] = lambda: TCPStore(address, port, timeout=_FOREVER)
        self._where = address, port
        self._ours, self._theirs = names
        self._deliver = deliver
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._reachable, self._closing = threading.Event(), threading.Event()
        self._next_to_read = ""
        self._threads = [
            threading.Thread(target=self._guard, args=(work,), name="xla-isolate pod", daemon=True)
            for work in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def _guard(self, work: Callable[[Any], None]) -> None:
        try:
            # The store's own retries are slow and loud.
            while not self._reachable.is_set():
                with contextlib.suppress(OSError), socket.create_connection(self._where, 1):
                    self._reachable.set()
                if not self._reachable.is_set() and self._closing.wait(0.1):
                    return
            work(self._connect())
        except (RuntimeError, OSError):
            self._deliver({"bye": "died, or its connection broke"})
        except ValueError:
            self._deliver({"bye": "sent something that is not a message of ours"})

    def _write(self, store: Any) -> None:
        for number in itertools.count():
            try:
                message = self._outbox.get(timeout=_HEARTBEAT)
            except queue.Empty:
                message = {}
            store.set(f"{self._ours}/{number}", json.dumps(message))
            if "bye" in message:
                store.num_keys()  # a round trip: the store has it
                return

    def _read(self, store: Any) -> None:
        for number in itertools.count():
            self._next_to_read = key = f"{self._theirs}/{number}"
            data = store.get(key)
            message = json.loads(data) if len(data) <= MAX_BYTES else None
            if not isinstance(message, dict):
                raise ValueError
            self.last_heard = time.monotonic()
            if "bye" in message:
                self._deliver(message)
                self.send({"bye": "left"})
                return
            store.delete_key(key)
            if message:
                self._deliver(message)

    def close(self, reason: str) -> None:
        self._closing.set()
        self.send({"bye": reason})

    def wait_closed(self, limit: float, store: Any = None) -> None:
        """With the ``store`` itself, we can answer for a host that will not."""
        for thread in self._threads:
            thread.join(max(limit - time.monotonic(), 0))
        if store is not None and self._threads[1].is_alive() and self._next_to_read:
            store.set(self._next_to_read, json.dumps({"bye": "did not answer"}))
            self._threads[1].join(1)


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
        self._round = 0
        self._alarms: dict[int, list[tuple[int, float]]] = {}  # by round: hosts, and their grace
        self._store = serve(slice_.hosts[0], slice_.port) if self._leads else None
        self._began = time.monotonic()
        self._connections: dict[int, PeerConnection] = {}
        with self._changed:
            for peer in range(1, len(slice_.hosts)) if self._leads else [0]:
                self._inboxes[peer] = collections.deque()
                self._connections[peer] = self._open_connection(peer)

    def _open_connection(self, peer: int) -> PeerConnection:
        me = self.slice.index
        names = f"{me}-to-{peer}", f"{peer}-to-{me}"
        return PeerConnection(
            self.slice.hosts[0], self.slice.port, names, lambda m: self._receive(peer, m)
        )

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
            self._break("; ".join(missing))
        return self._broken

    def _break(self, reason: str) -> None:
        if self._broken is None and self._leads:
            self._send_all({"broken": reason})
        self._broken = self._broken or reason

    def exchange(
        self, said: Message, decide: Callable[[list[Message], list[int]], Message], patience: float
    ) -> Message:
        """``decide`` runs on host 0, with what each host said and who raised alarms, in order."""
        with self._changed:
            if self._broken:
                raise PodBroken(self._broken)
            if not self._leads:
                self._connections[0].send(said)
            heard = self._gather(time.monotonic() + patience)
            alarms = [host for host, _ in self._alarms.pop(self._round, [])]
            self._round += 1
            try:
                answer = decide([said, *heard], alarms) if self._leads else heard[0]
            except (KeyError, TypeError, AttributeError, ValueError):
                answer = {"broken": "a host sent something that is not a message of ours"}
            if "broken" in answer:
                self._break(str(answer["broken"]))
                raise PodBroken(self._broken)
            if self._leads:
                self._send_all(answer)
            return answer

    def _gather(self, limit: float) -> list[Message]:
        while late := [peer for peer, inbox in self._inboxes.items() if not inbox]:
            if time.monotonic() > limit:
                self._break(
                    f"{', '.join(map(self.slice.name, late))} did not come to this test in time"
                )
            if reason := self._look_for_a_break():
                raise PodBroken(reason)
            self._changed.wait(0.1)
        return [inbox.popleft() for inbox in self._inboxes.values()]

    def close(self, reason: str) -> None:
        """Host 0 keeps the store up until the others have read their last answer."""
        for connection in self._connections.values():
            connection.close(reason)
        limit = time.monotonic() + _TO_CLOSE
        for connection in self._connections.values():
            connection.wait_closed(limit, self._store)
