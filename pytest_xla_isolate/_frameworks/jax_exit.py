"""A test's process: lets the computations that nobody has read end before the process does.

An interpreter that shuts down destroys JAX's client, which waits for them. A fork does not shut
down, so C's exit handlers would destroy what XLA's threads are still using, and it would crash.
JAX has no call that waits for a result which has been dropped, so we watch those threads.

They have no names, so we watch all native threads. A daemon thread could keep those busy for ever,
as with numpy. A shutdown stops daemon threads, and we do that by keeping the GIL during each look.
"""

import _thread
import ctypes
import itertools
import os
import threading
from time import monotonic

_TASKS = "/proc/self/task"
_LONGEST = 30.0  # seconds. Another library's thread may never rest
_FIRST_PAUSE, _LONGEST_PAUSE = 1000, 500_000  # microseconds. An idle pool may spin for a while
_LENGTH = 64  # of the part of a thread's stat file that has its state


def wait_for_native_threads() -> None:
    limit, pause = monotonic() + _LONGEST, 0
    has_daemons = _thread._count() > 0
    # Without them the GIL is released, since a computation's callbacks need it.
    libc = ctypes.PyDLL(None) if has_daemons else ctypes.CDLL(None)
    while _any_is_busy_after(pause, libc) and monotonic() < limit:
        pause = min(2 * pause + _FIRST_PAUSE, _LONGEST_PAUSE) if has_daemons else _FIRST_PAUSE


def _any_is_busy_after(pause: int, libc: ctypes.CDLL) -> bool:
    # A native thread that has run a callback may be listed as a dummy.
    pythons = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    tasks = {*os.listdir(_TASKS)} - {str(thread.native_id) for thread in pythons}
    # Twice, since a thread that has been looked at may be handed work by one that has not.
    paths = 2 * [f"{_TASKS}/{task}/stat".encode() for task in tasks]
    stats = [ctypes.create_string_buffer(_LENGTH) for _ in paths]
    to_read, to_close = itertools.tee(map(libc.open, paths, itertools.repeat(os.O_RDONLY)))
    reads = map(libc.read, to_read, stats, itertools.repeat(ctypes.c_size_t(_LENGTH)))
    looks = zip(reads, map(libc.close, to_close), strict=True)
    # These iterators run no bytecode, so Python cannot switch threads between the calls.
    list(itertools.chain(map(libc.usleep, [pause] if pause else []), looks))
    return any(stat.raw.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats)
