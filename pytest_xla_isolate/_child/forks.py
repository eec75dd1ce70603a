"""A template and its forks: what makes a copy of a pytest run into a test's process."""

import socket

import pytest

from .. import _frameworks, _orders
from .._compat import capture_into, release_logging
from .._process import wire
from .._process.fork_server import Work
from .._process.traces import Traces
from .runner import Find, Runner


def prepare_template(session: pytest.Session, for_ranks: bool, find: Find | None = None) -> Work:
    """Do once, in the template, what each of its forks would otherwise repeat."""
    for framework in _frameworks.imported():
        framework.prepare_fork_server(for_ranks)
    runner = Runner(session, find or (lambda address: session.items[address[0]]), forked=True)

    def work(connection: socket.socket, traces: Traces) -> int:
        traces.record_stacks()
        capture_into(session.config, traces.stdout, traces.stderr)
        code = runner.serve(wire.Channel(connection, _orders.Order), traces)
        if capture := session.config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()  # for what exit handlers print
        release_logging()  # or what they log, torch_xla's late errors too, is lost
        return code

    return work
