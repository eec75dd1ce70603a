"""All that is known of one attempt at a job, once it is over."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import events
from .causes import Cause
from .facts import Facts
from .history import Earlier
from .job import Job
from .outcome import Outcome


@dataclass(frozen=True)
class Dump:
    """Where one process was when it crashed or hung."""

    pid: int = 0
    stacks: str = ""  # faulthandler's, and the native frames of a crash
    fault: int | None = None  # the signal, if it crashed
    # From a snapshot of a hung test.
    native: str | None = None  # pystack's output
    library: str = ""  # the one that it is blocked in
    command: str = ""


@dataclass(frozen=True)
class Evidence:
    """What a test's process and its descendants left behind."""

    own: Dump = Dump()
    workers: tuple[Dump, ...] = ()  # those that crashed, or were there at the deadline
    # Written since the process's last report.
    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Attempt:
    """An outcome, with what its report is made from."""

    job: Job
    outcome: Outcome[Cause]
    facts: Facts
    log: events.Log
    began: float  # by the wall clock, before its processes were started
    evidence: Sequence[Evidence] = (Evidence(),)  # by process
    ranks: Sequence[tuple[int, ...]] = ()  # by process; none unless the test has ranks
    earlier: int = 0  # tests that ran in the same processes before it
    leftovers: Sequence[tuple[int, str]] = ()  # the pid and command of each that was killed
    notes: Sequence[str] = ()  # for the summary
    kept: str | None = None  # the directory with its whole output
    group: int = 0  # equal for attempts that had the same processes. 0 if it had none
    before: Earlier = Earlier()  # noqa: RUF009  # kept only for a failure
    ended: float = field(default_factory=time.time)

    @property
    def processes(self) -> range:
        return range(len(self.evidence))

    @property
    def rank_count(self) -> int:
        return sum(map(len, self.ranks)) or 1

    def reports(self, process: int) -> list[events.Report]:
        return events.of(events.Report, (entry for entry in self.log if entry[0] == process))


class Course(NamedTuple):
    """The timeline of one attempt at a job, even an interrupted one, by the monotonic clock."""

    job: Job
    slot: int
    marks: Sequence[tuple[str, float]]  # what the slot did before its processes ran, and since when
    log: events.Log
    ended: float
    ranks: Sequence[tuple[int, ...]]  # as in ``Attempt``
    verdict: str
    exits: bool  # its processes did not stay for another job
    is_an_exit: bool = False  # of processes that had stayed, and all that is left of the job
