"""The pytest process: the controller's entry. It owns the slots, and all that they share."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from .._model.attempt import Attempt
from .._model.job import Job
from .._model.settings import MAX_JOBS
from .._process import kernel
from .allocator import Allocator
from .context import Context
from .dispatcher import Dispatcher
from .layers import Layers
from .peers import Peers
from .slot import Slot


class Scheduler:
    """Runs the jobs that it is asked for: one at a time, or with --xla-jobs several."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._stack = contextlib.ExitStack()
        self._stack.callback(context.directories.close)
        # With shared, this process has variables that keep it on the CPU.
        variables = context.environment if context.options.isolate == "shared" else os.environ
        self.allocator = Allocator(context.options, context.fork_safety, context.notify, variables)
        self.layers = self._stack.enter_context(contextlib.closing(Layers(context, self.allocator)))
        self._slot = self._new_slot(0)
        self._dispatcher: Dispatcher | None = None
        self._alone = self._pod = Peers()

    def _new_slot(self, number: int) -> Slot:
        slot = Slot(self.context, self.allocator, self.layers, number)
        return self._stack.enter_context(contextlib.closing(slot))

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this after collection, and before any test has run in this process."""
        self.allocator.look_for_a_runtime("collection")
        unlimited = any(job.settings.memory_limit is None for job in jobs)
        if self.allocator.host.kind == "TPU" and unlimited and kernel.kills_whole_groups():
            self.context.notify(
                "here the kernel kills pytest too when a test runs out of memory:"
                " give each a memory_limit"
            )
        self.layers.plan(jobs)
        if (count := min(self._slot_count(), len(jobs))) > 1:
            slots = [self._slot, *map(self._new_slot, range(1, count))]
            self._dispatcher = Dispatcher(self.context, slots, self.allocator.count_at_once)

    def _slot_count(self) -> int:
        host, asked = self.allocator.host, self.context.options.jobs
        if asked != "auto":
            return asked
        if host.is_exclusive:
            return len(host.usable)
        return min(len(os.sched_getaffinity(0)), MAX_JOBS)

    def join(self, pod: Peers) -> None:
        """From now on, jobs with ranks are run together with those other hosts."""
        self._pod = pod

    def look_ahead(self, job: Job, from_here: Callable[[], Sequence[Job]]) -> None:
        """``from_here``: this job and those after it that may run beside it. Asked if needed."""
        if self._dispatcher and not self._dispatcher.has(job):
            self._dispatcher.submit(
                [upcoming for upcoming in from_here() if not self._dispatcher.has(upcoming)]
            )

    def list_tests(self, job: Job) -> Attempt:
        return self.context.loop.run(self.layers.list_tests(job, self._slot))

    def run(self, job: Job, following: Job | None) -> Attempt:
        if self._dispatcher:
            attempt = self.context.loop.run(self._dispatcher.result(job))
        else:
            peers = self._pod if job.settings.spawn else self._alone
            attempt = self.context.loop.run(self._slot.run(job, following, peers))
        notes = self.layers.notes
        return replace(attempt, notes=[*attempt.notes, *notes]) if notes else attempt

    def begin_early(self, job: Job, following: Job | None) -> None:
        """See ``Slot.begin_early``."""
        if not self._dispatcher:
            self._slot.begin_early(job, following)

    def run_alone(self, job: Job, following: Job | None) -> Attempt:
        """Run a job with no other beside it: before the first test, or after the last."""
        return self.context.loop.run(self._slot.run(job, following, self._alone))

    @property
    def staying_group(self) -> int | None:
        """The number of the processes that wait for another job, if any do."""
        return self._slot.group_number

    def end_batch(self, unless_for: Job | None = None) -> Attempt | None:
        """See ``Slot.end_batch``."""
        if self._slot.is_empty or (self._dispatcher and self._dispatcher.has_begun):
            return None
        return self.context.loop.run(self._slot.end_batch(unless_for))

    def retire(self, last: Job | None) -> list[Attempt]:
        """End what no job after ``last`` needs, or everything. Returns what ended late."""
        if last is None:
            self.stop_dispatching()
        return self.context.loop.run(self.layers.retire(last))

    def stop_dispatching(self) -> None:
        """Stop the jobs that are running, as Ctrl-C would, and drop the rest."""
        self._dispatcher = None
        self.context.loop.cancel()

    def close(self) -> None:
        with self._stack:
            self.stop_dispatching()
