"""The pytest process: says how to start a new interpreter that repeats its own start."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

from .._model.steps import Interpreter
from .._process import forking, wire
from .._process.children import Request
from .._process.client import ForkServer, Pool, Program
from .._process.fork_server import Changes
from .context import Context

# This package may have been found through a path that only the pytest process has.
_MAIN = "import sys; sys.path += {!r}; from {}._worker.interpreter import main; main()"


class Interpreters:
    """Has the fork servers that execute them, and that reap and sweep as for any other process."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._executors = Pool(self._start_an_executor)

    def request(self, step: Interpreter) -> Request:
        given = (self._context.environment | dict(step.env)).get("PYTHONHASHSEED")
        boot = dataclasses.replace(
            self._context.boot, early=step.early, env=step.env, hash_seed=given
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        package = Path(__file__).parents[1]
        command = [sys.executable, *flags, "-c", _MAIN.format([str(package.parent)], package.name)]
        changes: Changes = {
            **dict.fromkeys(os.environ),
            **self._context.environment,
            **dict(step.env),
            "PYTHONHASHSEED": step.hash_seed,
        }
        program = Program(command, wire.encode(boot), changes, self._context.terminal)
        return Request(self._executors, program)

    def _start_an_executor(self) -> ForkServer:
        # By now this process may have run tests, so a copy of it is good for nothing more.
        inherited = forking.prepare(many_forks=False)
        return ForkServer.forked(self._context.directories.scratch(), None, inherited)

    def close(self) -> None:
        self._executors.close()
