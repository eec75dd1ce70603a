"""The pytest process: a two-way line between host 0 and another host, over a TCPStore.

A message is a key that its writer sets, and that its reader waits for and deletes. A store call
blocks for as long as host 0 is frozen, so all are made in threads, and the caller only ever
looks at the time of the last sign of life. The store has no authentication: messages are JSON,
of bounded size.
"""

import contextlib
import datetime
import itertools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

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


class Line:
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

    def hang_up(self, reason: str) -> None:
        self._closing.set()
        self.send({"bye": reason})

    def wait_closed(self, limit: float, store: Any = None) -> None:
        """With the ``store`` itself, we can answer for a host that will not."""
        for thread in self._threads:
            thread.join(max(limit - time.monotonic(), 0))
        if store is not None and self._threads[1].is_alive() and self._next_to_read:
            store.set(self._next_to_read, json.dumps({"bye": "did not answer"}))
            self._threads[1].join(1)
