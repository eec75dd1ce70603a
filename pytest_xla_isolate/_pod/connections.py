"""The pytest process: the connections between host 0 of a pod and each other host.

``multiprocessing.connection`` frames the messages, and checks that both ends have the same key. Its
own ``send`` and ``recv`` would unpickle, so we use neither: a message is JSON, of bounded size.
"""

import contextlib
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

Message = dict[str, Any]

KEY_VARIABLE = "XLA_ISOLATE_POD_KEY"
MAX_BYTES = 4_000_000
_HEARTBEAT = 0.5
_TO_SAY_HELLO = 10.0
_MOST_CALLERS = 1024  # that have yet to say who they are
_NOT_OURS = "does not answer as this version of the plugin does"


def _key() -> bytes:
    return os.fsencode(f"xla-isolate {os.environ.get(KEY_VARIABLE, '').strip()}")


def _in_a_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="xla-isolate pod", daemon=True)
    thread.start()
    return thread


def _framed(connection: socket.socket) -> "Connection[Any, Any]":
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(connection.fileno()))


def _hang_up(connection: socket.socket) -> None:
    """This also wakes a thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class PeerConnection:
    """Messages and heartbeats, both ways. What is sent before the peer has come waits for it."""

    def __init__(self, deliver: Callable[[Message], None]) -> None:
        """``deliver`` is called in a thread. Its last message has the key "bye"."""
        self.deliver = deliver
        self.last_heard: float | None = None
        self.closing = threading.Event()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._taken = threading.Lock()
        self._socket: socket.socket | None = None
        self._ended = threading.Event()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def serve(self, connection: socket.socket, frames: "Connection[Any, Any]") -> None:
        """Exchange messages until either end leaves. Only the first caller is served."""
        if not self._taken.acquire(blocking=False):
            return
        self._socket, self.last_heard = connection, time.monotonic()
        writer = _in_a_thread(self._write, frames)
        try:
            self._read(frames)
        except (EOFError, OSError):
            self.deliver({"bye": "died, or its connection broke"})
        except (ValueError, RecursionError):
            self.deliver({"bye": "sent something that is not a message of ours"})
        self.send({"bye": "left"})
        writer.join()
        self._ended.set()

    def _read(self, frames: "Connection[Any, Any]") -> None:
        message: object = {}
        while isinstance(message, dict):
            self.last_heard = time.monotonic()
            if message:
                self.deliver(message)
            if "bye" in message:
                return
            message = json.loads(frames.recv_bytes(MAX_BYTES))
        raise ValueError

    def _write(self, frames: "Connection[Any, Any]") -> None:
        message: Message = {}
        # The reader tells of a broken connection. After an overlong message it has closed this.
        with contextlib.suppress(OSError, TypeError):
            while "bye" not in message:
                try:
                    message = self._outbox.get(timeout=_HEARTBEAT)
                except queue.Empty:
                    message = {}
                frames.send_bytes(json.dumps(message).encode())

    def close(self, limit: float) -> None:
        """The peer has until ``limit`` to read our last messages."""
        self.closing.set()
        if self._socket is not None:
            self._ended.wait(max(limit - time.monotonic(), 0))
            _hang_up(self._socket)


class PodListener:
    """Host 0's listening socket. It drops a caller that is not one of the hosts."""

    def __init__(self, where: tuple[str, int], peers: Mapping[int, PeerConnection]) -> None:
        """Listens on that address alone. Raises OSError."""
        self.refusals: dict[str, None] = {}
        self._peers = peers
        self._callers = threading.Semaphore(_MOST_CALLERS)
        family, *_, address = socket.getaddrinfo(*where, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(address, family=family, backlog=4096)
        self._socket.setblocking(True)
        _in_a_thread(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._callers.acquire():
                _in_a_thread(self._greet, self._socket.accept()[0])

    def _greet(self, connection: socket.socket) -> None:
        with connection, _framed(connection) as frames:
            impatience = threading.Timer(_TO_SAY_HELLO, _hang_up, [connection])
            impatience.daemon = True
            impatience.start()
            try:
                deliver_challenge(frames, _key())
                answer_challenge(frames, _key())
                peer = self._peers[int(frames.recv_bytes(16))]
            except AuthenticationError:
                self.refusals[f"a caller had another {KEY_VARIABLE}"] = None
                return
            except (EOFError, OSError, ValueError, KeyError, AssertionError):
                self.refusals[f"a caller {_NOT_OURS}"] = None
                return
            finally:
                impatience.cancel()
                self._callers.release()
            peer.serve(connection, frames)

    def close(self) -> None:
        _hang_up(self._socket)
        self._socket.close()


def call(where: tuple[str, int], index: int, leader: PeerConnection) -> None:
    """Keep trying to reach host 0, in a thread."""

    def work() -> None:
        while not leader.closing.is_set():
            try:
                connection = socket.create_connection(where, 1)
            except OSError:
                leader.closing.wait(0.1)
            else:
                with connection, _framed(connection) as frames:
                    return greet(connection, frames)
        return None

    def greet(connection: socket.socket, frames: "Connection[Any, Any]") -> None:
        try:
            answer_challenge(frames, _key())
            deliver_challenge(frames, _key())
            frames.send_bytes(b"%d" % index)
        except AuthenticationError:
            leader.deliver({"bye": f"has another {KEY_VARIABLE}"})
        except (EOFError, OSError, AssertionError):
            leader.deliver({"bye": _NOT_OURS})
        else:
            leader.serve(connection, frames)

    _in_a_thread(work)
