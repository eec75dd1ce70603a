"""A test's process: native frames at a crash, written after faulthandler's Python ones.

faulthandler passes a signal on to the handler that was there before it. That is this one, which
asks glibc for a backtrace and then dies of the same signal. It is Python code, so it needs the
GIL and the heap, and a crash can deny it both. The pytest process notices a process that has
crashed and lingers, and finishes it.
"""

import atexit
import ctypes
import faulthandler
import functools
import signal
from typing import Any

HEADING = "Native frames:"

_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_DEPTH = 48
_STACK_SIZE = 512 * 1024

_libc = ctypes.PyDLL(None)
_frames = (ctypes.c_void_p * _DEPTH)()
_descriptor = -1


class _Stack(ctypes.Structure):
    """C's ``stack_t``."""

    _fields_ = (("base", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _handle(number: int) -> None:
    try:
        heading = f"\n{HEADING}\n".encode()
        _libc.write(_descriptor, heading, len(heading))
        _libc.backtrace_symbols_fd(_frames, _libc.backtrace(_frames, _DEPTH), _descriptor)
    finally:
        _libc["raise"](number)


@functools.cache
def prepare() -> Any:
    """Load the unwinder, which a signal handler cannot. Return a stack for the handler, if any."""
    if not hasattr(_libc, "backtrace") or not hasattr(_libc, "sysv_signal"):
        return None
    _libc.backtrace(_frames, 1)
    _libc.malloc.restype = ctypes.c_void_p
    return _Stack(_libc.malloc(_STACK_SIZE), 0, _STACK_SIZE)


def enable(descriptor: int) -> None:
    """Enable faulthandler, with native frames where they can be had."""
    global _descriptor
    stack = prepare()
    if stack is not None:
        _descriptor = descriptor
        faulthandler.disable()
        for number in _FAULTS:
            _libc.sysv_signal(int(number), _handle)  # which resets itself when it is called
    faulthandler.enable(descriptor)
    if stack is not None:
        _libc.sigaltstack(ctypes.byref(stack), None)  # faulthandler's is too small for Python


@atexit.register
def _withdraw() -> None:
    """Python cannot be called while it shuts down. A fork, which never does, has dropped this."""
    if _descriptor >= 0:
        faulthandler.disable()
        for number in _FAULTS:
            _libc.sysv_signal(int(number), None)
        faulthandler.enable(_descriptor)
