"""The pytest process: what makes a fork unsafe, and which import caused it.

A child has only the thread that forked it. Counting threads cannot tell whether it will miss
the others: pytest's plugins own some that no test needs, and OpenBLAS stops its own at a fork.
"""

import sys
import threading
from types import FrameType

from . import _frameworks
from ._process import openmp

_HARMLESS = (
    "pytest_xla_isolate._controller",
    "execnet",
    "pytest_rerunfailures",
    "pytest_timeout",
    # A framework's import may start this pool. A fork makes its own when it needs one.
    "torch._inductor.compile_worker",
    "tqdm",
    "debugpy",
    "pydevd",
)
_RUNTIME = "runtime"


class ForkSafety:
    """What this process has started that a fork of it would miss."""

    def __init__(self) -> None:
        # Each hazard's description, and the file whose import brought it.
        self._seen: dict[object, tuple[str, str | None]] = {}

    @property
    def runtime(self) -> str | None:
        return self._seen[_RUNTIME][0] if _RUNTIME in self._seen else None

    @property
    def by_file(self) -> dict[str | None, str]:
        return {file: text for text, file in reversed(self._seen.values())}

    def check(self, culprit: str = "a conftest.py or a plugin", file: str | None = None) -> None:
        """Note each hazard present now. Those not seen before are ``culprit``'s doing."""
        present: dict[object, str] = {
            ident: f"the thread {name!r}" for ident, name in needed_threads().items()
        }
        if openmp.has_a_lasting_pool():
            present["OpenMP"] = "the threads of an OpenMP library that is too old to end them"
        if framework := _frameworks.started_runtime():
            present = {_RUNTIME: f"the {framework} runtime", **present}
        self._seen = {
            key: self._seen.get(key, (f"{culprit} started {what}", file))
            for key, what in present.items()
        }


def needed_threads() -> dict[int, str]:
    """The names of the other threads that a test could depend on."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        ident: names.get(ident, "unnamed")
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident() and not _is_harmless(frame)
    }


def _is_harmless(frame: FrameType | None) -> bool:
    """Judge a thread by whose code it was started on."""
    owner = ""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module != "threading":
            owner = module
        frame = frame.f_back
    return owner.lstrip("_").startswith(_HARMLESS)
