"""Any process: the calls into the C library that Python has no name for."""

import contextlib
import ctypes
import os
import re
import signal
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25  # since Linux 6.1; an older one refuses it
_HUGE = 2 << 20
_PR_SET_PTRACER = 0x59616D61

# PyDLL keeps the GIL, so daemon threads stand still during exit(), as in a real shutdown.
_libc = ctypes.PyDLL(None)
advise = _libc.madvise
advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Descendants that lose their parent become our children, however they detached."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def allow_tracing_by(pid: int) -> None:
    """Under Yama's default only an ancestor may trace us. pystack is a child of that process."""
    _prctl(_PR_SET_PTRACER, pid)


def use_huge_pages() -> None:
    """Make forks cheaper: a fork copies, and an exit frees, one entry per page."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for start, end in re.findall(
            r"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", maps.read()
        ):
            first, last = -(-int(start, 16) // _HUGE) * _HUGE, int(end, 16) // _HUGE * _HUGE
            if first < last:
                advise(first, last - first, _MADV_COLLAPSE)


def fork_and_exit() -> None:
    """Have native libraries prepare for a fork. Python's own handlers do not run."""
    if (pid := _libc.fork()) == 0:
        _libc._exit(0)
    if pid > 0:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def flush() -> None:
    _libc.fflush(None)


def forget_exit_handlers() -> None:
    """Make exit() run only the handlers registered from now on.

    They run newest first, and this one is ``_exit`` itself, which gets the status.
    """
    if hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc._exit, None)


def exit_now(code: int) -> NoReturn:
    """As ``os._exit``, which coverage.py may have patched to write a file."""
    _libc._exit(code)
    raise AssertionError


def exit_with_handlers(code: int) -> None:
    flush()
    if hasattr(_libc, "on_exit"):
        _libc.exit(code)
    exit_now(code)  # not glibc: the inherited handlers could not be dropped, so none runs
