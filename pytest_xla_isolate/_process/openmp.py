"""The pytest process: a child forked beside libgomp's pool hangs in its first parallel region.

torch starts that pool for any CPU operation on more than 2^15 elements. Once it is ended, each
process starts its own when it needs one. An old libgomp, such as torch 2.6's, cannot end it.
"""

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable

from .kernel import library_waited_in, read_text

_PAUSE_HARD = 2
_SPIN = 1.0  # an idle worker spins for a while, and shows where it belongs only once it sleeps


def end_pools() -> None:
    for pause in filter(None, _libraries().values()):
        pause(_PAUSE_HARD)


def has_a_lasting_pool() -> bool:
    """Whether a pool has been started that ``end_pools`` cannot end."""
    try:
        threads = set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return False
    return _is_among(frozenset(threads - {each.native_id for each in threading.enumerate()}))


@functools.lru_cache(maxsize=1)
def _is_among(threads: frozenset[int]) -> bool:
    old = {path for path, pause in _libraries().items() if not pause} if threads else set()
    limit = time.monotonic() + _SPIN
    for thread in threads if old else ():
        while read_text(f"/proc/{thread}/syscall").startswith("running"):
            if time.monotonic() > limit:
                return True  # as with OMP_WAIT_POLICY=ACTIVE
            time.sleep(0.005)
        if library_waited_in(thread) in old:
            return True
    return False


def _libraries() -> dict[str, Callable[[int], int] | None]:
    """Each loaded libgomp, with its way to end a pool."""
    import ctypes  # not for a run without isolated tests

    found = {}
    for path in set(re.findall(r"(?m)/.*/libgomp[^/\n]*$", read_text("/proc/self/maps"))):
        with contextlib.suppress(OSError):
            found[path] = getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "omp_pause_resource_all", None)
    return found
