"""The pytest process: the controller's entry. It owns the slots, and all that they share."""

import contextlib
from collections.abc import Sequence

from .._model.attempt import Attempt
from .._model.job import Job
from .allocator import Allocator
from .context import Context
from .local import Launcher
from .remote import Peers, RemoteHosts
from .slot import Slot


class Scheduler:
    """Runs the jobs that it is asked for."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._stack = contextlib.ExitStack()
        self._stack.callback(context.directories.close)
        self.allocator = Allocator(context.options, context.fork_safety, context.notify)
        self._launcher = Launcher(context)
        self._slot = Slot(context, self.allocator, self._launcher)
        self._stack.callback(self._slot.close)
        self._alone = self._pod = Peers()

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this after collection, and before any test has run in this process."""
        self.allocator.look_for_a_runtime("collection")
        self._launcher.plan(jobs)

    def join_the_pod(self, jobs: Sequence[Job]) -> RemoteHosts:
        """From now on, jobs with ranks are run together with the other hosts. Raises CannotMeet."""
        pod = self._pod = RemoteHosts(self.context, [job for job in jobs if job.settings.spawn])
        return pod

    def run(self, job: Job, following: Job | None) -> Attempt:
        return self._slot.run(job, following, self._pod if job.settings.spawn else self._alone)

    def end_batch(self, unless_for: Job | None = None) -> Attempt | None:
        """See ``Slot.end_batch``."""
        return self._slot.end_batch(unless_for)

    def close(self) -> None:
        self._stack.close()
