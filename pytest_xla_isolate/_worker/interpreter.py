"""A new interpreter: begins as the pytest process began, and then takes the other steps."""

import os
import socket
import sys

from .._devices import discovery
from .._fork_safety import ForkSafety
from .._model import hosts
from .._model.job import Boot, Command
from .._process import forking, libc, line_coverage, wire
from .._process.fork_server import change_environment
from .._process.layer import Branch
from .._process.traces import Traces
from .steps import Worker


def main() -> None:
    directory, *numbers = sys.argv[1:]
    connection, stdin, stdout, stderr = map(int, numbers)
    libc.die_with_parent()
    traces = Traces(directory)
    traces.record_stacks()
    os.dup2(stdin, 0)
    for descriptor in (stdin, stdout, stderr):
        os.set_inheritable(descriptor, False)
    [boot] = wire.Decoder(Boot).feed(traces.boot.read_bytes())
    sys.argv[:], sys.path[:] = boot.argv, boot.sys_path
    os.chdir(boot.directory)
    change_environment({"PYTHONHASHSEED": boot.hash_seed})
    if boot.coverage:
        line_coverage.start(boot.coverage, directory)
    discovery.settle(hosts.from_plain(boot.host))
    channel = wire.Channel(socket.socket(fileno=connection), Command | Branch)
    worker = Worker(boot, (stdout, stderr), ForkSafety())
    code = worker.serve(channel, traces)
    if worker.is_a_layer and worker.inherited:  # it has run no test, so it need not shut down
        forking.leave(code, worker.inherited)
    sys.exit(code)
