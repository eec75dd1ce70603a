"""A new interpreter, or a fork of one: takes the pytest process's part, and is forked for tests."""

import contextlib
import functools
import gc
import os
import signal
import socket
from collections.abc import Sequence

import psutil
import pytest

from .._compat import capture_into
from .._config import state
from .._process import fork_server, forking, guardian, tree, wire
from .._process.fork_server import Branch, Ready
from .._process.traces import Traces
from .finder import Finder
from .importer import Importer
from .runner import prepare_fork_server


def become_a_fork_server(
    session: pytest.Session,
    connection: socket.socket,
    finder: Finder,
    files: Sequence[str],
    for_ranks: bool,
    earlier: forking.InheritedState | None = None,
) -> None:
    """This process is forked once, for the server, and then waits to run its exit handlers."""
    if not _say_whether_ready(session.config, connection, files):
        return
    prepare = functools.partial(prepare_fork_server, session, for_ranks, finder)
    inherited = forking.prepare(earlier is None and len(finder) >= forking.MANY, earlier)
    pid = forking.fork(lambda: fork_server.serve(connection, prepare, inherited))
    connection.close()
    server = psutil.Process(pid)
    while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):  # it could report no exit
        tree.send([server], signal.SIGCONT)


def be_a_base(session: pytest.Session, connection: socket.socket, importer: Importer) -> None:
    """Fork a guardian and a server for each request, until the connection is closed."""
    if not _say_whether_ready(session.config, connection, ()):
        return
    inherited = forking.prepare(many_forks=importer.preloaded is not None)
    gc.freeze()  # or each fork's first collection copies the whole heap
    channel, base = wire.Channel(connection, Branch), os.getpid()
    guardians: set[int] = set()

    def be_guardian(request: Branch, theirs: socket.socket, lifeline: socket.socket) -> None:
        def be_branch() -> None:
            lifeline.close()
            _be_a_branch(session, theirs, importer, request, inherited)

        def start() -> int:
            with theirs:
                return forking.fork(be_branch)

        channel.close()
        guardian.guard(base, lifeline, None, start)

    for request in channel:
        guardians = {pid for pid in guardians if not os.waitpid(pid, os.WNOHANG)[0]}
        theirs, lifeline = (socket.socket(fileno=channel.descriptors.pop(0)) for _ in range(2))
        with theirs, lifeline, contextlib.suppress(OSError):  # the closing tells of it
            guardians.add(forking.fork(functools.partial(be_guardian, request, theirs, lifeline)))


def _be_a_branch(
    session: pytest.Session,
    connection: socket.socket,
    importer: Importer,
    request: Branch,
    inherited: forking.InheritedState,
) -> None:
    forking.forget_inherited_handlers()
    inherited.restore()
    traces = Traces(request.directory)
    capture_into(session.config, traces.stdout, traces.stderr)
    fork_server.change_environment(request.changes)
    if request.file:
        importer.begin(lambda event: None)
        importer.collect(session, request.file, request.args)
    files = [request.file] if request.file else []
    become_a_fork_server(session, connection, importer, files, True, inherited)
    forking.leave(0, inherited)


def _say_whether_ready(
    config: pytest.Config, connection: socket.socket, files: Sequence[str]
) -> bool:
    safety, ready = config.stash[state.FORK_SAFETY], Ready(None, {})
    if config.stash[state.OPTIONS].start == "auto":
        asked = [(file, ranks) for file in files for ranks in (False, True)]
        refused = {key: found.reason for key in asked if (found := safety.objection(*key))}
        ready = Ready(next(iter(safety.by_file.values()), None), refused)
    wire.Channel(connection, Ready).send(ready)
    return ready.hazard is None
