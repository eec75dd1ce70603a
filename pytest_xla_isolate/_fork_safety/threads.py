"""Any process: the threads that a fork would miss.

A child has only the thread that forked it. Counting threads cannot tell whether it will miss
the others: pytest's plugins own some that no test needs, and some pools stop themselves for a fork.
"""

import os
import sys
import threading
import time
from types import FrameType

from .._process.kernel import library_waiting, read_text

_HARMLESS = (
    "execnet",
    "pytest_rerunfailures",
    "pytest_timeout",
    # A framework's import may start this pool. A fork makes its own when it needs one.
    "torch._inductor.compile_worker",
    "tqdm",
    "debugpy",
    "pydevd",
)


_HARMLESS_NATIVE = ("jemalloc_bg_thd",)  # pyarrow's allocator does without it in a fork
_TO_END = 0.3  # seconds, for a thread that has been told to


def native_threads() -> dict[tuple[str, int], str]:
    """Describe the threads that Python does not know of."""
    known = {str(thread.native_id) for thread in threading.enumerate()}
    tasks = os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ()
    names = {task: read_text(f"/proc/self/task/{task}/comm").strip() for task in {*tasks} - known}
    return {
        ("native thread", int(task)): f"started the native thread {name!r}"
        for task, name in names.items()
        if name and name not in _HARMLESS_NATIVE
    }


def excuse_native_pools(excused: set[object]) -> None:
    """End the native thread pools that restart in a fork, or add their threads to ``excused``."""
    if not native_threads().keys() - excused:
        return
    from .._process import libc, openmp  # not for a run without isolated tests

    openmp.end_pools()
    libc.fork_and_exit()  # which ends OpenBLAS's
    limit = time.monotonic() + _TO_END
    while (left := native_threads().keys() - excused) and time.monotonic() < limit:
        # torch.set_num_threads starts these, and a fork of torch makes its own.
        excused |= {key for key in left if "/libtorch_cpu" in library_waiting(key[1])}
        time.sleep(0.002)


def needed_threads() -> dict[object, str]:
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
