"""Every reason for which a test's process can fall short of a pass."""

from dataclasses import dataclass
from typing import TypeAlias

from .events import Raised, Report, Stage


@dataclass(frozen=True)
class Failed:
    """An ordinary failure, which pytest has put into a report."""

    report: Report
    raised: Raised | None = None


@dataclass(frozen=True)
class Skipped:
    """The test skipped itself, or was not started."""

    reason: str
    location: tuple[str, int] | None = None


@dataclass(frozen=True)
class Died:
    """The process ended too early, or with the wrong code."""

    phase: Stage
    code: int
    expected: int | None


@dataclass(frozen=True)
class Hung:
    """The process passed its deadline."""

    phase: Stage
    seconds: float


@dataclass(frozen=True)
class OutOfMemory:
    """The process was killed for its memory."""

    phase: Stage
    limit: int | None  # None: the kernel's


@dataclass(frozen=True)
class Survived:
    """The body returned, where ``exitcode=`` wanted the process to end."""

    expected: int


@dataclass(frozen=True)
class NeverRan:
    """A pass was reported, but the body was not entered."""


@dataclass(frozen=True)
class Broken:
    """The test could not be run or followed."""

    phase: Stage
    reason: str


@dataclass(frozen=True)
class Unfinished:
    """Nothing went wrong that we saw, but neither did we see it through."""

    phase: Stage


@dataclass(frozen=True)
class Refused:
    """The run's options, or a strict mark, do not accept how the test went."""

    reason: str


@dataclass(frozen=True)
class Agreed:
    """What the hosts of a pod found together, already in words."""

    text: str


Cause: TypeAlias = (
    Failed
    | Skipped
    | Died
    | Hung
    | OutOfMemory
    | Survived
    | NeverRan
    | Broken
    | Unfinished
    | Refused
    | Agreed
)
