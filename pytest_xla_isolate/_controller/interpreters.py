"""The pytest process: says how to start a new interpreter that repeats its own start."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

from .._model.settings import Environment
from .._model.steps import Interpreter
from .._process import forking, wire
from .._process.children import Request
from .._process.client import ForkServer, Pool, Program
from .._process.fork_server import Changes
from .context import Context

# This package may have been found through a path that only the pytest process has.
_MAIN = "import sys; sys.path += {!r}; from {}._worker.interpreter import main; main()"


class Interpreters:
    """Owns the fork servers that start new interpreters, and clean up after them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._executors = Pool(self._start_an_executor)

    def request(self, step: Interpreter) -> Request:
        given = (self._context.environment | dict(step.env)).get("PYTHONHASHSEED")
        boot = dataclasses.replace(
            self._context.boot,
            early=step.early,
            env=step.env,
            hash_seed=given,
            sys_path=self._sys_path(step.env),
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

    def _sys_path(self, env: Environment) -> list[str]:
        """The run's ``sys.path``, with the PYTHONPATH of ``env`` in place of the run's."""
        boot = self._context.boot
        if "PYTHONPATH" not in dict(env):
            return boot.sys_path

        def entries(value: str | None) -> list[str]:
            parts = value.split(os.pathsep) if value else []
            return [*dict.fromkeys(os.path.normpath(Path(boot.directory, part)) for part in parts)]

        # Python puts them right before its standard library, which begins with an archive.
        archive = "python{}{}.zip".format(*sys.version_info)
        end = next((n for n, entry in enumerate(boot.sys_path) if entry.endswith(archive)), 0)
        before = boot.sys_path[:end]
        for entry in {*entries(self._context.environment.get("PYTHONPATH"))} & {*before}:
            before.remove(entry)
        return [*before, *entries(dict(env)["PYTHONPATH"]), *boot.sys_path[end:]]

    def _start_an_executor(self) -> ForkServer:
        # By now this process may have run tests, so a copy of it is good for nothing more.
        inherited = forking.prepare(many_forks=False, streams=self._context.streams)
        return ForkServer.forked(self._context.directories.scratch(), None, inherited)

    def close(self) -> None:
        self._executors.close()
