"""The pytest process: its side of a fork server. It starts one, and ends it."""

import contextlib
import functools
import os
import selectors
import signal
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from . import fork_server, forking, guardian, libc, tree
from .fork_server import Changes, Reply, Work
from .layer import Branch, Layer
from .wire import Channel

_SEND_LIMIT = 10.0  # a stopped fork server must not block us
# A guardian must not inherit either end of another server's connections: their closing is how
# a death is noticed. So each guardian closes the others' ends.
_our_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Program(NamedTuple):
    """A new interpreter to start."""

    command: list[str]
    boot: bytes  # that it finds in its directory
    changes: Changes
    terminal: Sequence[int]  # descriptors that it is given


class ForkServer:
    """The pytest process's connection to a fork server or a layer, and to the guardian above it."""

    def __init__(
        self,
        start: Callable[[socket.socket, socket.socket], int | None],
        parent: "ForkServer | None" = None,
    ) -> None:
        """``start`` gets the server's and the guardian's sockets, and returns our child's pid."""
        self.pid: int | None = None  # known once it has started something
        self.in_use = False  # from when it is taken until its children are closed
        self._parent = parent
        self.is_closed = self._is_dismissed = False
        with contextlib.ExitStack() as on_error:
            ours, theirs = map(on_error.enter_context, socket.socketpair())
            self._lifeline, lifeline = map(on_error.enter_context, socket.socketpair())
            _our_ends.update((ours, self._lifeline))
            self._guardian = start(theirs, lifeline)
            on_error.pop_all()
            theirs.close()
            lifeline.close()
        self.channel = Channel(ours, Reply)
        ours.settimeout(_SEND_LIMIT)
        self._lifeline.setblocking(False)

    @classmethod
    def forked(
        cls,
        scratch: str,
        prepare: Callable[[], Callable[[], Work]] | None,
        inherited: forking.InheritedState,
    ) -> "ForkServer":
        """A fork of this process, now: a layer, or without ``prepare`` a server that executes."""

        def start(connection: socket.socket, lifeline: socket.socket) -> int:
            def be_server() -> None:
                lifeline.close()
                if prepare is None:
                    fork_server.serve(connection, None, inherited)
                else:
                    channel = Channel(connection, Branch)
                    Layer(channel, prepare(), inherited).serve(channel)

            return forking.fork(be_server)

        server = cls(functools.partial(_start_guardian, scratch, start))
        if _readable(server._lifeline, _SEND_LIMIT) and any(error := server._lifeline.recv(1)):
            server.close()
            raise OSError(error[0], os.strerror(error[0]))
        return server

    def branch(self, layer: Channel | None = None) -> "ForkServer":
        """Fork a server from this layer, or from this server's child that reads ``layer``."""

        def ask(connection: socket.socket, lifeline: socket.socket) -> None:
            (layer or self.channel).send(Branch(), [connection.fileno(), lifeline.fileno()])

        return ForkServer(ask, parent=self)

    def is_alive(self) -> bool:
        """Between groups a fork server says nothing, so anything to read is its end."""
        return not self.is_closed and not _readable(self.channel.socket, 0)

    def hold(self, slot: int, descriptors: list[int]) -> None:
        """Keep these open for as long as any process lives, even if this one is killed."""
        if self._parent is not None:  # whose guardian is the last to go
            self._parent.hold(slot, descriptors)
            return
        with contextlib.suppress(OSError):  # the guardian was killed
            socket.send_fds(self._lifeline, [bytes([guardian.HOLD + slot])], descriptors)

    def processes(self) -> list[psutil.Process]:
        """All that the fork server started, and their descendants."""
        return [] if self.is_closed or self.pid is None else tree.descendants(self.pid)

    def dismiss(self) -> None:
        """Have it begin to end, so that several can at once. ``close`` waits for that."""
        if self._is_dismissed:
            return
        self._is_dismissed = True
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            self._lifeline.send(guardian.DISMISSED)

    def close(self) -> None:
        """Return once the fork server and all below it are gone."""
        if self.is_closed:
            return
        self.is_closed = True
        self.dismiss()
        is_stuck = not _readable(self._lifeline, tree.KILL_LIMIT + 2)
        if self._guardian is not None:
            if is_stuck:
                stuck = [*tree.descendants(self._guardian), psutil.Process(self._guardian)]
                tree.send(stuck, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):  # an in-process test may have reaped it
                os.waitpid(self._guardian, 0)
        elif is_stuck and self._parent is not None:
            self._parent.close()
        self.channel.close()
        self._lifeline.close()


def _start_guardian(
    scratch: str,
    start: Callable[[socket.socket, socket.socket], int],
    connection: socket.socket,
    lifeline: socket.socket,
) -> int:
    """Fork a guardian, which calls ``start``, and removes ``scratch`` if this process dies."""
    parent = os.getpid()

    def start_server() -> int:
        """Sends how the fork went: its error number, or zero."""
        try:
            with connection:
                pid = start(connection, lifeline)
        except OSError as error:
            lifeline.send(bytes([error.errno or 0]))
            libc.exit_now(1)
        with contextlib.suppress(OSError):  # the pytest process has died, as the guardian will see
            lifeline.send(bytes(1))
        return pid

    def be_guardian() -> None:
        for end in list(_our_ends):
            end.close()
        guardian.guard(parent, lifeline, scratch, start_server)

    return forking.fork(be_guardian)


def _readable(connection: socket.socket, timeout: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(timeout))


class Pool:
    """Fork servers that are alike. Another is started whenever all are in use."""

    def __init__(self, start: Callable[[], ForkServer]) -> None:
        self.uses = 0
        self._start = start
        self._servers: list[ForkServer] = []

    def take(self) -> ForkServer:
        """Raises OSError."""
        self.uses += 1
        for server in [server for server in self._servers if not server.in_use]:
            if server.is_alive():
                break
            self._servers.remove(server)
            server.close()
        else:
            self._servers.append(server := self._start())
        server.in_use = True
        return server

    def dismiss(self) -> None:
        for server in self._servers:
            server.dismiss()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for server in self._servers:
                stack.callback(server.close)
            self.dismiss()
