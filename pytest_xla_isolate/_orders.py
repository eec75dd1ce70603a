"""Any process: what the pytest process tells a test's process, as plain data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

# A test's index in the pytest process, its file, and the names that lead to it in that file.
Address: TypeAlias = tuple[int, str, tuple[str, ...]]


@dataclass(frozen=True)
class Boot:
    """How a new interpreter repeats the pytest process's start."""

    args: list[str]
    plugins: list[str]
    argv: list[str]
    sys_path: list[str]
    directory: str
    files: list[str]  # all that it collects
    host: tuple[object, ...]
    seeds: dict[str, Any]
    workerinput: dict[str, Any] | None
    as_template: bool  # or as a test's process
    for_ranks: bool


@dataclass(frozen=True)
class Seat:
    """The first order to each process: its surroundings, and its place among the test's."""

    pytest_pid: int
    changes: dict[str, str | None]  # to the environment; a fork may be older than its lease
    basetemp: str | None
    junit_family: str | None
    backend: str  # TPU or CPU
    spawned: bool
    ranks: tuple[int, ...]
    size: int
    process: int  # among this host's
    processes: int
    hosts: int
    devices: int | None  # what an isolated test asked for
    directory: str  # shared by all


@dataclass(frozen=True)
class Run:
    test: Address
    then: Address | None  # the test that is likely to follow in this process
    tmp_path: str | None  # where ranks share one
    expects_exit: bool
    has_a_memory_limit: bool
    execution_count: int | None  # pytest-rerunfailures' attribute of the item


@dataclass(frozen=True)
class Quit:
    pass


Order: TypeAlias = Seat | Run | Quit
