"""A test's process: what we set up in it, and in each process that the test starts."""

import contextlib
import os

from .._devices import discovery
from .._model import hosts
from .._process import libc, spawned_children
from .._process.traces import Traces
from .usage import UsageMeter

_meters: list[UsageMeter] = []  # multiprocessing holds them only weakly


def follow(traces: Traces, pytest_pid: int, stack: contextlib.ExitStack) -> UsageMeter:
    arguments = traces.directory, pytest_pid, discovery.host()
    stack.enter_context(
        spawned_children.calling("worker", _start_in_a_spawned_child, lambda: arguments)
    )
    return _watch_this_and_its_forks(traces, pytest_pid)


def _watch_this_and_its_forks(traces: Traces, pytest_pid: int) -> UsageMeter:
    def open_to_inspection() -> None:
        libc.allow_tracing_by(pytest_pid)
        traces.record_stacks()

    libc.allow_tracing_by(pytest_pid)
    os.register_at_fork(after_in_child=open_to_inspection)
    return UsageMeter(traces.directory)


def _start_in_a_spawned_child(directory: str, pytest_pid: int, host: hosts.Host) -> None:
    discovery.settle(host)
    Traces(directory).record_stacks()
    _meters.append(_watch_this_and_its_forks(Traces(directory), pytest_pid))
    _meters[-1].look_for_hidden_use()
    _meters[-1].report_at_exit()
