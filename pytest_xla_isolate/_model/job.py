"""A test as the controller knows it, and the commands that have a process run it."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .hosts import from_plain
from .settings import Environment, Settings
from .steps import Address, CollectAll, Taken


class Source(NamedTuple):
    """What is known of a job's file, where the pytest process has not imported it."""

    framework: str | None = None  # to import ahead of it
    at_import: bool = False  # the file's import, and not a test, is what asks for that framework
    libraries: tuple[str, ...] = ()  # the other installed modules that its import loads

    def without_retries(self) -> "Source":
        """Drop a framework that only a test imports, since that may set its variables first."""
        return self if self.at_import else self._replace(framework=None)


class Fixture(NamedTuple):
    """A prefork fixture, as one test needs it."""

    name: str
    home: str  # equal for one definition
    key: str  # equal where one value serves: the same definition, scope, parameters and inputs
    rank: int  # lower for one that lasts longer. Odd if it has parameters
    owner: str  # the id of the session, package, file or class that it is for

    def is_in_scope_of(self, nodeid: str) -> bool:
        return self.owner in ("", ".") or nodeid.startswith((f"{self.owner}/", f"{self.owner}::"))


class Skip(NamedTuple):
    """A mark is known to skip the test. Its process starts only if a hook would see that."""

    reason: str
    is_watched: bool = False


class Goal(enum.Enum):
    """What a job's processes are started for."""

    TEST = enum.auto()
    LISTING = enum.auto()  # of a file's tests
    LAYER = enum.auto()
    FINISH = enum.auto()  # of the session, in a lasting process


@dataclass(frozen=True)
class Finish:
    """This process is the one in which plugins finish the session. It is sent before ``Quit``."""

    reports: list[tuple[dict[str, Any], bool]]  # of other processes, and whether plugins saw each
    uncollected: list[dict[str, Any]]  # the reports of collectors that were skipped or failed
    warnings: list[dict[str, Any]]  # of the whole run, as the terminal keeps them
    changes: list[tuple[str, bytes]]  # what plugins gathered there, each with its test's id
    finishers: list[str]  # the plugins that any process has found to act at the end
    is_complete: bool  # no process has taken what it had gathered with it
    has_parts: bool  # some tests are unknown here, since rules had them collected apart
    tests: int
    failures: int
    is_interrupted: bool
    terminal: tuple[int, bool]  # its width, and whether it has colours


class Job(NamedTuple):
    """One test to run, file to list or layer to make. It holds nothing of pytest's."""

    nodeid: str
    address: Address
    settings: Settings
    batch: Hashable = None  # consecutive jobs share their processes if this is equal, and not None
    skip: Skip | None = None
    execution_count: int | None = None  # which try this is, where a plugin reruns tests
    source: Source | None = None
    in_baseline: str | None = None  # its id there, unless it shares its process
    has_a_budget: bool = False  # as far as its file's text tells
    edits: bytes | None = None  # what hooks have done to the test's item, for the worker to repeat
    earlier_results: dict[str, Any] | None = None  # as pytest-dependency has recorded them
    prefork: tuple[Fixture, ...] = ()  # each after those that it takes
    goal: Goal = Goal.TEST
    builds: str | None = None  # the name of a layer's prefork fixture
    last_of: int = 0  # how many of its parents, from the nearest, have no test right after it
    collection: CollectAll = CollectAll()  # how its process collects, if that is to last
    finish: Finish | None = None
    is_a_trial: bool = False  # of --xla-bisect, which must leave no results behind

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.address[0]

    @property
    def file(self) -> str:
        return self.address[1]

    def is_like(self, other: "Job") -> bool:
        """Whether its processes are likely to come from the same layers."""
        is_apart = self.source or self.settings.env or self.settings.spawn
        same_file = not is_apart or self.file == other.file
        return same_file and (self.settings, self.prefork) == (other.settings, other.prefork)

    def shares_with(self, other: "Job | None") -> bool:
        return other is not None and self.batch is not None and self.batch == other.batch


@dataclass(frozen=True)
class Boot:
    """How a new interpreter repeats the pytest process's start."""

    args: list[str]
    plugins: list[str]
    argv: list[str]
    sys_path: list[str]
    directory: str
    host: tuple[object, ...]
    seeds: dict[str, int]
    workerinput: dict[str, Any] | None
    coverage: bytes | None = None  # coverage.py's settings, unless pytest-cov is what measures
    early: Environment = ()  # as in ``Interpreter``
    env: Environment = ()  # likewise; the process has been started with it
    hash_seed: str | None = None  # the user's PYTHONHASHSEED, which is all that children inherit


@dataclass(frozen=True)
class Placement:
    """The first command to each process: its surroundings, and its place among the ranks."""

    pytest_pid: int
    changes: dict[str, str | None]  # to the environment; a fork may be older than its lease
    basetemp: str | None
    junit_family: str | None
    host: tuple[object, ...]  # the job's, which its ``env`` may have chosen
    spawned: bool
    ranks: tuple[int, ...]
    size: int
    process: int  # among this host's
    processes: int
    hosts: int
    devices: int | None  # in the process, where we decide it
    collectives: str | None  # as the option says
    framework: str | None  # of its ranks, if it was named
    own_launch: list[dict[str, str | None]] | str | None  # each worker's variables, or why not
    dumps_graphs: bool
    directory: str  # shared by all
    coverage: str | None = None  # the directory to save measured lines in
    is_a_trial: bool = False  # as in ``Job``

    @property
    def backend(self) -> str:
        return from_plain(self.host).kind


@dataclass(frozen=True)
class Run:
    """Run a test."""

    test: Address
    then: Address | None  # the test that is likely to follow in this process
    tmp_path: str | None  # where ranks share one
    expects_exit: bool
    has_a_memory_limit: bool
    execution_count: int | None
    waits: bool = (
        False  # for a Quit, even without ``then``: a rank that leaves can abort the others
    )
    edits: bytes | None = None
    earlier_results: dict[str, Any] | None = None
    prefork: tuple[str, ...] = ()  # the keys of its fixtures
    last_of: int = 0  # as in ``Job``
    may_be_called_idle: bool = True  # so every way to use the device must be watched


@dataclass(frozen=True)
class ListTests:
    """Say what has been collected."""


@dataclass(frozen=True)
class Stay:
    """Become a layer, unless a fork would be unsafe."""


@dataclass(frozen=True)
class Quit:
    """No other test is coming: tear down, and exit."""

    grace: float | None = None  # if the present one cannot pass: how long its ranks may go on


Command: TypeAlias = Placement | Taken | ListTests | Stay | Run | Finish | Quit
