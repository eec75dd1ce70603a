"""A process that collects: how a fork of it would differ from a new interpreter, and why.

Call ``watch``, then ``check`` before and after each import, then ``stop_watching``. ``by_file``
says what rules out every fork, and ``objection`` what rules out those for one file.
"""

from collections.abc import Iterable

from .. import _frameworks
from .._process import openmp
from .descriptors import Descriptors
from .memory import SharedMemory, child_processes
from .randomness import Objection, Randomness
from .threads import needed_threads

__all__ = ["ForkSafety", "Objection", "needed_threads"]

_RUNTIME = "runtime"


class ForkSafety:
    """What this process has started that a fork of it would miss, or share with other forks."""

    def __init__(self) -> None:
        # Each hazard's description, and the file whose import brought it.
        self._seen: dict[object, tuple[str, str | None]] = {}
        self._shared: dict[object, str] = {}
        self._watching = False
        self._memory = SharedMemory()
        self._descriptors = Descriptors()
        self._randomness = Randomness()

    @property
    def runtime(self) -> str | None:
        return self._seen[_RUNTIME][0] if _RUNTIME in self._seen else None

    @property
    def by_file(self) -> dict[str | None, str]:
        return {file: text for text, file in reversed(self._seen.values())}

    def objection(self, file: str, ranks: bool) -> Objection | None:
        """Why this file's tests, with or without ranks, cannot be forked though others can."""
        return self._randomness.objection(file, ranks)

    def verdict(self, files: Iterable[str]) -> tuple[str | None, dict[tuple[str, bool], str]]:
        """What rules out every fork, and what rules out those of a file, with or without ranks."""
        asked = [(file, ranks) for file in files for ranks in (False, True)]
        refused = {key: found.reason for key in asked if (found := self.objection(*key))}
        return next(iter(self.by_file.values()), None), refused

    def watch(self) -> None:
        """What is shared by now is not the suite's doing."""
        if not self._watching:
            self._watching = True
            self._memory.excuse()
            self.excuse_descriptors()
            self._randomness.watch()

    def finish(self) -> None:
        """Call this once the imports are over."""
        self.excuse_descriptors()
        self.check()
        self.stop_watching()

    def stop_watching(self) -> None:
        self._watching = False
        self._randomness.stop_watching()

    def excuse_descriptors(self) -> None:
        """Those opened since the last check belong to pytest and its plugins."""
        self._descriptors.excuse(but=self._shared)

    def check(self, culprit: str = "a conftest.py or a plugin", file: str | None = None) -> None:
        """Note each hazard present now. Those not seen before are ``culprit``'s doing."""
        present: dict[object, str] = {}
        if framework := _frameworks.started_runtime():
            present[_RUNTIME] = f"started the {framework} runtime"
        for ident, name in needed_threads().items():
            present[ident] = f"started the thread {name!r}"
        if openmp.has_a_lasting_pool():
            present["OpenMP"] = (
                "started the threads of an OpenMP library that is too old to end them"
            )
        if self._watching:
            self._shared = self._memory.find() | child_processes() | self._descriptors.find()
            self._randomness.check(culprit, file)
        for key, what in self._shared.items():
            present[key] = f"{what}, which forks would share"
        self._seen = {
            key: self._seen.get(key, (f"{culprit} {what}", file)) for key, what in present.items()
        }

    def set_generators(self, file: str) -> None:
        """In a fork: leave the global generators as a new interpreter's import of it would."""
        self._randomness.set_generators(file)
