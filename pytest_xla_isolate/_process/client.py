"""The pytest process: its side of a fork server. It starts one, and follows its children."""

import contextlib
import functools
import os
import selectors
import shutil
import signal
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from . import fork_server, forking, guardian, tree
from .fork_server import Branch, Changes, NotStarted, Reaped, Reply, Start, Started, Swept, Work
from .traces import Traces
from .wire import Channel, Garbled

_SEND_LIMIT = 10.0  # a stopped fork server must not block us
_DISCARD_LIMIT = 2.0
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

    def __init__(
        self,
        start: Callable[[socket.socket, socket.socket], int | None],
        parent: "ForkServer | None" = None,
    ) -> None:
        """``start`` gets the server's and the guardian's sockets, and returns our child's pid."""
        self.pid: int | None = None  # known once it has started something
        self.refused: dict[tuple[str, bool], str] = {}  # as in ``Ready``
        self._parent = parent
        self._closed = False
        self._shuts_down = False
        with _starting, contextlib.ExitStack() as on_error:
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
        cls, scratch: str, prepare: Callable[[], Work] | None, inherited: forking.InheritedState
    ) -> "ForkServer":
        """A fork of this process, now. ``prepare`` runs in it; without that, it cannot fork."""

        def start(connection: socket.socket, lifeline: socket.socket) -> int:
            def be_server() -> None:
                lifeline.close()
                fork_server.serve(connection, prepare, inherited)

            return forking.fork(be_server)

        return cls(functools.partial(_start_guardian, scratch, start))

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

        return cls(functools.partial(_start_guardian, scratch, start))._once_ready(patience)

    def branch(self, request: Branch, patience: float) -> "ForkServer":
        """A server that this one forks, with a guardian of its own, once it is ready."""

        def ask(connection: socket.socket, lifeline: socket.socket) -> None:
            self.channel.send(request, [connection.fileno(), lifeline.fileno()])

        return ForkServer(ask, parent=self)._once_ready(patience)

    def _once_ready(self, patience: float) -> "ForkServer":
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
            self.refused = ready.refused
            on_error.pop_all()
        return self

    def is_alive(self) -> bool:
        """Between groups a fork server says nothing, so anything to read is its end."""
        return not self._closed and not _readable(self.channel.socket, 0)

    def hold(self, descriptors: list[int]) -> None:
        """Keep these open for as long as any process lives, even if this one is killed."""
        outermost = self._parent or self  # whose guardian is the last to go
        with contextlib.suppress(OSError):  # the guardian was killed
            socket.send_fds(outermost._lifeline, [guardian.HOLD], descriptors)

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
        is_stuck = not _readable(self._lifeline, tree.KILL_LIMIT + guardian.GENTLE_WAIT + 2)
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
    """It calls ``start`` for its server, and removes ``scratch`` if this process dies."""
    parent = os.getpid()

    def start_server() -> int:
        with connection:
            return start(connection, lifeline)

    def be_guardian() -> None:
        _starting.release()  # a test may run pytest in its own process
        for end in list(_our_ends):
            end.close()
        guardian.guard(parent, lifeline, scratch, start_server)

    return forking.fork(be_guardian)


def _readable(connection: socket.socket, timeout: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(timeout))


@dataclass(frozen=True)
class Lost:
    """We cannot follow this member any further."""

    reason: str


@dataclass
class Child:
    """One of them."""

    traces: Traces
    channel: Channel
    pid: int | None = None
    running: bool = True


class Children:
    """The connections to a fork server's present children, and their files."""

    def __init__(
        self,
        server: ForkServer,
        scratch: str,
        changes: Sequence[Changes],
        program: Program | None,
        expected: object,
    ) -> None:
        """Fork, or execute ``program``, once for each set of ``changes``. Raises OSError."""
        self.members: list[Child] = []
        self.leftovers: list[tuple[int, str]] = []
        self.gone = False
        self.server = server
        self._forked = program is None
        self._selector = selectors.PollSelector()
        self._selector.register(server.channel.socket, selectors.EVENT_READ)
        self.directory = tempfile.mkdtemp(dir=scratch)
        try:
            with contextlib.ExitStack() as stack:
                theirs = [stack.enter_context(self._add(expected)) for _ in changes]
                descriptors = [end.fileno() for end in theirs]
                if program is not None:
                    descriptors += program.terminal
                    changes = [program.changes | own for own in changes]
                    for member in self.members:
                        member.traces.boot.write_bytes(program.boot)
                directories = [member.traces.directory for member in self.members]
                members = list(zip(directories, changes, strict=True))
                server.channel.send(
                    Start(members, program.command if program else None), descriptors
                )
        except BaseException:
            self.close()
            raise

    def _add(self, expected: object) -> socket.socket:
        traces = Traces(f"{self.directory}/process-{len(self.members)}")
        os.mkdir(traces.directory)
        ours, theirs = socket.socketpair()
        self._selector.register(ours, selectors.EVENT_READ, len(self.members))
        self.members.append(Child(traces, Channel(ours, expected)))
        return theirs

    def send(self, index: int, command: object) -> None:
        with contextlib.suppress(OSError):  # it has died, which the fork server will report
            self.members[index].channel.send(command)

    def send_all(self, command: object) -> None:
        for index in range(len(self.members)):
            self.send(index, command)

    def poll(self, timeout: float) -> list[tuple[int, Any]]:
        """Wait for news: the members' messages, Lost, and Reaped after a member's last message."""
        news: list[tuple[int, Any]] = []
        ready = [key.data for key, _ in self._selector.select(timeout)]
        # Deaths first: another member's error may be the effect of one.
        if None in ready:
            self._read_server(news)
        for index in ready:
            if index is not None:
                self._read_child(index, news)
        return news

    def _read_child(self, index: int, news: list[tuple[int, Any]]) -> bool:
        channel = self.members[index].channel
        if channel.socket.fileno() < 0:
            return False
        try:
            for message in channel.receive():
                news.append((index, message))
        except Garbled:
            news.append((index, Lost("something else wrote to the descriptor it reports on")))
        except EOFError:
            pass
        else:
            return True
        self._selector.unregister(channel.socket)
        channel.close()
        return False

    def _read_server(self, news: list[tuple[int, Any]]) -> None:
        try:
            replies = list(self.server.channel.receive())
        except (EOFError, Garbled):
            news += self.abandon("the fork server (the template process), its parent, was killed")
            return
        for reply in replies:
            match reply:
                case Started(index, pid, parent):
                    self.members[index].pid, self.server.pid = pid, parent
                case NotStarted(index, reason):
                    self.members[index].running = False
                    news.append((index, Lost(f"it could not be started: {reason}")))
                case Reaped(index):
                    self.members[index].running = False
                    self._drain(index, news)
                    news.append((index, reply))
                case Swept(leftovers):
                    self.leftovers, self.gone = leftovers, True

    def _drain(self, index: int, news: list[tuple[int, Any]]) -> None:
        # A descendant may hold the other end. After this, reads end at what is already sent.
        with contextlib.suppress(OSError):
            self.members[index].channel.socket.shutdown(socket.SHUT_RD)
        while self._read_child(index, news):
            pass

    def abandon(self, reason: str) -> list[tuple[int, Any]]:
        """Give up the fork server, whose guardian kills everything."""
        self.server.close()
        self.gone = True
        news: list[tuple[int, Any]] = []
        for index, member in enumerate(self.members):
            if member.running:
                member.running = False
                self._drain(index, news)
                news.append((index, Lost(reason)))
        return news

    def processes(self) -> list[psutil.Process]:
        """The members and their descendants."""
        return self.server.processes()

    def signal(self, indexes: Iterable[int], number: int) -> None:
        if pids := {self.members[i].pid for i in indexes if self.members[i].running}:
            tree.send((process for process in self.processes() if process.pid in pids), number)

    def trees(self) -> list[list[psutil.Process]]:
        """Each member with its descendants. An orphan is known by its session, if at all."""
        owners = {member.pid: index for index, member in enumerate(self.members)}
        found: list[list[psutil.Process]] = [[] for _ in self.members]
        for process in self.processes():  # parents come before their children
            with contextlib.suppress(psutil.Error, OSError):
                kin = (process.pid, process.ppid(), os.getsid(process.pid))
                owners[process.pid] = next((owners[pid] for pid in kin if pid in owners), 0)
                found[owners[process.pid]].append(process)
        return found

    @property
    def forked_from(self) -> int | None:
        return self.server.pid if self._forked else None

    def is_intact(self) -> bool:
        """For processes that have had no commands yet."""
        return not self.poll(0) and not self.gone

    def discard(self) -> None:
        """End processes that have had no commands, and keep their fork server."""
        for member in self.members:
            with contextlib.suppress(OSError):
                member.channel.socket.shutdown(socket.SHUT_WR)
        limit = time.monotonic() + _DISCARD_LIMIT
        while not self.gone and (left := limit - time.monotonic()) > 0:
            self.poll(left)
        self.close()

    def close(self) -> None:
        if not self.gone:
            self.server.close()
        for member in self.members:
            member.channel.close()
        shutil.rmtree(self.directory, ignore_errors=True)
