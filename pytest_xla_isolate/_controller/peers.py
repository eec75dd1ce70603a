"""The pytest process: what a slot asks of the other hosts of a job, if it has any."""

from collections.abc import Callable, Sequence

from .._model.attempt import Attempt
from .._model.job import Job
from .allocator import Allocation
from .group import Participant


class NotStartedElsewhere(Exception):
    """Another host cannot start this job."""


class Peers:
    """The other hosts of a job. This base class is for a job that has none."""

    spans_hosts = False  # the present job's processes do

    def meet(
        self, job: Job, allocation: Allocation, reusing: bool
    ) -> tuple[Allocation, Sequence[Participant]]:
        """Wait until every host has its lease. Raises NotStartedElsewhere, or OSError."""
        return allocation, ()

    def finish(self, job: Job, could_stay: bool, watch: Callable[[], None]) -> bool | None:
        """Wait until all hosts' ranks are done. Whether they stay, or None if some have left.

        ``watch`` is called meanwhile, since a rank that is done can still die.
        """
        return could_stay

    def agree(self, attempt: Attempt, busy: bool) -> Attempt | None:
        """The attempt that all hosts report. None if a chip was busy, and all are to try again."""
        return None if busy else attempt
