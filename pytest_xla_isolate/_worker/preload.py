"""A fork server and its forks: a framework that is imported ahead, unseen by the test's file.

Importing a framework reads variables and sets others. A file that sets one above its own import
would be silently wrong in a process that has the framework already. So the modules are hidden,
and the variables put back, until the file's own import statement asks for them. If by then it has
changed a variable that the import reads, this process is no good, and says so.
"""

import contextlib
import copy
import importlib
import importlib.abc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._fork_safety import generators
from .._frameworks.base import Framework
from .._model.settings import Environment
from .._process.fork_server import Changes, change_environment

# Read by numerical libraries as they are loaded.
_READ_NATIVELY = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_")


class Preloaded(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the framework. Once it is hidden, answers the first import of each package."""

    def __init__(self, framework: Framework, early: Environment) -> None:
        """``early``: variables that files will set before they import it."""
        self._framework = framework
        self._early = dict(early)
        self._packages = [each for each in framework.packages if each not in sys.modules]
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        original = dict(os.environ)
        change_environment(self._early)
        self._read_from = dict(os.environ)
        with _noting_reads() as self._read:
            importlib.import_module(framework.module)
        framework.prepare_fork_server(for_ranks=True)
        self._edits = _changes(self._read_from, os.environ)
        change_environment(_changes(os.environ, original))

    def hide(self) -> None:
        """Call this in the process that is to import a file."""
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in self._packages:
                self._hidden.setdefault(package, {})[name] = sys.modules.pop(name)
        sys.meta_path.insert(0, self)
        self._ours = dict(os.environ)

    def expect(self, changes: Changes, give_up: Callable[[Environment], None]) -> None:
        """These changes are ours. Any others are the file's: ``give_up`` gets those, and raises."""
        ours = self._ours | changes
        self._ours = {name: value for name, value in ours.items() if value is not None}
        self._give_up = give_up

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name][name].__spec__)
        assert spec is not None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """The import system takes whatever is in ``sys.modules`` afterwards."""
        is_last = module.__name__ == self._packages[-1]
        changed = _changes(self._ours, os.environ)
        read = {name: value for name, value in changed.items() if self._is_read(name)}
        if not (read == self._early if is_last else read.items() <= self._early.items()):
            self._give_up(tuple(sorted(read.items())))
        for package in self._packages[: self._packages.index(module.__name__) + 1]:
            self._reveal(package)
        if is_last:
            unset = (
                name for name in self._edits if os.environ.get(name) == self._read_from.get(name)
            )
            change_environment({name: self._edits[name] for name in unset})
            self._framework.prepare_fork_server(for_ranks=False)

    def _is_read(self, name: str) -> bool:
        return name in self._read or name.startswith(
            self._framework.read_at_import + _READ_NATIVELY
        )

    def _reveal(self, package: str) -> None:
        modules = self._hidden.pop(package, {})
        sys.modules.update(modules)
        for generator in generators.ALL:
            if generator.module in modules:
                generator.seed_from_the_os()  # as an import does


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def noting(environ: Any, name: str) -> Any:
        read.add(name)
        return look_up(environ, name)

    kind.__getitem__ = noting
    try:
        yield read
    finally:
        kind.__getitem__ = look_up
