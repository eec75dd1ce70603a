"""The pytest process: how much memory a test's processes add.

A fork's resident size includes all that it shares with the template, so what counts is each
process's private pages, plus the pages that the test's own forks share with each other. Finding
those takes a walk of the page tables. Between walks, the growth in resident size stands in.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from .kernel import read_table

_DUTY = 0.005  # the share of the time that walks may take
_FIRST_WALK = 10.0
_SCAN = 1.0  # for new processes


class _Pages(NamedTuple):
    private: int
    shared: int
    resident: int


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _walk(process: psutil.Process) -> _Pages:
    resident = _resident(process)
    if fields := read_table(f"/proc/{process.pid}/smaps_rollup"):
        private = fields["Private_Dirty"]
        if "Pss_Anon" in fields:  # without the pages of files that are yet to be written back
            private = min(private, fields["Pss_Anon"] + fields["Pss_Shmem"])
        return _Pages(1024 * private, 1024 * fields["Shared_Dirty"], resident)
    return _Pages(resident, 0, resident)


class Gauge:
    def __init__(
        self,
        limit: int,
        trees: Callable[[], Sequence[Sequence[psutil.Process]]],
        template: int | None,
    ) -> None:
        """``trees``: each member with its descendants. ``template``: what they are forks of."""
        self.added: list[int] = []  # by member, at the last walk
        self._limit = limit
        self._trees = trees
        self._template = template
        self._inherited: int | None = None
        self._known: dict[psutil.Process, int] = {}
        self._next_walk = 0.0
        self._start: list[int] = []
        if template is None:  # a new interpreter's imports are no more the test's than a template's
            self._measure()
            self._start, self.added = self.added, []
        else:  # a new fork has added next to nothing
            self._known = {each: _resident(each) for tree in trees() for each in tree}
            self._next_walk = time.monotonic() + _FIRST_WALK
        self._next_scan = 0.0

    def is_exceeded(self) -> bool:
        if time.monotonic() >= self._next_scan:  # all of a new process counts as growth
            self._known = {
                each: self._known.get(each, 0) for tree in self._trees() for each in tree
            }
            self._next_scan = time.monotonic() + _SCAN
        growth = sum(max(_resident(each) - before, 0) for each, before in self._known.items())
        if time.monotonic() < self._next_walk and sum(self.added) + growth <= self._limit:
            return False
        began = time.thread_time()
        self._measure()
        self._next_walk = time.monotonic() + (time.thread_time() - began) / _DUTY
        return sum(self.added) > self._limit

    def _measure(self) -> None:
        if self._inherited is None:
            self._inherited = 0
            with contextlib.suppress(psutil.Error):
                if self._template is not None:
                    self._inherited = sum(_walk(psutil.Process(self._template))[:2])
        self.added, self._known = [], {}
        for tree in self._trees():
            pages = {process: _walk(process) for process in tree}
            added = sum(each.private for each in pages.values())
            shared = {process.pid: each.shared for process, each in pages.items()}
            for process, each in pages.items():  # what it shares with its forks, not its parent
                with contextlib.suppress(psutil.Error):
                    added += max(
                        each.shared - max(self._inherited, shared.get(process.ppid(), 0)), 0
                    )
            self.added.append(added)
            self._known |= {process: each.resident for process, each in pages.items()}
        for index, start in enumerate(self._start):
            self.added[index] = max(self.added[index] - start, 0)
