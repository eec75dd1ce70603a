"""The fork server: starts one process at a time, reaps it, and kills what it leaves.

Importing a framework takes seconds, and forking a process that has imported it takes
milliseconds. A fork of the live pytest process would inherit whatever earlier tests did. So a
server comes from a layer that has run no test, and runs none itself.
"""

import contextlib
import multiprocessing
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from . import crash_frames, forking, libc, tree
from .forking import InheritedState
from .traces import Traces
from .wire import Channel
from .working_set import WorkingSet

Changes: TypeAlias = dict[str, str | None]  # to the environment; None unsets


@dataclass(frozen=True)
class Start:
    """Asks for a process. It comes with that one's socket, and then other descriptors for it."""

    directory: str
    command: list[str] | None  # None: fork
    changes: Changes  # for a command


@dataclass(frozen=True)
class Sweep:
    """Asks that all which the process leaves be killed, once it has ended.

    What one rank has started may serve the others, so for ranks this comes after the last.
    """


@dataclass(frozen=True)
class Started:
    """The process runs, as a child of the server."""

    pid: int
    parent: int


@dataclass(frozen=True)
class NotStarted:
    """The fork or the exec failed."""

    reason: str


@dataclass(frozen=True)
class NoServer:
    """The fork for the server itself failed."""

    reason: str


@dataclass(frozen=True)
class Reaped:
    """The process has ended."""

    code: int
    peak: int  # resident bytes


@dataclass(frozen=True)
class Swept:
    """Its last descendant is gone. These had to be killed."""

    leftovers: list[tuple[int, str]]


Reply: TypeAlias = NoServer | Started | NotStarted | Reaped | Swept


# What a forked process does with its connection and its directory. Returns the exit code.
Work: TypeAlias = Callable[[socket.socket, Traces, InheritedState], int]


def change_environment(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _execute(
    command: list[str], traces: Traces, changes: Changes, descriptors: list[int]
) -> subprocess.Popen[bytes]:
    """The directory and the descriptors' numbers are appended to the command."""
    environment = {k: v for k, v in (os.environ | changes).items() if v is not None}
    with open(traces.stdout, "ab") as stdout, open(traces.stderr, "ab") as stderr:
        return subprocess.Popen(
            [*command, traces.directory, *map(str, descriptors)],
            env=environment,
            stdout=stdout,
            stderr=stderr,
            pass_fds=descriptors,
        )


def serve(
    connection: socket.socket, prepare: Callable[[], Work] | None, inherited: InheritedState
) -> None:
    """Be a fork server, in a fork made for that. Without ``prepare`` it can only execute."""
    forking.forget_inherited_handlers()
    _Server(connection, prepare() if prepare else None, inherited).serve()


class _Fork(multiprocessing.get_context("fork").Process):  # type: ignore[misc]
    """Unlike a bare fork, this resets multiprocessing's own state for the test."""

    _start_method = None  # or "fork" would become the test's default, and could not be changed

    def start(self) -> None:
        super().start()
        # We reap it ourselves, for its peak memory. The next start would, if it had ended by then.
        multiprocessing.process._children.discard(self)  # type: ignore[attr-defined]

    def ended(self, code: int) -> None:
        self._popen.returncode = code
        self.close()


class _Server:
    """The server's loop: it waits for a request, or for a child to end."""

    def __init__(
        self, connection: socket.socket, work: Work | None, inherited: InheritedState
    ) -> None:
        self._channel = Channel(connection, Start | Sweep)
        self._work = work
        self._inherited = inherited
        self._child: _Fork | subprocess.Popen[bytes] | None = None
        self._sweep_is_due = False
        self._working_set = WorkingSet()
        self._selector = selectors.PollSelector()
        self._woken, self._wake = os.pipe()

    def serve(self) -> None:
        """Obey requests until the pytest process closes the connection."""
        libc.adopt_orphans()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._selector.register(self._channel.socket, selectors.EVENT_READ)
        crash_frames.prepare()
        forking.freeze()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                for key, _ in self._selector.select():
                    if key.fd == self._woken:
                        os.read(self._woken, 4096)
                        self._reap()
                    else:
                        for request in self._channel.receive():
                            self._obey(request)
                if self._sweep_is_due and self._child is None:
                    self._sweep_is_due = False
                    self._channel.send(Swept(tree.sweep()))
        tree.sweep()

    def _obey(self, request: Start | Sweep) -> None:
        if isinstance(request, Sweep):
            self._sweep_is_due = True
            return
        descriptors, self._channel.descriptors = self._channel.descriptors, []
        traces = Traces(request.directory)
        # The child gets a group that we found and then leave, so a signal to it reaches nothing
        # above. As its leader, the child could not call setsid.
        guardians = os.getpgid(0)
        os.setpgid(0, 0)
        try:
            if request.command is None:
                self._child = self._fork(traces, descriptors[0])
            else:
                self._child = _execute(request.command, traces, request.changes, descriptors)
            reply: Reply = Started(self._child.pid, os.getpid())
        except OSError as error:
            reply = NotStarted(str(error))
        os.setpgid(0, guardians)
        self._channel.send(reply)
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork(self, traces: Traces, connection: int) -> _Fork:
        stdin = sys.stdin
        self._working_set.before_a_fork(traces.pages)

        def run() -> None:
            assert self._work is not None
            libc.die_with_parent()
            self._working_set.load()
            while os.getpgid(os.getppid()) == os.getpgid(0):  # the server is about to leave it
                os.sched_yield()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._channel.close()
            for descriptor in (self._woken, self._wake):
                os.close(descriptor)
            sys.stdin = stdin
            self._inherited.restore()
            code = self._work(socket.socket(fileno=connection), traces, self._inherited)
            self._working_set.sample()
            forking.leave(code, self._inherited)

        # Named as in a fresh start: libraries take any other name for one of their workers.
        process = _Fork(target=run, name="MainProcess")
        sys.stdin = None  # multiprocessing would close it, and pdb needs it
        try:
            process.start()
        finally:
            sys.stdin = stdin
        return process

    def _reap(self) -> None:
        """Reap all ended children. The test may be waiting for an orphan to be gone."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if self._child and self._child.pid == pid:
                    child, self._child, code = self._child, None, os.waitstatus_to_exitcode(status)
                    if isinstance(child, _Fork):
                        child.ended(code)
                        self._working_set.learn()
                    else:
                        child.returncode = code
                    self._channel.send(Reaped(code, usage.ru_maxrss * 1024))
