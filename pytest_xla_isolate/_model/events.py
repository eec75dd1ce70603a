"""Everything that can happen to a test's process.

One attempt at a test is a log of these, each paired with the index of its process. The outcome
is a function of that log alone. Their fields are builtins, so that they can be sent.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal, TypeAlias, TypeVar

from .cases import Cases, Names
from .costs import UNKNOWN, Costs

When: TypeAlias = Literal["setup", "call", "teardown"]
Stage: TypeAlias = When | Literal["start", "import", "exit"]
# "xpassed" is a strict unexpected pass, which fails. "stopped" is our own doing.
Status: TypeAlias = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "stopped"]
Classes: TypeAlias = tuple[tuple[str, str], ...]  # an exception's: module and name, along the MRO
Section: TypeAlias = tuple[str, str]  # of captured output: a title and a text


def _now() -> Any:
    """A field for when an event was made. All processes of a host share that clock."""
    return field(default_factory=monotonic, compare=False, repr=False)


# Sent by the test's process.


@dataclass(frozen=True)
class Renumbered:
    """The runtime gave this process other ranks than we had planned."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class MemoryUsed:
    """The process's memory in bytes, before setup and after each phase, if there is a limit."""

    pid: int
    resident: int
    held: int  # not shared with the fork server
    rise: int = 0  # how far its peak since the last of these was above what it held then
    child: int = 0  # the most that a child which has ended since is known to have added


@dataclass(frozen=True)
class Phase:
    """The file's import, setup, call or teardown began."""

    name: Stage
    at: float = _now()


@dataclass(frozen=True)
class SetEarly:
    """The file set these variables, and a library that was imported ahead has read them."""

    variables: tuple[tuple[str, str | None], ...]
    by_a_step: bool = False  # and not by the file: ``SetVariables`` came too late


@dataclass(frozen=True)
class Collecting:
    """A process that collects many files is getting on, so its deadline begins anew."""

    nodeid: str  # of the collector that it is in. Empty between two
    timeout: float | None = None  # that a rule gives that collector's file


@dataclass(frozen=True)
class Listed:
    """The tests have been collected."""

    data: bytes  # a file's ``Listing``, or the run's ``Collection``


@dataclass(frozen=True)
class Collected:
    """The tests that the file has for the environment of this process, if that is not the run's."""

    file: str
    tests: tuple[tuple[str, ...], ...]  # the names that lead to each
    cases: dict[Names, Cases]  # of each parametrized function, selected or not
    errors: dict[Names, str]  # of the classes that could not be collected


@dataclass(frozen=True)
class Stayed:
    """The process has taken its steps, and is now a layer unless there is a hazard."""

    hazard: str | None
    unseeded: dict[str | None, str]  # draws that ranks must not share, by file or for all
    size: int  # bytes that it does not share with its parent


@dataclass(frozen=True)
class SlowFixture:
    """A session fixture took long, and could have been built before the fork."""

    name: str
    seconds: float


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
    in_fixtures_only: bool = False  # it is known that the body computed nothing
    runtime: str = ""  # such as "CPU torch_xla 2.9.0"
    costs: tuple[int | None, ...] = tuple(Costs())  # ``Costs``; of several processes, the highest
    doubt: str | None = None  # why ``computed`` is unknown, though every process could be asked
    costs_by_rank: tuple[tuple[int, tuple[int | None, ...]], ...] = ()
    compiling: tuple[tuple[str, int], ...] = ()  # ``Framework.compiling``; a name may repeat

    @staticmethod
    def total(parts: "list[Used]") -> "Used":
        if len(parts) == 1:
            return parts[0]
        answers = {part.computed for part in parts}
        doubts = [part.doubt for part in parts if part.computed is not False]
        return Used(
            any(part.imported for part in parts),
            tuple(sorted({backend for part in parts for backend in part.backends})),
            True in answers or (False if answers == {False} else None),
            True in answers and all(p.in_fixtures_only or p.computed is False for p in parts),
            max((part.runtime for part in parts), default=""),
            tuple(Costs.highest(Costs(*part.costs) for part in parts)),
            doubts[0] if doubts and all(doubts) else None,
            tuple(pair for part in parts for pair in part.costs_by_rank),
            tuple((name, count) for part in parts for name, count in part.compiling),
        )


UNKNOWN_USE = Used(False, (), None, costs=tuple(UNKNOWN))  # by a process that ended too soon


@dataclass(frozen=True)
class Raised:
    """An exception was raised. This precedes the slower report, to order the ranks' failures."""

    when: When
    classes: Classes
    message: str
    rank: int | None = None  # where a process has several
    secondary: bool = False  # what a rank gets when another has failed first
    whole: bytes = b""  # with its attributes and causes, for a test that may be rerun
    shared: bool = False  # it may come from the teardown of what earlier tests have used


@dataclass(frozen=True)
class Report:
    """One of pytest's reports: the fields that decide the verdict, and the whole in ``data``."""

    when: When
    status: Status
    subtest: str | None = None  # its label, which may be empty
    message: str = ""  # a failure's first line, or the reason of a skip or an xfail
    location: tuple[str, int] = ("", 0)  # where that was raised
    text: str = ""  # a failure's traceback, as pytest shows it
    sections: tuple[Section, ...] = ()  # with those of the phases before
    data: dict[str, Any] = field(default_factory=dict)  # serialized, for the bridge alone


@dataclass(frozen=True)
class Expects:
    """An xfail mark applies, and may name our exceptions in ``raises``."""

    reason: str
    strict: bool
    crash: bool
    hang: bool


@dataclass(frozen=True)
class Recorded:
    """Something for junit XML: of the test, of its element, or of the suite."""

    kind: Literal["property", "attribute", "suite"]
    name: str
    value: Any


@dataclass(frozen=True)
class Warned:
    """A warning that passed the test's filters."""

    classes: Classes
    message: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class Gathered:
    """What the test changed in the data of plugins and conftest files."""

    changes: bytes
    allure: bytes = b""  # its result, for the pytest process to write


@dataclass(frozen=True)
class HandedOver:
    """What plugins have gathered in a lasting process that does not finish the session."""

    changes: bytes
    finishers: list[str]  # those that act at its end. A test may have registered more


@dataclass(frozen=True)
class Concluded:
    """Plugins have finished the session in this process."""

    exit_status: int
    workeroutput: dict[str, Any]  # what they have left for xdist's controller


@dataclass(frozen=True)
class Noted:
    """Something for the summary of the run."""

    text: str


@dataclass(frozen=True)
class Changed:
    """The test has left a watched setting with another value than it found."""

    setting: str
    values: tuple[str, str] | None  # at the process's start, and now. None: they are equal again


@dataclass(frozen=True)
class CheckingTheDevice:
    """The test has failed, so a tiny computation is about to run. ``Finished`` follows it."""


@dataclass(frozen=True)
class DeviceLost:
    """The check of the device has failed, so the process is of no use to another test."""


@dataclass(frozen=True)
class Debugging:
    """Somebody is at a pdb prompt, or has left it. Meanwhile nothing is stopped."""

    at_the_prompt: bool = True


@dataclass(frozen=True)
class XFailing:
    """One of the process's threads has failed as expected. Its report waits for the other."""


@dataclass(frozen=True)
class EndsRun:
    """The test set the session's ``shouldstop`` or ``shouldfail``, or called ``exit``."""

    how: Literal["shouldstop", "shouldfail", "exit"]
    reason: str
    returncode: int | None = None


@dataclass(frozen=True)
class CountedFailures:
    """A fixture or a hook has added to ``session.testsfailed``, with no report to show for it."""

    count: int


@dataclass(frozen=True)
class Leaving:
    """The body of a test with ``exitcode=`` called ``sys.exit``."""

    code: int


@dataclass(frozen=True)
class Finished:
    """The test's protocol returned."""

    at: float = _now()


@dataclass(frozen=True)
class Trouble:
    """The test could not be run or followed, for this reason. Either side may find that."""

    reason: str


# Observed by the pytest process.


@dataclass(frozen=True)
class Exited:
    """The process has been reaped."""

    code: int  # negative: a signal
    peak: int = 0  # resident bytes
    at: float = _now()


@dataclass(frozen=True)
class LostAPeer:
    """The exit that follows is its runtime's answer to another rank's failure."""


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
    """The process was still running at the deadline."""

    seconds: float


@dataclass(frozen=True)
class Stopped:
    """We began to stop this process, so how it ends is our doing."""


@dataclass(frozen=True)
class CalledOff:
    """The test cannot pass, because of what happened elsewhere. It may go on for a while."""

    grace: float  # infinite after an expected failure


Sent: TypeAlias = (
    Renumbered
    | MemoryUsed
    | Phase
    | SetEarly
    | Collecting
    | Listed
    | Collected
    | Stayed
    | SlowFixture
    | Entered
    | Used
    | Raised
    | Report
    | Expects
    | Recorded
    | Warned
    | Gathered
    | HandedOver
    | Concluded
    | Noted
    | Changed
    | CheckingTheDevice
    | DeviceLost
    | Debugging
    | XFailing
    | EndsRun
    | CountedFailures
    | Leaving
    | Finished
    | Trouble
)
Event: TypeAlias = (
    Sent | Exited | LostAPeer | OverLimit | KernelKilled | Overdue | Stopped | CalledOff
)
Log: TypeAlias = list[tuple[int, Event]]
ELSEWHERE = -1  # in a log, for an event of no process of this host

_E = TypeVar("_E")


def of(kind: type[_E], log: Iterable[tuple[int, Event]]) -> list[_E]:
    """The events of one kind, in order, from any process."""
    return [event for _, event in log if isinstance(event, kind)]
