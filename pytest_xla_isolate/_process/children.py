"""The pytest process: follows the processes of one job, each started by its own fork server."""

import contextlib
import os
import select
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from . import loop, tree, wire
from .client import ForkServer, Pool, Program
from .fork_server import Changes, NoServer, NotStarted, Reaped, Start, Started, Sweep, Swept
from .traces import Traces
from .wire import Channel, Garbled

_DISCARD_LIMIT = 2.0

News = list[tuple[int, Any]]


class Request(NamedTuple):
    """One process to start: a fork of that pool's layer, or else the program."""

    pool: Pool
    program: Program | None = None
    changes: Changes = {}  # noqa: RUF012


@dataclass(frozen=True)
class Lost:
    """We cannot follow this member any further."""

    reason: str


@dataclass
class Child:
    """One process of a job."""

    server: ForkServer
    traces: Traces
    channel: Channel
    is_forked: bool
    pid: int | None = None
    running: bool = True
    gone: bool = False  # its descendants too
    unsent: bytes = b""  # a process that hangs reads nothing, and must not block us


class Children:
    """A job's processes: the connections to them and to their servers, and their files."""

    def __init__(self, requests: Sequence[Request], scratch: str, expected: object) -> None:
        """Raises OSError."""
        self.members: list[Child] = []
        self.leftovers: list[tuple[int, str]] = []
        self.directory = ""
        self._will_sweep = False
        try:
            self.directory = tempfile.mkdtemp(dir=scratch)
            for request in requests:
                self._start(request, expected)
            if len(requests) == 1:
                self._ask_to_sweep()
        except BaseException:
            self.close()
            raise

    def _start(self, request: Request, expected: object) -> None:
        pool, program, changes = request
        traces = Traces(f"{self.directory}/process-{len(self.members)}")
        os.mkdir(traces.directory)
        if program:
            traces.boot.write_bytes(program.boot)
        server = pool.take()
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            server.in_use = False
            raise
        self.members.append(Child(server, traces, Channel(ours, expected), program is None))
        with theirs, contextlib.suppress(ConnectionError):  # the first poll tells why
            if program:
                start = Start(traces.directory, program.command, program.changes | changes)
                server.channel.send(start, [theirs.fileno(), *program.terminal])
            else:
                server.channel.send(Start(traces.directory, None, {}), [theirs.fileno()])

    def _ask_to_sweep(self) -> None:
        self._will_sweep = True
        for member in self.members:
            with contextlib.suppress(OSError):
                member.server.channel.send(Sweep())

    @property
    def gone(self) -> bool:
        return all(member.gone for member in self.members)

    def send(self, index: int, *commands: object) -> None:
        self.members[index].unsent += b"".join(map(wire.encode, commands))
        self._flush(self.members[index])

    def _flush(self, member: Child) -> None:
        try:
            sent = member.channel.socket.send(member.unsent, socket.MSG_DONTWAIT)
            member.unsent = member.unsent[sent:]
        except BlockingIOError:
            pass
        except OSError:  # it has died, which the fork server will report
            member.unsent = b""

    def _readers(self) -> dict[int, tuple[int, bool]]:
        """By descriptor: its member, and whether it is the server's."""
        found = {}
        for index, member in enumerate(self.members):
            if not member.gone:
                found[member.server.channel.socket.fileno()] = index, True
            found[member.channel.socket.fileno()] = index, False
        found.pop(-1, None)  # closed
        return found

    def _ready(self, timeout: float = 0) -> list[tuple[int, bool]]:
        poller, readers = select.poll(), self._readers()
        for descriptor in readers:
            poller.register(descriptor, select.POLLIN)
        return [readers[descriptor] for descriptor, _ in poller.poll(1000 * timeout)]

    async def wait(self, seconds: float) -> None:
        """Wait that long, or until there may be something to read."""
        writers = [member.channel.socket.fileno() for member in self.members if member.unsent]
        await loop.wait(seconds, [*self._readers()], [fd for fd in writers if fd >= 0])

    def poll(self, timeout: float = 0) -> News:
        """The members' messages, Lost, and Reaped after a member's last message."""
        news: News = []
        for index, member in enumerate(self.members):
            if member.unsent:
                self._flush(member)
            if member.server.is_closed and not member.gone:  # by a branch of it, or by its pool
                self._abandon(
                    index, "its fork server was stopped, since a fork of it had frozen", news
                )
        # Deaths first: another member's error may be the effect of one.
        for index, is_server in sorted(self._ready(timeout), key=lambda pair: not pair[1]):
            (self._read_server if is_server else self._read_child)(index, news)
        if not (self._will_sweep or any(member.running for member in self.members)):
            self._ask_to_sweep()
        return news

    def _read_child(self, index: int, news: News) -> bool:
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
        channel.close()
        return False

    def _read_server(self, index: int, news: News) -> None:
        member = self.members[index]
        try:
            replies = list(member.server.channel.receive())
        except (EOFError, Garbled):
            self._abandon(
                index, "the fork server (the template process), its parent, was killed", news
            )
            return
        for reply in replies:
            match reply:
                case NoServer(reason):
                    self._abandon(index, f"it could not be started: {reason}", news)
                case Started(pid, parent):
                    member.pid, member.server.pid = pid, parent
                case NotStarted(reason):
                    member.running = False
                    news.append((index, Lost(f"it could not be started: {reason}")))
                case Reaped():
                    member.running = False
                    self._drain(index, news)
                    news.append((index, reply))
                case Swept(leftovers):
                    self.leftovers += leftovers
                    member.gone = True

    def _drain(self, index: int, news: News) -> None:
        # A descendant may hold the other end. After this, reads end at what is already sent.
        with contextlib.suppress(OSError):
            self.members[index].channel.socket.shutdown(socket.SHUT_RD)
        while self._read_child(index, news):
            pass

    def abandon(self, reason: str) -> News:
        news: News = []
        for index, member in enumerate(self.members):
            if not member.gone:
                self._abandon(index, reason, news)
        return news

    def _abandon(self, index: int, reason: str, news: News) -> None:
        """Give up the fork server, whose guardian kills everything."""
        member = self.members[index]
        member.server.close()
        member.gone = True
        if member.running:
            member.running = False
            self._drain(index, news)
            news.append((index, Lost(reason)))

    def trees(self) -> list[list[psutil.Process]]:
        """Each member with its descendants, parents before their children."""
        return [member.server.processes() for member in self.members]

    def processes(self) -> list[psutil.Process]:
        return [process for found in self.trees() for process in found]

    def signal(self, indexes: Iterable[int], number: int) -> None:
        for member in (self.members[index] for index in indexes):
            if member.running:
                below = member.server.processes()
                tree.send((process for process in below if process.pid == member.pid), number)

    @property
    def forked_from(self) -> int | None:
        return self.members[0].server.pid if self.members[0].is_forked else None

    def is_intact(self) -> bool:
        """Whether processes that have had no commands yet can still be used."""
        has_ended = self.poll() or any(member.gone for member in self.members)
        return not has_ended and os.path.isdir(self.directory)

    def is_quiet(self) -> bool:
        """Whether processes that wait for a command are alive. It consumes no message."""
        has_ended = any(member.gone or member.server.is_closed for member in self.members)
        return not (has_ended or self._ready())

    def discard(self) -> None:
        """End processes that have had no commands, and keep their fork servers."""
        for member in self.members:
            with contextlib.suppress(OSError):
                member.channel.socket.shutdown(socket.SHUT_WR)
        limit = time.monotonic() + _DISCARD_LIMIT
        self.poll()
        while not self.gone and (left := limit - time.monotonic()) > 0:
            self.poll(left)
        self.close()

    def close(self) -> None:
        for member in self.members:
            if not member.gone:
                member.server.close()
            member.channel.close()
            member.server.in_use = False
        shutil.rmtree(self.directory, ignore_errors=True)
