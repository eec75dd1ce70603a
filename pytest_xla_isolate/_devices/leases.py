"""The pytest process: taking turns on the host, across workers, runs and users.

The locks are the kernel's, so none is left behind by a kill. A lease takes all that it needs
at once or nothing, so waiters cannot deadlock; and they go in the order in which they came, so
small tests cannot starve one that needs the whole host.
"""

import contextlib
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

from .._model.hosts import Chip, Host
from .discovery import owners
from .lock_files import ALONE, LockDirectory, LockFile, Record
from .topology import Plan

_POLL = 0.01
_POLL_OWNERS = 0.25  # a scan of /proc is not cheap
_FIRST_NOTICE, _LATER_NOTICES = 3.0, 60.0
SETTLING = 0.5  # a real chip can stay busy briefly after its owner has exited

_SHARE, _CHIP = "share-", "chip-"


class LeaseError(Exception):
    """The device could not be had. The test must not run."""


class Lease:
    """A test's right to some chips, or to a share of a CPU host, until it is released."""

    def __init__(self, files: list[LockFile], chips: tuple[Chip, ...], test: str) -> None:
        self.chips = chips
        self.descriptors = [file.fd for file in files]
        self._files = files
        self.is_held = True
        # How long the chips had been free. A holder that was killed could not say when it left.
        now = time.time()
        of_chips = files[: len(chips)] or files  # a share's last holder may have had other chips
        last = [record for file in of_chips if (record := file.read())]
        self.rested = min((abs(now - r.since) * r.released for r in last), default=math.inf)
        self._record = Record(os.getpid(), test, now)
        self.rename(test)

    def rename(self, test: str) -> None:
        self._record = self._record._replace(test=test)
        for file in self._files:
            file.write(self._record)

    def release(self) -> None:
        files, self._files = self._files, []
        for file in files:
            file.write(self._record._replace(since=time.time(), released=True))
            file.unlock()
            file.close()
        self.is_held = False


def acquire(root: str, host: Host, plan: Plan, test: str, wait: "Wait") -> Lease:
    """Wait for the devices of ``plan``."""
    with contextlib.closing(tries(root, host, plan, test, wait)) as pauses:
        while not isinstance(pause := next(pauses), Lease):
            time.sleep(pause)
        return pause


def tries(
    root: str, host: Host, plan: Plan, test: str, wait: "Wait"
) -> Generator[float | Lease, None, None]:
    """Yields the seconds to pause before each further try, and at last the lease."""
    try:
        with (
            contextlib.closing(_directory(root, host)) as directory,
            directory.ticket() as ticket,
        ):
            locker = _Locker(directory)
            while not (directory.is_first(ticket) and (taken := locker.take(plan))):
                directory.keep_place(ticket)
                yield from wait.pause(_POLL, locker.holders)
    except OSError as error:
        raise LeaseError(
            f"the lock directory {root} cannot be used: {error}\n\n"
            "Put that right, or give every run on this host another one with --xla-lock-dir."
        ) from None
    lease = Lease(*taken, test)
    try:
        yield from _until_free(lease, wait)
    except BaseException:
        lease.release()
        raise
    yield lease


class Holding(NamedTuple):
    """A lease that some process holds now."""

    record: Record | None
    chips: list[int]
    alone: bool


def holdings(root: str, host: Host) -> list[Holding]:
    """The leases that are held on this host. Raises OSError."""
    with contextlib.closing(_directory(root, host)) as directory:
        held = _Locker(directory).held([ALONE, *directory.names(_SHARE), *directory.names(_CHIP)])
    names: dict[Record | None, list[str]] = {}
    for name, record in held.items():
        names.setdefault(record, []).append(name)
    return [
        Holding(record, sorted(map(int, re.findall(rf"{_CHIP}(\d+)", " ".join(own)))), ALONE in own)
        for record, own in names.items()
    ]


def _directory(root: str, host: Host) -> LockDirectory:
    return LockDirectory(root, f"simulated-{host.name}" if host.simulated else host.kind.lower())


def _until_free(lease: Lease, wait: "Wait") -> Iterator[float]:
    nodes = {node for chip in lease.chips for node in chip.nodes}
    while strangers := owners(nodes):
        named = [f"pid {pid} ({command[:200]}), without our lock" for pid, command in strangers]
        yield from wait.pause(_POLL_OWNERS, named.copy)
        lease.rested = 0
    if nodes:
        yield max(SETTLING - lease.rested, 0)


class Wait:
    """One wait for a lease: its time limit, and the notices on the way."""

    def __init__(
        self,
        timeout: float,
        notify: Callable[[str], None],
        behind_our_own: Callable[[], bool] = lambda: False,
    ) -> None:
        """Time spent behind this run's own tests does not count, since those have deadlines."""
        self._began = time.monotonic()
        self._timeout = timeout
        self._notify = notify
        self._behind_our_own = behind_our_own
        self._was_behind = behind_our_own()  # before a try, since they may leave just after it
        self._next_notice = _FIRST_NOTICE

    def pause(self, seconds: float, holders: Callable[[], list[str]]) -> Iterator[float]:
        if self._was_behind or self._behind_our_own():
            self._began = time.monotonic() + 1  # the next in the queue may still be ours
        waited = time.monotonic() - self._began
        if waited >= min(self._timeout, self._next_notice):
            held = "; ".join(holders()) or "a test that is ahead in the queue"
            if waited >= self._timeout:
                raise LeaseError(
                    f"the device was not free within {self._timeout:g} s: held by {held}"
                    "\n\n--xla-lock-timeout sets the longest wait."
                )
            self._notify(f"waiting for the device, which is held by {held}")
            self._next_notice = waited + _LATER_NOTICES
        yield seconds
        self._was_behind = self._behind_our_own()


class _Locker:
    """Takes the locks of a lease: its chips', and either ``alone`` or a share of the host.

    Each of those two takes its own lock first and then looks at the other's, so they can both
    give way, but never both go on.
    """

    def __init__(self, directory: LockDirectory) -> None:
        self._directory = directory

    def take(self, plan: Plan) -> tuple[list[LockFile], tuple[Chip, ...]] | None:
        for chips in plan.choices:
            with contextlib.ExitStack() as undo:
                files = [self._lock(f"{_CHIP}{chip.number}.lock", undo) for chip in chips]
                files.append(self._lock(ALONE, undo) if plan.alone else self._share(undo))
                rivals = self._directory.names(_SHARE) if plan.alone else [ALONE]
                if all(files) and not self.held(rivals):
                    undo.pop_all()
                    return [file for file in files if file], chips
        return None

    def _lock(self, name: str, undo: contextlib.ExitStack) -> LockFile | None:
        file = undo.enter_context(contextlib.closing(self._directory.open(name)))
        return file if file.try_lock() else None

    def _share(self, undo: contextlib.ExitStack) -> LockFile:
        for number in itertools.count():
            with contextlib.ExitStack() as attempt:
                if file := self._lock(f"{_SHARE}{number}.lock", attempt):
                    undo.push(attempt.pop_all())
                    return file
        raise AssertionError

    def held(self, names: Iterable[str]) -> dict[str, Record | None]:
        records = {}
        for name in names:
            with contextlib.closing(self._directory.open(name)) as file:
                if not file.try_lock():
                    records[name] = file.read()
        return records

    def holders(self) -> list[str]:
        return [
            f"pid {record.pid} for {time.time() - record.since:.0f} s ({record.test})"
            if record and not record.released
            else "a process that left no name"
            for record in self.held([ALONE, *self._directory.names(_SHARE)]).values()
        ]
