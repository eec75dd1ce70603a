"""What a shared process has been through: its tests, and the settings that they left changed."""

from typing import NamedTuple

from . import events
from .job import Goal, Job


class Change(NamedTuple):
    """A setting that differs from the start of its process. The values are ready to be shown."""

    setting: str
    start: str
    now: str
    nodeid: str  # of the last test that changed it


class Earlier(NamedTuple):
    """What came before one test, in its processes."""

    jobs: tuple[Job, ...] = ()
    changes: tuple[tuple[int, Change], ...] = ()  # each with its process


class History:
    """Records the tests and the changed settings of one group of processes."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._changes: dict[tuple[int, str], Change] = {}

    def add(self, job: Job, log: events.Log) -> None:
        if job.goal is Goal.TEST:
            self._jobs.append(job)
        for process, event in log:
            if isinstance(event, events.Changed):
                self._changes.pop((process, event.setting), None)
                if event.values:
                    change = Change(event.setting, *event.values, job.nodeid)
                    self._changes[process, event.setting] = change

    def so_far(self) -> Earlier:
        changes = ((process, change) for (process, _), change in self._changes.items())
        return Earlier(tuple(self._jobs), tuple(changes))
