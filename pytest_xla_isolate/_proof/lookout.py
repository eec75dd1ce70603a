"""The process that runs a test: sees the moment at which one function is entered.

It is a profile function, which coverage tools and debuggers leave alone, and it removes itself
at that moment, so the body runs at full speed. Wrapping the test would prove only that the
outermost decorator was called.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import body
from .programs import may_run_python

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANOTHER_PROGRAM = "a wrapper started another program, which may have run it"
_A_PROFILER = "a profiler was active"
_OUT_OF_SIGHT = {
    ("posix", "system"): _ANOTHER_PROGRAM,
    ("posix", "posix_spawn"): _ANOTHER_PROGRAM,
    ("posix", "posix_spawnp"): _ANOTHER_PROGRAM,
    ("sys", "setprofile"): _A_PROFILER,
}
_UNDERSTOOD = ("threading", "subprocess", __name__)  # their uses of those calls
_set_everywhere = getattr(threading, "setprofile_all_threads", None)  # since Python 3.12
SEES_RUNNING_THREADS = _set_everywhere is not None


class Lookout:
    def __init__(self, target: body.Body, found: Callable[[], None]) -> None:
        self.doubt: str | None = None
        self._target = target
        self._found = found
        self._resumed: dict[FrameType, int] = {}
        self._active = False
        self._has_seen = False

    def start(self) -> None:
        self._active = True
        if sys.getprofile() or threading.getprofile():
            self._active, self.doubt = False, _A_PROFILER
        elif _set_everywhere:
            _set_everywhere(self._see)
        else:
            threading.setprofile(self._see)
            sys.setprofile(self._see)

    def check(self) -> None:
        """Python drops a profile function in which an exception lands, such as a RecursionError."""
        if self._active and not self._has_seen and sys.getprofile() != self._see:
            self.doubt = self.doubt or "our profile function was removed"

    def stop(self) -> None:
        """Other threads take it off at their next call."""
        self._active = False
        if threading.getprofile() == self._see:
            threading.setprofile(None)
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._active:
            sys.setprofile(None)
            return
        # Closing a generator or coroutine that never ran also "calls" it, but moves it no further.
        for resumed, offset in list(self._resumed.items()):
            if resumed.f_lasti != offset:
                self._resumed.pop(resumed, None)
                self._enter()
                return
        if event == "return":
            self._resumed.pop(frame, None)
        elif event == "call" and self._target.runs_in(frame):
            if frame.f_code.co_flags & _RESUMABLE:
                self._resumed[frame] = frame.f_lasti
            else:
                self._enter()
        elif event == "call" and frame.f_code.co_name == "_execute_child":  # of subprocess.Popen
            if may_run_python(frame.f_locals.get("args")):
                self.doubt = _ANOTHER_PROGRAM
        elif event == "c_call" and frame.f_globals.get("__name__") not in _UNDERSTOOD:
            key = getattr(argument, "__module__", ""), getattr(argument, "__name__", "")
            profiler = type(getattr(argument, "__self__", None)).__name__ in ("Profile", "Profiler")
            self.doubt = _A_PROFILER if profiler else _OUT_OF_SIGHT.get(key, self.doubt)

    def _enter(self) -> None:
        sys.setprofile(None)  # each thread counts once
        self._has_seen = True
        self._found()
