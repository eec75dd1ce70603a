"""The pytest process: its hold on a fork server, and on the guardian above it."""

import contextlib
import os
import selectors
import signal
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from . import fork_server, forking, guardian, tree
from .fork_server import Changes, Reply, Work
from .traces import Traces
from .wire import Channel, Garbled

_SEND_LIMIT = 10.0  # a stopped fork server must not block us
# A guardian must not inherit either end of another server's connections: their closing is how
# a death is noticed. So servers start one at a time, and each guardian closes the others' ends.
_starting = threading.Lock()
_our_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Program(NamedTuple):
    """A new interpreter to start."""

    command: list[str]
    boot: bytes  # that it finds in its directory
    changes: Changes
    terminal: Sequence[int]  # descriptors that it is given


class CannotFork(Exception):
    """A new interpreter did not become a fork server that is safe to fork."""


class ForkServer:
    """The pytest process's connection to a fork server, and to the guardian above it."""

    @classmethod
    def forked(
        cls, scratch: str, prepare: Callable[[], Work] | None, inherited: forking.InheritedState
    ) -> "ForkServer":
        """A fork of this process, now. ``prepare`` runs in it; without that, it cannot fork."""

        def start(connection: socket.socket, lifeline: socket.socket) -> int:
            def be_server() -> None:
                lifeline.close()
                fork_server.serve(connection, prepare, inherited)

            return forking.fork(be_server)

        return cls(scratch, start)

    @classmethod
    def executed(
        cls, scratch: str, program: Program, changes: Changes, patience: float
    ) -> "ForkServer":
        """A new interpreter, once it is ready."""
        traces = Traces(tempfile.mkdtemp(dir=scratch))
        traces.boot.write_bytes(program.boot)

        def start(connection: socket.socket, _: socket.socket) -> int:
            descriptors = [connection.fileno(), *program.terminal]
            environment = program.changes | changes
            return fork_server.execute(program.command, traces, environment, descriptors).pid

        self = cls(scratch, start)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if not _readable(self.channel.socket, patience):
                raise CannotFork(f"a new fork server was not ready after {patience:g} s")
            try:
                ready = next(self.channel.receive())
            except (EOFError, Garbled, StopIteration):
                raise CannotFork("a new fork server ended while it collected") from None
            self._shuts_down = True
            if ready.hazard:
                raise CannotFork(ready.hazard)
            on_error.pop_all()
        return self

    def __init__(self, scratch: str, start: Callable[[socket.socket, socket.socket], int]) -> None:
        """``scratch`` is removed if this process dies."""
        self.pid: int | None = None  # known once it has started something
        self._closed = False
        self._shuts_down = False
        parent = os.getpid()

        def start_server() -> int:
            with theirs:
                return start(theirs, lifeline)

        def be_guardian() -> None:
            _starting.release()  # a test may run pytest in its own process
            for end in (ours, self._lifeline, *_our_ends):
                end.close()
            guardian.guard(parent, lifeline, scratch, start_server)

        with _starting, contextlib.ExitStack() as on_error:
            ours, theirs = map(on_error.enter_context, socket.socketpair())
            self._lifeline, lifeline = map(on_error.enter_context, socket.socketpair())
            self._guardian = forking.fork(be_guardian)
            on_error.pop_all()
            theirs.close()
            lifeline.close()
            _our_ends.update((ours, self._lifeline))
        self.channel = Channel(ours, Reply)
        ours.settimeout(_SEND_LIMIT)
        self._lifeline.setblocking(False)

    def is_alive(self) -> bool:
        """Between groups a fork server says nothing, so anything to read is its end."""
        return not self._closed and not _readable(self.channel.socket, 0)

    def hold(self, descriptors: list[int]) -> None:
        """Keep these open for as long as any process lives, even if this one is killed."""
        with contextlib.suppress(OSError):  # the guardian was killed
            socket.send_fds(self._lifeline, [guardian.HOLD], descriptors)

    def processes(self) -> list[psutil.Process]:
        """All that the fork server started, and their descendants."""
        return [] if self._closed or self.pid is None else tree.descendants(self.pid)

    def close(self) -> None:
        """Return once the fork server and all below it are gone."""
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            self._lifeline.send(
                guardian.DISMISSED_GENTLY if self._shuts_down else guardian.DISMISSED
            )
        if not _readable(self._lifeline, tree.KILL_LIMIT + guardian.GENTLE_WAIT + 2):
            stuck = [*tree.descendants(self._guardian), psutil.Process(self._guardian)]
            tree.send(stuck, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # an in-process test may have reaped it
            os.waitpid(self._guardian, 0)
        self.channel.close()
        self._lifeline.close()


def _readable(connection: socket.socket, timeout: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(timeout))
