"""Any process: everything that can happen to a test's process, as plain data.

One attempt at a test is a log of these, each paired with the index of its process. The verdict
is a function of that log alone.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

# Sent by the test's process.


@dataclass(frozen=True)
class Seated:
    """The runtime gave this process other ranks than we had planned."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Weighed:
    """The process's memory in bytes, before setup and after the call, if there is a limit."""

    pid: int
    resident: int
    held: int  # not shared with the template


@dataclass(frozen=True)
class Phase:
    """Setup, call or teardown began."""

    name: str


@dataclass(frozen=True)
class Entered:
    """The test's own function began to run, on each of this process's ranks."""

    doubt: str | None = None  # or it may have, out of our sight, for this reason


@dataclass(frozen=True)
class Used:
    """What the test did with the device."""

    imported: bool  # a framework
    backends: tuple[str, ...]  # of the runtimes that started
    computed: bool | None  # None: unknown

    @staticmethod
    def combine(parts: "list[Used]") -> "Used":
        answers = {part.computed for part in parts}
        return Used(
            any(part.imported for part in parts),
            tuple(sorted({backend for part in parts for backend in part.backends})),
            True in answers or (False if answers == {False} else None),
        )


@dataclass(frozen=True)
class Raised:
    """Sent at once, while formatting the report takes time: it orders the ranks' failures."""

    when: str
    classes: tuple[tuple[str, str], ...]  # module and name, along the MRO
    message: str
    rank: int | None = None  # where a process has several


@dataclass(frozen=True)
class Report:
    when: str
    # passed, failed, skipped, xfailed, xpassed (strictly, so it fails) or stopped (by us)
    outcome: str
    subtest: bool
    data: dict[str, Any]  # from pytest_report_to_serializable


@dataclass(frozen=True)
class Expects:
    """An xfail mark applies, and names these of our exceptions in ``raises``."""

    names: tuple[str, ...]
    reason: str
    strict: bool


@dataclass(frozen=True)
class Recorded:
    """Something for junit XML: a ``property``, an ``attribute`` or a ``suite`` property."""

    kind: str
    name: str
    value: Any


@dataclass(frozen=True)
class Warned:
    classes: tuple[tuple[str, str], ...]
    message: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class Debugging:
    """Somebody is at a pdb prompt: there is no deadline from here on."""


@dataclass(frozen=True)
class EndsRun:
    """The test set the session's ``shouldstop`` or ``shouldfail``, or called ``exit``."""

    how: str
    reason: str
    returncode: int | None = None


@dataclass(frozen=True)
class Leaving:
    """The body of a test with ``exitcode=`` called ``sys.exit``."""

    code: int


@dataclass(frozen=True)
class Finished:
    """The test's protocol returned."""


@dataclass(frozen=True)
class Trouble:
    """The test could not be run or followed, for this reason. Either side may find that."""

    reason: str


# Observed by the pytest process.


@dataclass(frozen=True)
class Exited:
    code: int  # negative: a signal
    peak: int = 0  # resident bytes


@dataclass(frozen=True)
class OverLimit:
    """The test's processes together passed their memory limit."""

    limit: int
    added: int  # by this one and its descendants


@dataclass(frozen=True)
class KernelKilled:
    """The kernel's count of kills for memory has gone up since the test began."""


@dataclass(frozen=True)
class Overdue:
    seconds: float


@dataclass(frozen=True)
class Stopped:
    """We began to stop this process, so how it ends is our doing."""


Sent: TypeAlias = (
    Seated
    | Weighed
    | Phase
    | Entered
    | Used
    | Raised
    | Report
    | Expects
    | Recorded
    | Warned
    | Debugging
    | EndsRun
    | Leaving
    | Finished
    | Trouble
)
Event: TypeAlias = Sent | Exited | OverLimit | KernelKilled | Overdue | Stopped
Log: TypeAlias = list[tuple[int, Event]]
