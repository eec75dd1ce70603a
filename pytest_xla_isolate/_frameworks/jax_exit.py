"""A test's process: lets the computations that nobody has read end before the process does.

An interpreter that shuts down destroys JAX's client, which waits for them. A fork does not shut
down, so C's exit handlers would destroy what XLA's threads are still using, and it would crash.
JAX has no call that waits for a result which has been dropped, so we watch those threads.
"""

import contextlib
import os
import threading
from time import monotonic, sleep

_TASKS = "/proc/self/task"
_LONGEST = 30.0  # seconds. Another library's thread may never rest
_PAUSE = 0.001


def wait_for_native_threads() -> None:
    limit = monotonic() + _LONGEST
    with contextlib.suppress(Exception):  # the test may have left anything patched
        # Twice, since one that has been looked at may be handed work by one that has not.
        while (_any_is_busy() or _any_is_busy()) and monotonic() < limit:
            sleep(_PAUSE)


def _any_is_busy() -> bool:
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    return any(map(_is_busy, {*os.listdir(_TASKS)} - pythons))


def _is_busy(task: str) -> bool:
    with contextlib.suppress(OSError), open(f"{_TASKS}/{task}/stat", "rb", 0) as file:
        return file.read(256).rpartition(b") ")[2][:1] in (b"R", b"D")
    return False
