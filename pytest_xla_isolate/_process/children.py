"""The pytest process: follows the processes that a fork server has started for one job."""

import contextlib
import os
import selectors
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from . import tree
from .client import ForkServer, Program
from .fork_server import Changes, NoServer, NotStarted, Reaped, Start, Started, Swept
from .traces import Traces
from .wire import Channel, Garbled

_DISCARD_LIMIT = 2.0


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
        self.directory = ""
        try:
            self.directory = tempfile.mkdtemp(dir=scratch)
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
                request = Start(members, program.command if program else None)
                with contextlib.suppress(ConnectionError):  # the first poll tells why
                    server.channel.send(request, descriptors)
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
        if self.server.is_closed and not self.gone:  # by a branch of it, or by its pool
            return self.abandon("its fork server was stopped, since a fork of it had frozen")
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
                case NoServer(reason):
                    news += self.abandon(f"it could not be started: {reason}")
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
        """Each member with its descendants. An orphan may be known by its group or session."""
        owners = {member.pid: index for index, member in enumerate(self.members)}
        for pid, index in list(owners.items()):
            with contextlib.suppress(OSError):
                if pid is not None:
                    owners[os.getpgid(pid)] = index
        found: list[list[psutil.Process]] = [[] for _ in self.members]
        for process in self.processes():  # parents come before their children
            with contextlib.suppress(psutil.Error, OSError):
                kin = (process.pid, process.ppid(), os.getpgid(process.pid), os.getsid(process.pid))
                owners[process.pid] = next((owners[pid] for pid in kin if pid in owners), 0)
                found[owners[process.pid]].append(process)
        return found

    @property
    def forked_from(self) -> int | None:
        return self.server.pid if self._forked else None

    def is_intact(self) -> bool:
        """For processes that have had no commands yet."""
        has_ended = self.server.is_closed or self.poll(0) or self.gone
        return not has_ended and os.path.isdir(self.directory)

    def is_quiet(self) -> bool:
        """For processes that wait for a command: anything to read is an end. It reads nothing."""
        return not (self.gone or self.server.is_closed or self._selector.select(0))

    def discard(self) -> None:
        """End processes that have had no commands, and keep their fork server."""
        for member in self.members:
            with contextlib.suppress(OSError):
                member.channel.socket.shutdown(socket.SHUT_WR)
        limit = time.monotonic() + _DISCARD_LIMIT
        while not (self.gone or self.server.is_closed) and (left := limit - time.monotonic()) > 0:
            self.poll(left)
        self.close()

    def close(self) -> None:
        if not self.gone:
            self.server.close()
        for member in self.members:
            member.channel.close()
        shutil.rmtree(self.directory, ignore_errors=True)
        self.server.in_use = False
