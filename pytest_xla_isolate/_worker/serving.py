"""A new interpreter, or a fork of one: takes the pytest process's part, and becomes a base."""

import functools
import socket
from collections.abc import Sequence

import pytest

from .._compat import capture_into
from .._config import state
from .._process import forking, wire
from .._process.base import Base, Branch, Import
from .._process.fork_server import Ready
from .._process.traces import Traces
from .finder import Finder
from .importer import Importer
from .runner import prepare_base


def be_a_base(
    session: pytest.Session,
    connection: socket.socket,
    finder: Finder,
    files: Sequence[str],
    for_ranks: bool,
    earlier: forking.InheritedState | None = None,
) -> None:
    """Until the connection is closed. ``earlier``: what this process has inherited itself."""
    channel, config = wire.Channel(connection, Branch | Import), session.config
    ready = Ready(None, {})
    if config.stash[state.OPTIONS].start == "auto":
        ready = Ready(*config.stash[state.FORK_SAFETY].verdict(files))
    channel.send(ready)
    if ready.hazard is not None:
        return
    is_large = (
        bool(finder.preloaded) if isinstance(finder, Importer) else len(finder) >= forking.MANY
    )
    prepare = prepare_base(session, for_ranks, finder)
    inherited = forking.prepare(earlier is None and is_large, earlier)
    import_and_serve = functools.partial(_import_and_serve, session, finder, inherited)
    Base(channel, prepare, inherited, import_and_serve).serve()


def _import_and_serve(
    session: pytest.Session,
    importer: Finder,
    inherited: forking.InheritedState,
    request: Import,
    connection: socket.socket,
) -> None:
    assert isinstance(importer, Importer)
    forking.forget_inherited_handlers()
    inherited.restore()
    traces = Traces(request.directory)
    capture_into(session.config, traces.stdout, traces.stderr)
    importer.begin(lambda event: None, request.changes)
    importer.collect(session, request.file, request.args)
    be_a_base(session, connection, importer, [request.file], True, inherited)
    forking.leave(0, inherited)
