"""The pytest process: runs jobs ahead of pytest's loop, with a task for each slot.

pytest asks for one test after another, and gets each outcome in that order. Jobs start in it too:
each once the one before has its lease. So one that needs the whole host is not starved.
"""

import itertools
from collections import deque
from collections.abc import Sequence

from .._model import events
from .._model.attempt import Attempt
from .._model.job import Job
from .._process import loop
from .context import Context
from .peers import Peers
from .slot import Slot


class Dispatcher:
    """Hands batches of jobs to the slots, and keeps each outcome until it is asked for."""

    def __init__(self, context: Context, slots: Sequence[Slot]) -> None:
        self._context = context
        self._waiting: deque[list[Job]] = deque()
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
        for before, job in itertools.pairwise([None, *jobs]):
            assert job is not None
            if not job.shares_with(before):
                self._waiting.append([])
            self._waiting[-1].append(job)
            self._submitted.add(job.index)

    async def result(self, job: Job) -> Attempt:
        """A job that was not submitted, such as a rerun, goes to the front."""
        if not self.has(job):
            self._put_back([job])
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
                job, *batch = batch
                try:
                    attempt = await slot.run(job, batch[0] if batch else None, Peers())
                except Exception as error:
                    self._outcomes[job.index] = error
                else:
                    self._outcomes[job.index] = attempt
                    if self._could_end_the_run(attempt):
                        self._may_end_the_run.add(job.index)
                        if batch and slot.is_empty:  # the rest wait, as other jobs do
                            self._put_back(batch)
                            batch = []
                let_the_next_start()

    def _put_back(self, batch: list[Job]) -> None:
        self._waiting = deque(sorted([batch, *self._waiting], key=lambda jobs: jobs[0].index))

    def _one_is_due(self) -> bool:
        if self._starting or not self._waiting:
            return False
        return self._waiting[0][0].index <= self._asked_for or not self._may_end_the_run

    def _could_end_the_run(self, attempt: Attempt) -> bool:
        return bool(
            (attempt.outcome.failures and self._context.stops_at_failures)
            or (attempt.facts.hung and self._context.options.max_hangs)
            or events.of(events.EndsRun, attempt.log)
        )
