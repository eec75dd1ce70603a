"""What the summary needs to know of one test. It travels on a report, also from xdist's workers."""

from collections.abc import Sequence
from typing import NamedTuple


class Facts(NamedTuple):
    """What a test proved, beside its verdict."""

    host: str = ""  # empty if it was not isolated
    ran: bool = False
    skip: str | None = None
    hung: bool = False
    answers_for_earlier: bool = False  # tests of its process, so no mark or rerun excuses it
    incomplete: bool = False  # what plugins had gathered in its process was lost
    idle: bool = False  # it passed without using the device
    idle_body: bool = False  # it passed, and only its fixtures used the device
    maybe_idle: str | None = None  # it passed, and this is why its use of the device is unknown
    doubt: str | None = None  # why its entry could not be proved
    lost_module: str | None = None  # why a module with isolated tests was skipped
    runtime: str = ""  # empty if it did not use the device; the backend alone if it ended too soon
    costs: Sequence[int | None] = ()
    recordable: str | None = None  # its id in a baseline, if it passed
    slow_fixtures: Sequence[tuple[str, float]] = ()  # each with its seconds
    compiling: Sequence[tuple[str, int]] = ()  # as in ``events.Used``
    notes: Sequence[str] = ()
