"""A test's process: lets the computations that nobody has read end before the process does.

An interpreter that shuts down destroys JAX's client, which waits for them. A fork does not shut
down, so C's exit handlers would destroy what XLA's threads are still using, and it would crash.
JAX has no call that waits for a dropped result, so we wait until no native thread is busy.

A daemon thread could keep native threads busy for ever, as with numpy. A shutdown stops daemon
threads, and we stop them by keeping the GIL through each pause and the look that follows it.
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
_BUSY = (b"R", b"D")  # states


def wait_for_native_threads() -> None:
    limit, pause = monotonic() + _LONGEST, 0
    has_daemons = _thread._count() > 0  # all other threads have been joined
    # PyDLL keeps the GIL. CDLL leaves it to a computation's callbacks.
    libc = ctypes.PyDLL(None) if has_daemons else ctypes.CDLL(None)
    while monotonic() < limit:
        # Twice, since a thread that has been looked at may be handed work by one that has not.
        stats = _pause_and_read(libc, pause, 2 * _stat_files_of_native_threads())
        if not any(stat.rpartition(b") ")[2].startswith(_BUSY) for stat in stats):
            return
        pause = min(2 * pause + _FIRST_PAUSE, _LONGEST_PAUSE) if has_daemons else _FIRST_PAUSE


def _stat_files_of_native_threads() -> list[bytes]:
    # A native thread that has run a callback may be listed as a dummy.
    pythons = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    tasks = {*os.listdir(_TASKS)} - {str(thread.native_id) for thread in pythons}
    return [f"{_TASKS}/{task}/stat".encode() for task in tasks]


def _pause_and_read(libc: ctypes.CDLL, pause: int, paths: list[bytes]) -> list[bytes]:
    """Sleep, and then open, read and close each file. A file that is gone reads as empty.

    Python may switch threads in a loop, but not in these lazy iterators, which run no bytecode.
    """
    buffers = [ctypes.create_string_buffer(_LENGTH) for _ in paths]
    sleep = map(libc.usleep, [pause] if pause else [])
    to_read, to_close = itertools.tee(map(libc.open, paths, itertools.repeat(os.O_RDONLY)))
    reads = map(libc.read, to_read, buffers, itertools.repeat(ctypes.c_size_t(_LENGTH)))
    list(itertools.chain(sleep, zip(reads, map(libc.close, to_close), strict=True)))  # runs them
    return [buffer.value for buffer in buffers]
