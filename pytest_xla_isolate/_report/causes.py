"""The pytest process: every reason for which an attempt can fail."""

from dataclasses import dataclass
from typing import TypeAlias

from .. import _events


@dataclass(frozen=True)
class Died:
    phase: str
    code: int
    expected: int | None


@dataclass(frozen=True)
class Hung:
    phase: str
    seconds: float


@dataclass(frozen=True)
class Survived:
    """The body returned, where ``exitcode=`` wanted the process to end."""

    expected: int


@dataclass(frozen=True)
class Failed:
    """An ordinary failure, which pytest has put into a report."""

    report: _events.Report
    knock_on: bool = False  # the error of a rank that had lost its peer
    raised: _events.Raised | None = None


@dataclass(frozen=True)
class Broken:
    phase: str
    reason: str


@dataclass(frozen=True)
class Skipped:
    """This rank skipped, and another did not."""

    report: _events.Report


@dataclass(frozen=True)
class NeverRan:
    """A pass was reported, but the body was not entered."""


@dataclass(frozen=True)
class Refused:
    """The run's options, or a strict mark, do not accept how the test went."""

    reason: str


@dataclass(frozen=True)
class OutOfMemory:
    phase: str
    limit: int | None  # None: the kernel's


@dataclass(frozen=True)
class Unfinished:
    """Nothing went wrong that we saw, but neither did we see it through."""

    phase: str


Cause: TypeAlias = (
    Unfinished
    | OutOfMemory
    | NeverRan
    | Refused
    | Died
    | Hung
    | Survived
    | Failed
    | Broken
    | Skipped
)
