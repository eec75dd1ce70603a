"""Any process: the threads that a fork would miss.

A child has only the thread that forked it. Counting threads cannot tell whether it will miss
the others: pytest's plugins own some that no test needs, and some pools stop themselves for a fork.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Set
from types import FrameType

from .._process.kernel import read_text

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


def native_threads() -> dict[object, str]:
    """Those that Python does not know of."""
    known = {str(thread.native_id) for thread in threading.enumerate()}
    tasks = os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ()
    names = {task: read_text(f"/proc/self/task/{task}/comm").strip() for task in {*tasks} - known}
    return {
        ("native thread", task): f"started the native thread {name!r}"
        for task, name in names.items()
        if name and name not in _HARMLESS_NATIVE
    }


@contextlib.contextmanager
def without_native_pools(staying: Set[object]) -> Iterator[None]:
    """Meanwhile, the pools are gone that start again by themselves in a fork."""
    from .._process import libc, openmp  # not for a run without isolated tests

    def have_ended() -> bool:
        limit = time.monotonic() + _TO_END
        while (left := native_threads().keys() - staying) and time.monotonic() < limit:
            time.sleep(0.002)
        return not left

    with contextlib.ExitStack() as stack:
        if native_threads().keys() - staying:
            openmp.end_pools()
            libc.fork_and_exit()  # which ends OpenBLAS's
            if not have_ended() and (torch := sys.modules.get("torch")):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)  # which ends the pool that an earlier call has started
                have_ended()
        yield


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
