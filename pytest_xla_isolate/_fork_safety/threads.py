"""Any process: the threads that a fork would miss.

A child has only the thread that forked it. Counting threads cannot tell whether it will miss
the others: pytest's plugins own some that no test needs, and OpenBLAS stops its own at a fork.
"""

import sys
import threading
from types import FrameType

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
        if module not in ("threading", "pytest_check.check_log"):  # which wraps every thread
            owner = module
        frame = frame.f_back
    return owner.lstrip("_").startswith(_HARMLESS)
