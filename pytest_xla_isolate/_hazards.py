"""The pytest process: what makes a fork unsafe, and which import caused it.

A child has only the thread that forked it. Counting threads cannot tell whether it will miss
the others: pytest's plugins own some that no test needs, and OpenBLAS stops its own at a fork.
"""

import sys
import threading
from types import FrameType

from . import _frameworks

_HARMLESS = ("execnet", "pytest_rerunfailures", "pytest_timeout", "tqdm", "debugpy", "pydevd")
_RUNTIME = "runtime"


class Hazards:
    def __init__(self) -> None:
        self._seen: dict[object, str] = {}

    @property
    def runtime(self) -> str | None:
        return self._seen.get(_RUNTIME)

    @property
    def first(self) -> str | None:
        return next(iter(self._seen.values()), None)

    def check(self, culprit: str) -> None:
        """Note each hazard present now. Those not seen before are ``culprit``'s doing."""
        present: dict[object, str] = {
            ident: f"the thread {name!r}" for ident, name in needed_threads().items()
        }
        if framework := _frameworks.started_runtime():
            present = {_RUNTIME: f"the {framework} runtime", **present}
        self._seen = {
            key: self._seen.get(key, f"{culprit} started {what}") for key, what in present.items()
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
