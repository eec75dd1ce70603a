"""What a lasting process has collected, as plain data for the pytest process."""

from typing import Any, NamedTuple

from .cases import Cases, Drawn, Fingerprint, Survey
from .job import Fixture, Skip, Source
from .settings import Environment, Part, Settings


class Collector(NamedTuple):
    """A directory, a file or a class."""

    parent: int  # its place among the collectors, or -1 for the session
    name: str
    kind: str
    role: str
    nodeid: str
    path: str


class Test(NamedTuple):
    """A selected item, with all that its job needs."""

    parent: int
    name: str
    kind: str
    role: str
    nodeid: str
    location: tuple[str, int | None, str]
    mark_names: tuple[str, ...]
    marks: bytes  # those few that plugins read in the pytest process
    user_properties: list[tuple[str, Any]]
    settings: Settings | str  # or why it cannot run
    names: tuple[str, ...]
    values: Fingerprint | None
    drawn: Drawn | Cases | None
    # The rest is only for a test with a process of its own.
    prefork: tuple[Fixture, ...] = ()
    skip: Skip | None = None
    edits: bytes | None = None


class Collection(NamedTuple):
    """The result of collecting one part of the run."""

    collectors: list[Collector]
    tests: list[Test]
    reports: list[dict[str, Any]]  # pytest's, serialized
    collected: int  # before any hook left tests out
    deselected: int
    unreported_failures: int  # that hooks have added to ``session.testsfailed``
    was_cut_short: bool  # by --maxfail
    lines: list[str]  # that plugins add to the header
    other_parts: list[Part]
    marks: set[str]  # registered, or on a collected test
    survey: Survey | None  # if some test has another env than the part
    to_import: list[tuple[Collector, Environment]]  # files that may have more tests under an env
    left_out: list[int]  # the numbers of devices of tests that hooks did not select
    imported: Source
    finishers: list[str]  # the plugins and conftest files that act at the session's end
