"""A test's process and its workers: what we set up in each process that the test starts."""

import contextlib

from .._devices import hosts
from .._process import heirs
from .._process.traces import Traces
from .._proof.usage import Meter

_meters: list[Meter] = []  # multiprocessing holds them only weakly


def follow(traces: Traces, stack: contextlib.ExitStack) -> Meter:
    arguments = traces.directory, hosts.host()
    stack.enter_context(heirs.calling("worker", _start_in_an_heir, lambda: arguments))
    return Meter(traces.directory)


def _start_in_an_heir(directory: str, host: hosts.Host) -> None:
    hosts.settle(host)
    _meters.append(Meter(directory))
    _meters[-1].report_at_exit()
