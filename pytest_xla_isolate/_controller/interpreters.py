"""The pytest process: starts the new interpreters that repeat its own start."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from .._model.settings import Environment
from .._process import forking, wire
from .._process.client import ForkServer, Pool, Program
from .._process.fork_server import Changes
from .context import Context

_LEAST_PATIENCE, _MOST_PATIENCE = 60.0, 180.0  # for a server to start; between them, the deadline
# This package may have been found through a path that only the pytest process has.
_MAIN = "import sys; sys.path += {!r}; from {}._worker.interpreter import main; main()"


class Interpreters:
    """Each is told by the fields of ``Boot`` what to become."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._environment = dict(os.environ)  # before a test that runs here can change it
        self._executors = Pool(self._start_an_executor)

    def base(self, env: Environment, timeout: float, **boot: Any) -> Pool:
        """Raises CannotFork or OSError."""
        program = self._program(as_fork_server=True, **boot)
        started = ForkServer.executed(self._context.directories.scratch(), program, dict(env))
        return Pool.of(started.once_ready(patience(timeout), self._context.pause))

    def test_processes(self, **boot: Any) -> tuple[Pool, Program]:
        """Servers that can execute them, and what they are to execute."""
        return self._executors, self._program(**boot)

    def _start_an_executor(self) -> ForkServer:
        # By now this process has run tests, so a copy of it is good for nothing more.
        inherited = forking.prepare(many_forks=False)
        return ForkServer.forked(self._context.directories.scratch(), None, inherited)

    def _program(self, **fields: Any) -> Program:
        boot = dataclasses.replace(self._context.boot, **fields)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        package = Path(__file__).parents[1]
        main = _MAIN.format([str(package.parent)], package.name)
        # One hash seed for all, so that they agree on the order of parameters taken from a set.
        seed = self._environment.get("PYTHONHASHSEED", "")
        changes: Changes = {
            **dict.fromkeys(os.environ),
            **self._environment,
            "PYTHONHASHSEED": seed if seed.isdigit() else "1",
        }
        command = [sys.executable, *flags, "-c", main]
        return Program(command, wire.encode(boot), changes, self._context.terminal)

    def close(self) -> None:
        self._executors.close()


def patience(timeout: float) -> float:
    return min(max(timeout or _MOST_PATIENCE, _LEAST_PATIENCE), _MOST_PATIENCE)
