"""Any process: how much memory a test's processes add.

A fork's resident size includes all that it shares with the fork server, so what counts is each
process's private pages, plus the pages that the test's own forks share with each other. Finding
those takes a walk of the page tables. Between walks, the growth in resident size stands in.

A spike between two looks shows in the peak that the kernel keeps for each process. That includes
the pages of files, so those that are still mapped are taken off. One that has been unmapped again
is told by its few page faults: a fault maps many pages of a file, but only one of new memory.

gVisor does not tell which pages are shared. There, a fork counts for what it has grown by.
"""

import contextlib
import functools
import mmap
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from .._model.events import MemoryUsed
from .children import Children
from .kernel import read_table, read_text
from .traces import Traces
from .tree import COMPILE_POOL, command

_DUTY = 0.005  # the share of the time that walks may take
_FIRST_WALK = 10.0
_SCAN = 1.0  # for new processes
_HUGE_PAGE = 2 << 20
_RESET_THE_PEAK = "5"
# One entry of smaps: private or shared, its path, and its resident and anonymous kilobytes.
_MAPPING = (
    r"(?m)^\w+-\w+ ...(.) \S+ \S+ \d+ *(.*)\n(?:.*\n)*?Rss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)"
)
_NO_FILES = ("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV")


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
    anonymous, shared = _sum_of_mappings(process.pid) or (resident, 0)
    return _Pages(anonymous, shared, resident)


def _sum_of_mappings(pid: int) -> tuple[int, int] | None:
    """The bytes of anonymous and of shared memory, which leaves out files."""
    if not (found := re.findall(_MAPPING, read_text(f"/proc/{pid}/smaps"))):
        return None
    shared = (rss for kind, path, rss, _ in found if kind == "s" and path.startswith(_NO_FILES))
    return 1024 * sum(int(anonymous) for *_, anonymous in found), 1024 * sum(map(int, shared))


@functools.cache
def _kernel_shows_sharing() -> bool:
    return bool(read_table("/proc/self/smaps_rollup"))


def _note_the_size_of_forks(traces: Traces) -> None:
    """Have each fork of this process write down its first size, if the kernel hides sharing."""

    def note() -> None:
        with contextlib.suppress(OSError, psutil.Error):
            text = f"{private_memory()} {command(psutil.Process())}"
            traces.file(os.getpid(), "size").write_text(text, errors="surrogateescape")

    if not _kernel_shows_sharing():
        os.register_at_fork(after_in_child=note)


def _began_with(process: psutil.Process, traces: Traces, pages: dict[int, _Pages]) -> int:
    """The bytes that seem a fork's own, and are its parent's. ``pages``: of the test, by pid."""
    if _kernel_shows_sharing():
        return 0
    size, _, line = read_text(traces.file(process.pid, "size")).partition(" ")
    if size and line == command(process):  # or it has become another program
        return int(size)
    with contextlib.suppress(psutil.Error):  # it has not written its size, or not yet
        if (parent := process.ppid()) in pages:
            is_a_fork = process.cmdline() in ([], psutil.Process(parent).cmdline())
            return pages[parent].private if is_a_fork else 0
    return 0


def _shared_among(pages: dict[psutil.Process, _Pages], inherited: int) -> int:
    """The bytes that a test's processes share with each other, and not with the fork server."""
    shared = {process.pid: held.shared for process, held in pages.items()}
    if not _kernel_shows_sharing():
        return max(shared.values(), default=0)
    total = 0
    for process, held in pages.items():  # what it shares with its forks, not its parent
        with contextlib.suppress(psutil.Error):
            total += max(held.shared - max(inherited, shared.get(process.ppid(), 0)), 0)
    return total


def _charged(processes: list[psutil.Process]) -> list[psutil.Process]:
    return [process for process in processes if COMPILE_POOL not in command(process)]


class _Counters(NamedTuple):
    """What the kernel has counted for this process, in bytes."""

    resident: int
    files: int  # of those
    peak: int
    children_peak: int  # the highest of any that has been waited for
    faulted: int  # the most that its page faults can have added
    children_faulted: int
    counts_faults: bool  # gVisor does not

    @classmethod
    def read(cls) -> "_Counters":
        import resource  # which Windows lacks

        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        status = read_table("/proc/self/status")
        huge = _HUGE_PAGE * read_table("/proc/vmstat").get("thp_fault_alloc", 0)  # anybody's
        resident = _resident(process := psutil.Process())
        return cls(
            resident,
            1024 * status["RssFile"] if "RssFile" in status else resident - sum(_walk(process)[:2]),
            1024 * status["VmHWM"] if "VmHWM" in status else 1024 * own.ru_maxrss,
            1024 * children.ru_maxrss,
            mmap.PAGESIZE * own.ru_minflt + huge,
            mmap.PAGESIZE * children.ru_minflt + huge,
            own.ru_minflt > 0,
        )


class OwnMemory:
    """Measures a test's process from within: what it holds, and its peak since the last time."""

    def __init__(self, forked: bool, traces: Traces | None = None) -> None:
        self._forked = forked
        self._traces = traces
        self._last: _Counters | None = None

    def measure(self) -> MemoryUsed:
        last, now, pages = self._last, _Counters.read(), _walk(psutil.Process())
        if self._traces and not last:
            _note_the_size_of_forks(self._traces)
        rise = child = 0
        if last and now.peak > last.peak:
            rise = now.peak - last.resident - max(now.files - last.files, 0)
            rise = min(rise, now.faulted - last.faulted) if now.counts_faults else rise
        if last and now.children_peak > last.children_peak:
            child = now.children_peak - now.peak  # even a new program's peak starts from ours
            faulted = now.children_faulted - last.children_faulted
            child = min(child, faulted) if now.counts_faults else child
        with contextlib.suppress(OSError):  # or the peak of an import could hide the test's
            Path("/proc/self/clear_refs").write_text(_RESET_THE_PEAK)
        self._last = _Counters.read()
        held = pages.private + (0 if self._forked and _kernel_shows_sharing() else pages.shared)
        return MemoryUsed(os.getpid(), pages.resident, held, max(rise, 0), max(child, 0))


def private_memory() -> int:
    """The bytes that this process shares with no other."""
    return _walk(psutil.Process()).private


class MemoryLimit:
    """Holds a group to its ``memory_limit``. What a test adds still counts in the next one."""

    def __init__(
        self, limit: int, children: Children, pinned: int, has_a_chip: Callable[[int], bool]
    ) -> None:
        """``pinned``: what a device's runtime takes in each process whose pid ``has_a_chip``."""
        self._pinned = pinned
        self._has_a_chip = has_a_chip
        self._with_a_chip: set[int] = set()
        self._last: dict[int, MemoryUsed] = {}  # by member
        self.limit = limit
        self.added: list[int] = []  # by member, at the last walk
        self._children = children
        self._exempt: dict[int, int] = {}  # by member
        self._admitted = [0] * len(children.members)  # by their own weighing
        self._inherited: int | None = None
        self._known: dict[psutil.Process, int] = {}  # resident sizes, at the last walk
        self._next_walk = time.monotonic() + _FIRST_WALK
        self._next_scan = 0.0

    def is_exceeded_with(self, member: int, used: MemoryUsed) -> bool:
        """Take in a member's own measurement. Its first is where it starts from."""
        share = self._runtime_share(used.pid)
        if member not in self._last:
            # Neither its imports nor our own copy of plugins' data are the test's.
            self._exempt[member] = max(used.held - share, 0)
            with contextlib.suppress(psutil.Error):
                self._known[psutil.Process(used.pid)] = used.resident
        before, self._last[member] = self._last.get(member, used).held, used
        exempt = share + self._exempt[member]
        self._admitted[member] = max(used.held - exempt, 0)
        # A child that has gone can no longer be asked whether it had a chip.
        child = max(min(before, used.held) - exempt, 0) + used.child - self._pinned
        peak = max(before + used.rise - exempt, child)
        # Peaks are not added up, since they need not have come at the same time.
        if max(sum(self._admitted), peak) <= self.limit:
            return False
        self.added = list(self._admitted)
        self.added[member] = max(self.added[member], peak)
        return True

    def _runtime_share(self, pid: int) -> int:
        """The bytes that the runtime pins in that process, remembered for after its end."""
        if self._pinned and pid not in self._with_a_chip and self._has_a_chip(pid):
            self._with_a_chip.add(pid)
        return self._pinned if pid in self._with_a_chip else 0

    def is_exceeded(self) -> bool:
        if len(self._exempt) < len(self._children.members):  # some are still starting
            return False
        if time.monotonic() >= self._next_scan:  # all of a new process counts as growth
            self._known = {
                process: self._known.get(process, 0)
                for process in _charged(self._children.processes())
            }
            self._next_scan = time.monotonic() + _SCAN
        growth = sum(max(_resident(process) - before, 0) for process, before in self._known.items())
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
        for member, tree in zip(self._children.members, self._children.trees(), strict=True):
            pages = {process: _walk(process) for process in _charged(tree)}
            by_pid = {process.pid: held for process, held in pages.items()}
            added = 0
            for process, held in pages.items():
                own = held.private - _began_with(process, member.traces, by_pid)
                added += max(own - self._runtime_share(process.pid), 0)
            self.added.append(added + _shared_among(pages, self._inherited))
            self._known |= {process: held.resident for process, held in pages.items()}
        for index, exempt in self._exempt.items():
            self.added[index] = max(self.added[index] - exempt, 0)
