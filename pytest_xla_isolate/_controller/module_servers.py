"""The pytest process: fork servers for the jobs whose files it has not imported.

    guardian - base server            a new interpreter with the framework imported, and no test
               +- guardian - plain server       its forks import their file themselves
               +- guardian - module server      has imported one file; its forks run the tests

There is one base for each environment, for the whole run if memory allows, so the framework is
imported once for each. Module servers come and go, so memory does not grow with the number of
modules. The plain server lists files, runs scripts, and serves a module that a fork would not do
justice to.
"""

import contextlib
import sys
import tempfile
from collections.abc import Hashable

import psutil

from .. import _frameworks
from .._devices.hosts import Host
from .._model.job import Job, Source
from .._model.settings import Environment
from .._process.client import CannotFork, ForkServer, Program
from .._process.fork_server import Branch, Changes
from .context import Context
from .fork_servers import kind_of
from .interpreters import Interpreters, patience

_OTHER_MODULES = 2  # that stay, beside the present one
_SPARE_MEMORY = 2 << 30  # with less, bases give way to a new one
_OWN_BASES = 3  # for modules that set variables before they import the framework

_BaseKey = tuple[Environment, str | None, Environment]  # and a ``Source``'s first two fields


class ModuleServers:
    """One slot's. Each dict has the least recently used first."""

    def __init__(self, context: Context, interpreters: Interpreters) -> None:
        self.notes: dict[str, None] = {}  # for the summary
        self._context = context
        self._interpreters = interpreters
        self._forks = context.options.start != "fresh" and sys.platform == "linux"
        self._bases: dict[_BaseKey, ForkServer] = {}
        self._branches: dict[tuple[_BaseKey, str | None, Hashable], ForkServer] = {}
        self._unsafe: set[Hashable] = set()  # keys of either

    def for_job(self, job: Job, source: Source, host: Host) -> tuple[ForkServer, Program | None]:
        """With what it is to execute, if a fork will not do. Raises OSError."""
        env = job.settings.env
        keys: list[_BaseKey] = [(env, source.framework, source.early)] if source.framework else []
        for key in [*keys, (env, None, ())] if self._forks and not job.settings.fresh else ():
            if key in self._unsafe:
                continue
            try:
                base = self._base(key, job)
                own = self._module(key, base, job, source, host)
                return own or self._branch(key, base, job, None, {}), None
            except CannotFork as error:
                self._unsafe.add(key)
                self.notes[
                    f"some tests start in new interpreters, which is much slower: {error}"
                ] = None
        return self._interpreters.test_processes(imports_alone=True)

    def _base(self, key: _BaseKey, job: Job) -> ForkServer:
        if key in self._bases and not self._bases[key].is_alive():
            self._close_base(key)
        if key not in self._bases:
            env, framework, early = key
            for old in [each for each in self._bases if each[2]][:-_OWN_BASES] if early else ():
                self._close_base(old)
            while self._bases and psutil.virtual_memory().available < _SPARE_MEMORY:
                self._close_base(next(iter(self._bases)))
                self.notes["memory was short, so some environments were started twice"] = None
            self._bases[key] = self._interpreters.fork_server(
                env, job.settings.timeout, imports_alone=True, framework=framework, early=early
            )
        self._bases[key] = self._bases.pop(key)
        return self._bases[key]

    def _module(
        self, key: _BaseKey, base: ForkServer, job: Job, source: Source, host: Host
    ) -> ForkServer | None:
        if job.lists or job.settings.script or source.hazard or (key, job.file) in self._unsafe:
            return None
        for old in [each for each in self._branches if each[1] not in (None, job.file)][
            :-_OTHER_MODULES
        ]:
            self._branches.pop(old).close()
        devices = job.settings.devices if host.kind == "CPU" and not host.simulated else None
        changes: Changes = {**_frameworks.cpu_variables(devices)} if devices else {}
        try:
            server = self._branch(key, base, job, job.file, changes | dict(job.settings.env))
        except CannotFork:  # each test will meet the same trouble, and report it
            self._unsafe.add((key, job.file))
            return None
        return None if kind_of(job) in server.refused else server

    def _branch(
        self, base_key: _BaseKey, base: ForkServer, job: Job, file: str | None, changes: Changes
    ) -> ForkServer:
        args = job.settings.args if file else None
        key = base_key, file, (args, tuple(changes.items()))
        server = self._branches.pop(key, None)
        if server is None or not server.is_alive():
            if server is not None:
                server.close()
            directory = tempfile.mkdtemp(dir=self._context.directories.scratch())
            request = Branch(directory, file, args, changes)
            server = base.branch(request, patience(job.settings.timeout))
        self._branches[key] = server
        return server

    def _close_base(self, key: _BaseKey) -> None:
        with contextlib.closing(self._bases.pop(key)):
            for branch in [each for each in self._branches if each[0] == key]:
                self._branches.pop(branch).close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for key in list(self._bases):
                stack.callback(self._close_base, key)
