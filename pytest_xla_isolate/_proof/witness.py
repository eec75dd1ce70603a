"""The process that runs a test: whether its body was entered, here or in what it started.

New threads and forks inherit the lookout, and multiprocessing's new interpreters are given one.
Where the body may have run out of their sight, the witness says so and accuses nobody.
"""

import contextlib
import mmap
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator

import pytest

from .._hazards import needed_threads
from .._process import spawned_children
from . import body
from .lookout import SEES_RUNNING_THREADS, Lookout


class Witness:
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
        self._lookout = Lookout(self._target, self._count_one)
        self.doubt = _unwatched()
        with spawned_children.calling(
            "body", _watch_in_a_spawned_child, self._arguments_for_a_spawned_child
        ):
            self._lookout.start()
            try:
                yield
            finally:
                self._lookout.check()
                self._lookout.stop()
                self._conclude()

    def _count_one(self) -> None:
        self._count[0] = min(self._count[0] + 1, self._runs)
        if self._count[0] == self._runs:
            self._lookout.stop()
            self._declare()

    def _declare(self) -> None:
        if not self.entered:
            self.entered = True
            self._on_entry()

    def _arguments_for_a_spawned_child(self) -> tuple[object, ...]:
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
            self.doubt = self._lookout.doubt or self.doubt


def _unwatched() -> str | None:
    """What is already running, and could be handed the body."""
    if multiprocessing.active_children():
        return "a process that was already running may have run it"
    if not SEES_RUNNING_THREADS and needed_threads():
        return "a thread that was already running may have run it (Python 3.12 can tell)"
    return None


def _watch_in_a_spawned_child(target: body.Body, path: str) -> None:
    def found() -> None:
        lookout.stop()
        with contextlib.suppress(OSError), open(path, "r+b") as log:
            log.seek(0, os.SEEK_END)
            log.write(b"+")

    lookout = Lookout(target, found)
    lookout.start()
