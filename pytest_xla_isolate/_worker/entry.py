"""The process that runs a test: proof that its body was entered, here or in what it started.

Wrapping the test would prove only that the outermost decorator was called. So a profile function,
which coverage tools and debuggers leave alone, waits for the body's own frame. It removes itself
at that moment, so the body runs at full speed.

New threads and forks inherit it, and multiprocessing's new interpreters are given one. Where the
body may have run out of their sight, the check says why, and does not call the test unrun.
"""

import contextlib
import inspect
import mmap
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import pytest

from .._fork_safety import needed_threads
from .._process import spawned_children
from .._process.tree import may_run_python
from . import body

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANOTHER_PROGRAM = "a wrapper started another program, which may have run it"
_A_PROFILER = "a profiler was active"
_OUT_OF_SIGHT = {
    ("posix", "system"): _ANOTHER_PROGRAM,
    ("posix", "posix_spawn"): _ANOTHER_PROGRAM,
    ("posix", "posix_spawnp"): _ANOTHER_PROGRAM,
    ("sys", "setprofile"): _A_PROFILER,
}
_NATIVE_NAMES = {name for _, name in _OUT_OF_SIGHT} | {"enable"}  # the last is cProfile's
_POPEN = "_execute_child"
_UNDERSTOOD = ("threading", "subprocess", __name__)  # their uses of those calls
_set_everywhere = getattr(threading, "setprofile_all_threads", None)  # since Python 3.12


class EntryCheck:
    """Whether one call of one test entered its body."""

    def __init__(
        self,
        item: pytest.Item,
        runs: int = 1,
        on_entry: Callable[[], None] = lambda: None,
        scratch: str | None = None,
    ) -> None:
        """``runs``: how many threads must enter. ``on_entry`` is called when the last does.

        ``scratch``: a directory that is removed even if this process dies.
        """
        self._scratch = scratch
        self._item = item
        self._runs = runs
        self._on_entry = on_entry
        self._target = body.find(item)
        self.applies = self._target is not None
        self.entered = False
        self.doubt: str | None = None  # why the body may have run unseen
        self._log: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._target is None:
            yield
            return
        # Shared with forks. It stays open for them, and for any thread that is still to count.
        self._count = mmap.mmap(-1, 1)
        self._profiler = EntryProfiler(self._target, self._count_one)
        self.doubt = _unwatched()
        with spawned_children.calling(
            "body", _watch_in_a_spawned_child, self._arguments_for_a_spawned_child
        ):
            self._profiler.start()
            try:
                yield
            finally:
                self._profiler.check()
                self._profiler.stop()
                self._conclude()

    def _count_one(self) -> None:
        if self._count[0] < self._runs:
            self._count[0] += 1  # no call in between, at which another thread could count
        if self._count[0] >= self._runs:
            self._profiler.stop()
            self._declare()

    def _declare(self) -> None:
        if not self.entered:
            self.entered = True
            self._on_entry()

    def _arguments_for_a_spawned_child(self) -> tuple[object, ...]:
        if self.entered:  # watching would only slow it down, and its imports most of all
            return None, ""
        if self._log is None:
            descriptor, self._log = tempfile.mkstemp(prefix="xla-isolate-", dir=self._scratch)
            os.close(descriptor)
        return self._target, self._log

    def _conclude(self) -> None:
        elsewhere = b""
        if self._log is not None:
            with contextlib.suppress(OSError), open(self._log, "rb") as log:
                elsewhere = log.read()
                os.unlink(self._log)
        if self._count[0] + elsewhere.count(b"+") >= self._runs:
            self._declare()
        if self.entered:
            self.doubt = None
        elif library := body.translator(self._item):
            self.doubt = f"{library} may have run a compiled form of it"
        else:
            self.doubt = self._profiler.doubt or self.doubt


def _unwatched() -> str | None:
    """Why a process or thread that is already running could run the body unseen, if one could."""
    if multiprocessing.active_children():
        return "a process that was already running may have run it"
    if not _set_everywhere and needed_threads():
        return "a thread that was already running may have run it (Python 3.12 can tell)"
    return None


def _watch_in_a_spawned_child(target: body.Body | None, path: str) -> None:
    def found() -> None:
        profiler.stop()
        with contextlib.suppress(OSError), open(path, "r+b") as log:
            log.seek(0, os.SEEK_END)
            log.write(b"+")

    if target is not None:
        profiler = EntryProfiler(target, found)
        profiler.start()


class EntryProfiler:
    """The profile function that sees the entry, in one process."""

    def __init__(self, target: body.Body, found: Callable[[], None]) -> None:
        self.doubt: str | None = None
        self._target = target
        self._names = {target.name, _POPEN}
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
        """Note if Python has dropped the profile function, as it does after an exception in it."""
        if self._active and not self._has_seen and sys.getprofile() != self._see:
            self.doubt = self.doubt or "our profile function was removed"

    def stop(self) -> None:
        """Remove the profile function. Other threads remove theirs at their next call."""
        self._active = False
        if threading.getprofile() == self._see:
            threading.setprofile(None)
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._active:
            sys.setprofile(None)
            return
        # This runs for every call of a wrapper, and of any import that it makes. So it asks little.
        if self._resumed and self._has_resumed(frame, event):
            self._enter()
        elif event == "call":
            if frame.f_code.co_name in self._names:
                self._see_call(frame)
        elif event == "c_call" and getattr(argument, "__name__", "") in _NATIVE_NAMES:
            self._see_native_call(frame, argument)

    def _has_resumed(self, frame: FrameType, event: str) -> bool:
        """Whether a generator or coroutine body has moved on.

        Closing one that never ran also counts as a call for the profiler, but does not move it.
        """
        for resumed, offset in list(self._resumed.items()):
            if resumed.f_lasti != offset:
                self._resumed.pop(resumed, None)
                return True
        if event == "return":
            self._resumed.pop(frame, None)
        return False

    def _see_call(self, frame: FrameType) -> None:
        if not self._target.runs_in(frame):
            if frame.f_code.co_name == _POPEN and may_run_python(frame.f_locals.get("args")):
                self.doubt = _ANOTHER_PROGRAM
        elif frame.f_code.co_flags & _RESUMABLE:
            self._resumed[frame] = frame.f_lasti
        else:
            self._enter()

    def _see_native_call(self, frame: FrameType, function: Any) -> None:
        if frame.f_globals.get("__name__") not in _UNDERSTOOD:
            key = getattr(function, "__module__", ""), function.__name__
            profiler = type(getattr(function, "__self__", None)).__name__ in ("Profile", "Profiler")
            self.doubt = _A_PROFILER if profiler else _OUT_OF_SIGHT.get(key, self.doubt)

    def _enter(self) -> None:
        sys.setprofile(None)  # each thread counts once
        self._has_seen = True
        self._found()
