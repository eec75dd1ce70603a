"""A layer and its forks: libraries that are imported ahead of the user's files.

An import reads variables. A file that sets one above its own import would be silently wrong in a
process that has the library already. So a framework is hidden, and the variables put back, until
the file's own import statement asks for it. If by then the file has changed a variable that the
import has read, this process is no good, and says so.

Other libraries cannot be hidden, since they need each other. With those, the process is no good if
the file's import changes such a variable at all.
"""

import contextlib
import copy
import gc
import importlib
import importlib.abc
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _frameworks
from .._fork_safety.generators import seed_torch_from_the_os
from .._frameworks.base import Framework
from .._model.libraries import is_installed
from .._model.settings import Environment
from .._model.steps import Preload
from .._process.fork_server import Changes, change_environment

# Read by numerical libraries as they are loaded.
_READ_NATIVELY = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_")
_EVERY_NAME = "="  # among those that were read. No variable can have it
_RARELY = 100_000  # new objects between two collections of garbage


class Preloaded(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """What has been imported ahead. It answers the first import of each hidden package."""

    def __init__(self, early: Environment, give_up: Callable[[Environment], None]) -> None:
        """``early`` has the variables that files set before their imports. ``give_up`` raises."""
        self.is_new = False  # this very process has imported a framework, or other libraries
        self._early = dict(early)
        self._give_up = give_up
        self._framework: Framework | None = None  # that is to be hidden
        self._packages: list[str] = []
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._has_libraries = False
        self._read: set[str] = set()
        self._read_first: set[str] = set()  # by the packages before the framework's last
        self._read_so_far: set[str] = set()  # by plugins too
        self._plugins_have_listed = False  # the whole environment
        self._prefixes: tuple[str, ...] = _READ_NATIVELY
        self._read_from: dict[str, str] = {}
        self._edits: Changes = {}  # that the framework's import has made
        self._ours: dict[str, str] = {}  # the environment, but for the file's changes

    def load(self, step: Preload, after_plugins: Callable[[Callable[[], None]], None]) -> None:
        """Import the step's modules. ``after_plugins`` loads plugins, then calls its argument."""

        def load() -> None:
            self._plugins_have_listed = _EVERY_NAME in self._read_so_far
            self._load(step)

        with _noting_reads(self._read_so_far):
            after_plugins(load)

    def may_set(self, variables: Environment) -> bool:
        """Whether these variables can still be set: nothing loaded so far can have read them."""
        if self._plugins_have_listed or _frameworks.imported():
            return not variables
        start_up = _code_run_at_start_up()
        return not any(name in self._read_so_far or name in start_up for name, _ in variables)

    def expect_early(self, variables: Environment) -> None:
        self._early.update(variables)

    def _load(self, step: Preload) -> None:
        self.is_new |= bool(step.modules) and step.framework in (None, *step.modules)
        if step.framework:
            self._framework = _frameworks.by_module(step.framework)
            self._prefixes += self._framework.read_at_import
            self._packages += [name for name in step.modules if name not in sys.modules]
            original = dict(os.environ)
            change_environment(self._early)
            self._read_from = dict(os.environ)
            change_environment(self._edits)  # of the packages before these
            self._import(step)
            self._edits = _changes(self._read_from, os.environ)
            change_environment(_changes(os.environ, original))
        elif step.modules:
            self._has_libraries, self._packages = True, []
            change_environment(self._edits)
            self._import(step)

    def _import(self, step: Preload) -> None:
        with _noting_reads(self._read), _collecting_rarely():
            for name in step.modules:
                if name not in sys.modules:
                    importlib.import_module(name)
                    if step.framework not in (None, name):
                        self._read_first |= self._read
        for framework in _frameworks.imported():
            self._prefixes += framework.read_at_import
            framework.prepare_fork_server(for_ranks=True)

    def hide(self) -> None:
        """Hide the framework. Call this just before the first of the user's files is imported."""
        self._ours = dict(os.environ)
        for name in list(sys.modules) if self._packages else ():
            if (package := name.partition(".")[0]) in self._packages:
                self._hidden.setdefault(package, {})[name] = sys.modules.pop(name)
        if self._hidden:
            sys.meta_path.insert(0, self)

    def expect(self, changes: Changes) -> None:
        """Note our own changes to the environment. Any others count as the file's."""
        ours = self._ours | changes
        self._ours = {name: value for name, value in ours.items() if value is not None}

    def check(self) -> None:
        """Give up if the file's import has changed a variable that a preloaded library had read."""
        if self._has_libraries and (changed := self._changed()):
            self._give_up(tuple(sorted(changed.items())))

    def _changed(self) -> Changes:
        return {
            name: value
            for name, value in _changes(self._ours, os.environ).items()
            if name in self._read or name.startswith(self._prefixes)
        }

    def _is_read_first(self, name: str) -> bool:
        """Whether a package before the framework's last one reads that variable at import."""
        last = self._framework.read_last if self._framework else ()
        is_native = name.startswith(self._prefixes) and not name.startswith(last)
        return is_native or name in self._read_first

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name][name].__spec__)
        assert spec is not None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Put a hidden package back in ``sys.modules``, from where the import system takes it."""
        is_last, changed = module.__name__ == self._packages[-1], self._changed()
        is_whole = self._framework is not None and module.__name__ == self._framework.module
        due = {pair for pair in self._early.items() if is_whole or self._is_read_first(pair[0])}
        if not due <= changed.items() <= self._early.items():
            self._give_up(tuple(sorted(changed.items())))
        for package in self._packages[: self._packages.index(module.__name__) + 1]:
            sys.modules.update(modules := self._hidden.pop(package, {}))
            if "torch" in modules:
                seed_torch_from_the_os()  # as its import does
        if is_last and self._framework:
            unset = (
                name for name in self._edits if os.environ.get(name) == self._read_from.get(name)
            )
            change_environment({name: self._edits[name] for name in unset})
            self._framework.prepare_fork_server(for_ranks=False)


def installed_modules() -> tuple[str, ...]:
    """The installed modules that this process has imported, each after those that it needs.

    It leaves out those with rewritten assertions: they are tests or plugins, which pytest loads.
    """
    found = []
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            spec = object.__getattribute__(module, "__dict__").get("__spec__")  # wakes no lazy one
            is_a_library = is_installed(str(getattr(spec, "origin", "")))
            if is_a_library and spec.name == name and not name.startswith("pytest_xla_isolate"):
                found += [] if type(spec.loader).__name__ == "AssertionRewritingHook" else [name]
    return tuple(found)


def _code_run_at_start_up() -> str:
    """The source of Python's own hooks. They have run before any read could be noted."""
    source = ""
    for name in ("sitecustomize", "usercustomize"):
        with contextlib.suppress(OSError, TypeError):
            source += inspect.getsource(sys.modules.get(name))  # type: ignore[arg-type]
    return source


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Collect garbage rarely, since an import makes many objects and little garbage."""
    usual = gc.get_threshold()
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        if gc.get_threshold() == (_RARELY, *usual[1:]):  # or a library has chosen its own
            gc.set_threshold(*usual)
    gc.collect(0)


@contextlib.contextmanager
def _noting_reads(read: set[str]) -> Iterator[None]:
    kind: Any = type(os.environ)
    look_up, iterate = kind.__getitem__, kind.__iter__

    def noting(environ: Any, name: str) -> Any:
        read.add(name.decode(errors="replace") if isinstance(name, bytes) else name)
        return look_up(environ, name)

    def noting_all(environ: Any) -> Any:
        read.add(_EVERY_NAME)
        return iterate(environ)

    kind.__getitem__, kind.__iter__ = noting, noting_all
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = look_up, iterate
