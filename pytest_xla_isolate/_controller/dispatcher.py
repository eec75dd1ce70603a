"""The pytest process: runs jobs ahead of pytest's loop, with a task for each slot.

pytest asks for one test after another, and gets each outcome in that order. Jobs start in it too:
each once the one before has its lease. So one that needs the whole host is not starved.

Lasting processes are handed a file at a time. One that runs out takes over half of another's.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

from .._model import events
from .._model.attempt import Attempt
from .._model.job import Job
from .._process import loop
from .context import Context
from .peers import Peers
from .slot import Slot

Batch = deque[Job]  # jobs that share their processes


class Dispatcher:
    """Hands batches of jobs to the slots, and keeps each outcome until it is asked for."""

    def __init__(self, context: Context, slots: Sequence[Slot], room: Callable[[Job], int]) -> None:
        """``room``: how many processes like a job's the host can have at once."""
        self.has_begun = False
        self._context = context
        self._room: Callable[[Job], int] = lambda job: min(room(job), len(slots))
        self._waiting: deque[Batch] = deque()
        self._running: dict[Slot, tuple[Job, Batch]] = {}  # each with the jobs that are to follow
        self._submitted: set[int] = set()  # indexes, until they are asked for
        self._outcomes: dict[int, Attempt | Exception] = {}
        self._asked_for = -1
        self._starting: Slot | None = None  # the one that has yet to get its lease
        self._may_end_the_run: set[int] = set()  # outcomes that pytest has yet to go past
        for slot in slots:
            context.loop.start(self._work(slot))

    def has(self, job: Job) -> bool:
        return job.index in self._submitted

    def submit(self, jobs: Sequence[Job]) -> None:
        self.has_begun = True
        self._submitted.update(job.index for job in jobs)
        for _, alike in itertools.groupby(jobs, lambda job: job.batch or job.index):
            first, *_ = batch = deque(alike)
            self._waiting += _by_file(batch, self._room(first)) if first.settings.lasts else [batch]

    async def result(self, job: Job) -> Attempt:
        """A job that was not submitted, such as a rerun, goes to the front."""
        if not self.has(job):
            self._put_back(deque([job._replace(batch=None)]))
        self._submitted.discard(job.index)
        self._asked_for = job.index
        self._may_end_the_run = {index for index in self._may_end_the_run if index >= job.index}
        await loop.wait(until=lambda: job.index in self._outcomes)
        if isinstance(outcome := self._outcomes.pop(job.index), Exception):
            raise outcome
        return outcome

    async def _work(self, slot: Slot) -> None:
        def let_the_next_start() -> None:
            if self._starting is slot:
                self._starting = None

        slot.on_lease = let_the_next_start
        while True:
            while not self._one_is_due():
                await loop.wait(until=self._one_is_due)
            self._starting, batch = slot, self._waiting.popleft()
            while batch:
                job = batch.popleft()
                self._running[slot] = job, batch
                if not batch and job.settings.lasts:
                    batch += self._more_like(job)
                try:
                    attempt = await slot.run(job, batch[0] if batch else None, Peers())
                except Exception as error:
                    self._outcomes[job.index] = error
                else:
                    self._outcomes[job.index] = attempt
                    if self._could_end_the_run(attempt):
                        self._may_end_the_run.add(job.index)
                        if batch and slot.is_empty:  # the rest wait, as other jobs do
                            self._put_back(batch.copy())
                            batch.clear()
                let_the_next_start()
            del self._running[slot]

    def _more_like(self, job: Job) -> Sequence[Job]:
        """More jobs for a lasting process that is beginning its last test."""
        alike = self._batches_like(job)
        # Each process that has yet to start is left a file.
        places = [*itertools.islice(self._waiting, self._room(job) - len(alike) + 1)]
        if len(places) + len(alike) > self._room(job) and job.shares_with(places[-1][0]):
            del self._waiting[len(places) - 1]
            return places[-1]
        longest = max(alike, key=len, default=deque[Job]())
        return [longest.pop() for _ in range(len(longest) // 2)][::-1]

    def _batches_like(self, job: Job) -> list[Batch]:
        return [batch for running, batch in self._running.values() if job.shares_with(running)]

    def _put_back(self, batch: Batch) -> None:
        self._waiting = deque(sorted([batch, *self._waiting], key=lambda jobs: jobs[0].index))

    def _one_is_due(self) -> bool:
        if self._starting or not self._waiting:
            return False
        job = self._waiting[0][0]
        if job.settings.lasts and len(self._batches_like(job)) >= self._room(job):
            return False
        return job.index <= self._asked_for or not self._may_end_the_run

    def _could_end_the_run(self, attempt: Attempt) -> bool:
        return bool(
            (attempt.outcome.failures and self._context.stops_at_failures)
            or (attempt.facts.hung and self._context.options.max_hangs)
            or events.of(events.EndsRun, attempt.log)
        )


def _by_file(jobs: Batch, processes: int) -> list[Batch]:
    """If there are fewer files than processes, the largest are cut in two."""
    files = [[*own] for _, own in itertools.groupby(jobs, lambda job: job.file)]
    while len(files) < min(processes, len(jobs)):
        place = files.index(largest := max(files, key=len))
        files[place : place + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
    return [*map(deque, files)]
