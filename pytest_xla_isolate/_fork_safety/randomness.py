"""A process that collects: the random state that a new interpreter would have for each file.

This process imports every file, and a new interpreter only one. So for each file we go through
the imports again on paper, and leave out those that it would not have seen.
"""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .. import _frameworks
from .._frameworks.base import when_imported
from . import generators, imports
from .generators import Generator
from .held import HeldGenerators
from .patches import Patches
from .seeding import SeedWatcher, Use

_UNKNOWN = object()  # a seeded state that this process never had


class Objection(NamedTuple):
    """Why a file's tests cannot be forked from this process."""

    reason: str
    final: bool  # or a process that imports fewer files may do


class _Import(NamedTuple):
    """What happened between two checks."""

    culprit: str
    file: str | None  # None: a conftest.py or a plugin
    modules: frozenset[str]  # the suite's that were first imported then
    directories: tuple[str, ...]  # the only ones that it is for, if it has any
    has_helpers: bool  # whether a module beside the file took part
    uses: dict[Generator, Use]


class _Plan:
    """One file's generators, as the imports that it would see leave them."""

    def __init__(self) -> None:
        self.states: dict[Generator, Hashable] = {}  # of those that are seeded
        self.for_all: Objection | None = None
        self.for_ranks: Objection | None = None

    def follow(self, culprit: str, generator: Generator, use: Use) -> None:
        """An import that a new interpreter would repeat in full."""
        state = self.states.get(generator)
        unseeded = [each for each in use.stretches[1:] if not each.seeded]
        if any(each.suite_drew for each in unseeded) or (use.first.suite_drew and state is None):
            text = f"{culprit} drew from {generator.module} without a seed"
            self.for_ranks = Objection(f"{text}, so forked ranks would get equal values", True)
        if use.first.drew and state is not None:
            if state != use.first.start:
                self.for_all = _moved(culprit, generator)
            self.states[generator] = use.first.end
        if use.last.seeded:
            self.states[generator] = use.last.end
        elif use.last is not use.first:
            self.states.pop(generator, None)

    def follow_part(self, done: _Import, generator: Generator, reached: set[str]) -> None:
        """Another file's import, of which a new interpreter would repeat some helper modules."""
        use = done.uses[generator]
        unseeded = [each for each in use.stretches if each.drew and not each.seeded]
        if done.modules & reached and unseeded:
            text = f"{done.culprit}, or a module that it imports, drew from {generator.module}"
            if generator in self.states:
                self.for_all = Objection(text, False)
            elif any(each.suite_drew for each in unseeded):
                self.for_ranks = self.for_ranks or Objection(text, False)
        for stretch in use.stretches:
            if stretch.importing & reached and stretch.seeded:
                # The draws after a helper's seed may be its own, or the other file's.
                self.states[generator] = _UNKNOWN if stretch.drew else stretch.end
            elif stretch.importing & reached:
                self.states.pop(generator, None)


def _moved(culprit: str, generator: Generator) -> Objection:
    text = f"{culprit} shares a seed for {generator.module} with another file's import"
    return Objection(text, False)


class Randomness:
    """Records what imports do to generators, and answers for one file at a time."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._watchers: dict[Generator, SeedWatcher] = {}
        self._cancel: list[Callable[[], None]] = []
        self._held = HeldGenerators()
        self._graph = imports.ImportGraph()
        self._imports: list[_Import] = []
        self._modules = 0  # how many there were at the last check
        self._checks = 0
        self._conftests: dict[str, ModuleType] = {}
        self._plans: dict[str, _Plan] = {}
        self._holders: dict[str, str] | None = None
        self._by_path: dict[str, ModuleType] | None = None

    def watch(self) -> None:
        self._patches, self._watchers = Patches(), {}
        self._modules = len(sys.modules)
        self._held.watch(self._patches)
        for each in generators.ALL:
            self._cancel.append(when_imported(each.module, functools.partial(self._follow, each)))
        for framework in _frameworks.ALL:  # JAX draws the delays of its retries as it is imported
            excuse = functools.partial(self._catch_up, by_the_suite=False)
            self._cancel.append(when_imported(framework.module, excuse, before=self._catch_up))

    def _catch_up(self, by_the_suite: bool = True) -> None:
        for watcher in self._watchers.values():
            watcher.catch_up(by_the_suite)

    def _follow(self, generator: Generator) -> None:
        # A suite may have put a stand-in under a library's name.
        with contextlib.suppress(AttributeError, TypeError, pickle.PickleError):
            self._watchers[generator] = SeedWatcher(generator, self._patches)

    def stop_watching(self) -> None:
        self._patches.undo()
        while self._cancel:
            self._cancel.pop()()

    def check(self, culprit: str, file: str | None) -> None:
        uses = {each: use for each, it in list(self._watchers.items()) if (use := it.take())}
        # Outside a package, each conftest.py takes the last one's place in sys.modules.
        conftest = sys.modules.get("conftest")
        path = getattr(conftest, "__file__", None)
        new = {path: conftest} if conftest and path and path not in self._conftests else {}
        self._conftests |= new
        if uses:
            modules = frozenset(imports.of_the_suite(skip=self._modules) | new)
            # Every interpreter loads the first conftest.py files. Later ones load when needed.
            later = filter(_is_a_conftest, modules) if self._checks else ()
            directories = tuple(os.path.dirname(each) + os.sep for each in later)
            seeders = (each.importing for use in uses.values() for each in use.stretches)
            helpers = bool(modules.union(*seeders) - {file})
            self._imports.append(_Import(culprit, file, modules, directories, helpers, uses))
        self._checks += 1
        self._modules = len(sys.modules)
        self._plans.clear()
        self._holders = self._by_path = None

    def objection(self, file: str, ranks: bool) -> Objection | None:
        plan = self._plan(file)
        found = [plan.for_all, *((plan.for_ranks, self._holds_one(file)) if ranks else ())]
        return max(filter(None, found), key=lambda each: each.final, default=None)

    def set_generators(self, file: str) -> None:
        states = self._plan(file).states
        for generator in (each for each in self._watchers if each.module in sys.modules):
            if generator not in states:
                generator.seed_from_the_os()
            elif states[generator] is not _UNKNOWN:
                generator.set_state(states[generator])

    def _plan(self, file: str) -> _Plan:
        if file in self._plans:
            return self._plans[file]
        plan = self._plans[file] = _Plan()
        reached: set[str] = set()
        siblings = self._siblings(file) if self._imports else set()
        for done in self._imports:
            if done.file == file or (not done.file and file.startswith(done.directories or "")):
                for generator, use in done.uses.items():
                    plan.follow(done.culprit, generator, use)
            elif done.has_helpers or done.file in siblings:
                reached = reached or self._graph.reached_from(file)
                for generator in done.uses:
                    plan.follow_part(done, generator, reached)
        for generator, state in plan.states.items():
            if state is _UNKNOWN:
                plan.for_all = _moved(os.path.basename(file), generator)
        return plan

    def _siblings(self, file: str) -> set[str]:
        """The collected files that this one takes a module, a class or a function from."""
        if self._by_path is None:
            self._by_path = imports.of_the_suite()
        return imports.seen_in(self._by_path[file]) if file in self._by_path else set()

    def _holds_one(self, file: str) -> Objection | None:
        if self._holders is None:
            self._holders = self._held.find(imports.of_the_suite() | self._conftests)
        if not self._holders:
            return None
        above = (str(each / "conftest.py") for each in Path(file).parents)
        reached = self._graph.reached_from(file, *filter(os.path.exists, above))
        for path in sorted(reached & self._holders.keys()):
            text = f"{os.path.basename(path)} holds the unseeded generator {self._holders[path]}"
            return Objection(f"{text}, so forked ranks would get equal values", True)
        return None


def _is_a_conftest(path: str) -> bool:
    return os.path.basename(path) == "conftest.py"
