"""Any process: decides whether it may become a layer, whose forks must act as new processes do.

Call ``check``, which only looks, after each piece of the user's code, so that it can say whose
doing a hazard is. ``hazard`` ends the thread pools that start again by themselves, and gives the
answer. In doubt we do not fork, which costs time but changes no verdict.
"""

from .. import _frameworks
from . import threads
from .descriptors import Descriptors
from .exit_handlers import users_exit_handlers
from .generators import Generators, Use
from .memory import SharedMemory, child_processes
from .runtime_start import RuntimeStart
from .threads import needed_threads

__all__ = ["ForkSafety", "needed_threads"]

_RUNTIME = "runtime"


class ForkSafety:
    """What this process has started that a fork of it would miss, or share with other forks."""

    def __init__(self) -> None:
        """Excuse all that this process has so far, which is not the suite's doing."""
        self.generators = Generators()
        self.runtime_start = RuntimeStart()
        self.is_collecting = False  # so what it imports is not for every file
        self.unseeded: dict[str | None, str] = {}  # draws that ranks must not share, by file
        self._found: dict[object, str] = {}
        self._memory = SharedMemory()
        self._descriptors = Descriptors()
        self._excused: set[object] = {*threads.native_threads(), *users_exit_handlers()}
        self._files: set[str] = set()
        self._seeder: str | None = None
        self._frameworks = _frameworks.imported()
        self._memory.excuse()
        self.excuse_descriptors()

    @property
    def runtime(self) -> str | None:
        """A sentence that says who has started a runtime, if anybody has."""
        return self._found.get(_RUNTIME)

    def excuse_descriptors(self) -> None:
        """Excuse the descriptors opened since the last check, which are pytest's or a hook's."""
        self._descriptors.excuse(but=self._found)

    def check_the_runtime(self, culprit: str) -> None:
        if framework := _frameworks.started_runtime():
            self._found.setdefault(_RUNTIME, f"{culprit} started the {framework} runtime")

    def check(self, culprit: str = "a conftest.py or a plugin", file: str | None = None) -> None:
        """Note each hazard present now. Those not seen before are ``culprit``'s doing."""
        shared = self._memory.find() | child_processes() | self._descriptors.find()
        present = {key: f"{what}, which forks would share" for key, what in shared.items()}
        present |= {key: f"started the thread {name!r}" for key, name in needed_threads().items()}
        present |= users_exit_handlers()
        present.update(threads.native_threads().items())
        self.check_the_runtime(culprit)
        self._found = ({_RUNTIME: self.runtime} if self.runtime else {}) | {
            key: self._found.get(key, f"{culprit} {what}")
            for key, what in present.items()
            if key not in self._excused
        }
        self._check_generators(culprit, file)

    def _check_generators(self, culprit: str, file: str | None) -> None:
        before, self._frameworks = self._frameworks, _frameworks.imported()
        self._files |= {file} if file else set()
        for module, use in self.generators.changes():
            if use is Use.SEEDED and self.is_collecting:
                self._seeder = self._seeder or f"{culprit} seeded {module}, or drew from a seed"
            # JAX draws the delays of its retries as it is imported.
            elif use is Use.DRAWN and (module != "random" or before == self._frameworks):
                self.unseeded[file] = f"{culprit} drew from {module} without a seed"

    def hazard(self) -> str | None:
        """Why this process must not be forked, if there is a reason."""
        self.is_collecting = False
        self.excuse_descriptors()
        threads.excuse_native_pools(self._excused)
        self.check()
        if self._seeder and len(self._files) > 1:
            return next(iter(self._found.values()), f"{self._seeder}, and other files must not")
        return next(iter(self._found.values()), None)
