"""Any process: how much memory a test's processes add.

A fork's resident size includes all that it shares with the fork server, so what counts is each
process's private pages, plus the pages that the test's own forks share with each other. Finding
those takes a walk of the page tables. Between walks, the growth in resident size stands in.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from .children import Children
from .kernel import read_table
from .tree import COMPILE_POOL, command

_DUTY = 0.005  # the share of the time that walks may take
_FIRST_WALK = 10.0
_SCAN = 1.0  # for new processes


class _Pages(NamedTuple):
    """One process's memory, in bytes."""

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


def _charged(processes: list[psutil.Process]) -> list[psutil.Process]:
    return [each for each in processes if COMPILE_POOL not in command(each)]


def weigh_this_process(forked: bool) -> tuple[int, int]:
    """Its resident size, and what it holds apart from a server."""
    pages = _walk(psutil.Process())
    return pages.resident, pages.private + (0 if forked else pages.shared)


class MemoryLimit:
    """Holds a group to its ``memory_limit``. What a test adds still counts in the next one."""

    def __init__(self, limit: int, children: Children, runtime_share: Callable[[int], int]) -> None:
        """``runtime_share``: what a device's runtime has pinned in a process, by its pid."""
        self._runtime_share = runtime_share
        self.limit = limit
        self.added: list[int] = []  # by member, at the last walk
        self._children = children
        self._exempt: dict[int, int] = {}  # by member
        self._admitted = [0] * len(children.members)  # by their own weighing
        self._inherited: int | None = None
        self._known: dict[psutil.Process, int] = {}  # resident sizes, at the last walk
        self._next_walk = time.monotonic() + _FIRST_WALK
        self._next_scan = 0.0

    def is_exceeded_with(self, member: int, pid: int, resident: int, held: int) -> bool:
        """Take in a member's own weighing. Its first is where it starts from."""
        held = max(held - self._runtime_share(pid), 0)
        if member not in self._exempt:
            # A new interpreter's imports are no more the test's than a fork server's.
            self._exempt[member] = held if self._children.forked_from is None else 0
            with contextlib.suppress(psutil.Error):
                self._known[psutil.Process(pid)] = resident
        self._admitted[member] = max(held - self._exempt[member], 0)
        if sum(self._admitted) <= self.limit:
            return False
        self.added = list(self._admitted)
        return True

    def is_exceeded(self) -> bool:
        if len(self._exempt) < len(self._children.members):  # some are still starting
            return False
        if time.monotonic() >= self._next_scan:  # all of a new process counts as growth
            self._known = {
                each: self._known.get(each, 0) for each in _charged(self._children.processes())
            }
            self._next_scan = time.monotonic() + _SCAN
        growth = sum(max(_resident(each) - before, 0) for each, before in self._known.items())
        if time.monotonic() < self._next_walk and sum(self.added) + growth <= self.limit:
            return False
        began = time.thread_time()
        self._measure()
        self._next_walk = time.monotonic() + (time.thread_time() - began) / _DUTY
        return sum(self.added) > self.limit

    def _measure(self) -> None:
        if self._inherited is None:
            self._inherited = 0
            with contextlib.suppress(psutil.Error):
                if self._children.forked_from is not None:
                    self._inherited = sum(_walk(psutil.Process(self._children.forked_from))[:2])
        self.added, self._known = [], {}
        for tree in self._children.trees():
            pages = {process: _walk(process) for process in _charged(tree)}
            added = sum(
                max(each.private - self._runtime_share(p.pid), 0) for p, each in pages.items()
            )
            shared = {process.pid: each.shared for process, each in pages.items()}
            for process, each in pages.items():  # what it shares with its forks, not its parent
                with contextlib.suppress(psutil.Error):
                    added += max(
                        each.shared - max(self._inherited, shared.get(process.ppid(), 0)), 0
                    )
            self.added.append(added)
            self._known |= {process: each.resident for process, each in pages.items()}
        for member, exempt in self._exempt.items():
            self.added[member] = max(self.added[member] - exempt, 0)
