"""The pytest process: fork servers for the jobs whose files it has not imported.

    base                a new interpreter with the framework imported, and no test
    +- servers          their forks import their file themselves
    +- module's base    has imported one file
       +- servers       their forks run its tests

There is one base for each environment, for the whole run if memory allows, so the framework is
imported once for each. Modules' bases come and go, so memory does not grow with the number of
modules. The base's own servers list files, run scripts, and serve a module that a fork would not do
justice to.
"""

import contextlib
import tempfile
from collections.abc import Hashable

import psutil

from .. import _frameworks
from .._devices.hosts import Host
from .._model.job import Job, Source
from .._model.settings import Environment
from .._process.base import Import
from .._process.client import CannotFork, Pool, Program
from .._process.fork_server import Changes
from .context import Context
from .fork_servers import kind_of
from .interpreters import Interpreters, patience

_OTHER_MODULES = 2  # that stay, beside the present one
_SPARE_MEMORY = 2 << 30  # with less, bases give way to a new one
_OWN_BASES = 3  # for modules that set variables before they import the framework

_BaseKey = tuple[Environment, str | None, Environment]  # and a ``Source``'s first two fields


class ModuleServers:
    """Each dict has the least recently used first."""

    def __init__(self, context: Context, interpreters: Interpreters) -> None:
        self.notes: dict[str, None] = {}  # for the summary
        self._context = context
        self._interpreters = interpreters
        self._forks = context.options.forks
        self._bases: dict[_BaseKey, Pool] = {}
        self._modules: dict[tuple[_BaseKey, str, Hashable], Pool] = {}
        self._unsafe: set[Hashable] = set()  # keys of either

    def for_job(self, job: Job, source: Source, host: Host) -> tuple[Pool, Program | None]:
        """With what it is to execute, if a fork will not do. Raises OSError."""
        env = job.settings.env
        keys: list[_BaseKey] = [(env, source.framework, source.early)] if source.framework else []
        for key in [*keys, (env, None, ())] if self._forks and not job.settings.fresh else ():
            if key in self._unsafe:
                continue
            try:
                base = self._base(key, job)
                return self._module(key, base, job, source, host) or base, None
            except CannotFork as error:
                self._unsafe.add(key)
                self.notes[
                    f"some tests start in new interpreters, which is much slower: {error}"
                ] = None
        return self._interpreters.test_processes(imports_alone=True)

    def _base(self, key: _BaseKey, job: Job) -> Pool:
        if key in self._bases and not self._bases[key].is_alive():
            self._close_base(key)
        if key not in self._bases:
            env, framework, early = key
            for old in [each for each in self._idle() if each[2]][:-_OWN_BASES] if early else ():
                self._close_base(old)
            while (idle := self._idle()) and psutil.virtual_memory().available < _SPARE_MEMORY:
                self._close_base(idle[0])
                self.notes["memory was short, so some environments were started twice"] = None
            self._bases[key] = self._interpreters.base(
                env, job.settings.timeout, imports_alone=True, framework=framework, early=early
            )
        self._bases[key] = self._bases.pop(key)
        return self._bases[key]

    def _idle(self) -> list[_BaseKey]:
        busy = {key[0] for key, pool in self._modules.items() if pool.in_use}
        return [key for key, pool in self._bases.items() if not (pool.in_use or key in busy)]

    def _module(
        self, base_key: _BaseKey, base: Pool, job: Job, source: Source, host: Host
    ) -> Pool | None:
        file, args = job.file, job.settings.args
        if job.lists or job.settings.script or source.hazard or (base_key, file) in self._unsafe:
            return None
        others = [key for key, pool in self._modules.items() if key[1] != file and not pool.in_use]
        for old in others[:-_OTHER_MODULES]:
            self._modules.pop(old).close()
        devices = job.settings.devices if host.kind == "CPU" and not host.simulated else None
        key = base_key, file, (args, devices)
        pool = self._modules.pop(key, None)
        if pool is None or not pool.is_alive():
            if pool is not None:
                pool.close()
            changes: Changes = {**_frameworks.cpu_variables(devices)} if devices else {}
            directory = tempfile.mkdtemp(dir=self._context.directories.scratch())
            assert base.base is not None
            own = base.base.branch(Import(directory, file, args, changes | dict(job.settings.env)))
            try:
                pool = Pool.of(own.once_ready(patience(job.settings.timeout), self._context.pause))
            except CannotFork:  # each test will meet the same trouble, and report it
                self._unsafe.add((base_key, file))
                return None
        self._modules[key] = pool
        return None if kind_of(job) in pool.refused else pool

    def _close_base(self, key: _BaseKey) -> None:
        with contextlib.closing(self._bases.pop(key)):
            for branch in [each for each in self._modules if each[0] == key]:
                self._modules.pop(branch).close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for key in list(self._bases):
                stack.callback(self._close_base, key)
