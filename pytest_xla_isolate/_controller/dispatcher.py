"""The pytest process: runs jobs ahead of pytest's loop, with a thread for each slot.

pytest asks for one test after another, and gets each outcome in that order. Jobs start in it too:
each once the one before has its lease. So one that needs the whole host is not starved.
"""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from .._model import events
from .._model.attempt import Attempt
from .._model.job import Job
from .context import Context
from .remote import Peers
from .slot import Slot

_Batch = list[tuple[Job, Future[Attempt]]]


class Dispatcher:
    """Its methods are for the main thread."""

    def __init__(self, context: Context, slots: Sequence[Slot]) -> None:
        self._context = context
        self._changed = threading.Condition()
        self._waiting: deque[_Batch] = deque()
        self._futures: dict[int, Future[Attempt]] = {}  # by index, until they are asked for
        self._asked_for = -1
        self._starting: Slot | None = None  # the one that has yet to get its lease
        self._may_end_the_run: set[int] = set()  # outcomes that pytest has yet to go past
        self._threads = [
            threading.Thread(target=self._work, args=(slot,), name="xla-isolate slot", daemon=True)
            for slot in slots
        ]
        for thread in self._threads:
            thread.start()

    def has(self, job: Job) -> bool:
        return job.index in self._futures

    def submit(self, jobs: Sequence[Job]) -> None:
        batches: list[_Batch] = []
        for before, job in itertools.pairwise([None, *jobs]):
            assert job is not None
            if not job.shares_with(before):
                batches.append([])
            batches[-1].append((job, self._futures.setdefault(job.index, Future())))
        with self._changed:
            self._waiting += batches
            self._changed.notify_all()

    def result(self, job: Job) -> Attempt:
        """A job that was not submitted, such as a rerun, goes to the front."""
        with self._changed:
            if (future := self._futures.pop(job.index, None)) is None:
                self._put_back([(job, future := Future())])
            self._asked_for = job.index
            self._may_end_the_run = {each for each in self._may_end_the_run if each >= job.index}
            self._changed.notify_all()
        return future.result()

    def _work(self, slot: Slot) -> None:
        def let_the_next_start() -> None:
            with self._changed:
                if self._starting is slot:
                    self._starting = None
                    self._changed.notify_all()

        slot.on_lease = let_the_next_start
        while batch := self._next(slot):
            while batch:
                (job, future), *batch = batch
                try:
                    self._context.pause(0)
                    attempt = slot.run(job, batch[0][0] if batch else None, Peers())
                except BaseException as error:
                    future.set_exception(error)
                else:
                    if self._could_end_the_run(attempt):
                        with self._changed:
                            self._may_end_the_run.add(job.index)
                            if batch and slot.is_empty:  # the rest wait, as other jobs do
                                self._put_back(batch)
                                batch = []
                    future.set_result(attempt)
                let_the_next_start()

    def _put_back(self, batch: _Batch) -> None:
        self._waiting = deque(sorted([batch, *self._waiting], key=lambda each: each[0][0].index))

    def _next(self, slot: Slot) -> _Batch | None:
        def is_due() -> bool:
            index = self._waiting[0][0][0].index
            return not self._starting and (index <= self._asked_for or not self._may_end_the_run)

        with self._changed:
            stopping = self._context.stopping
            self._changed.wait_for(lambda: stopping.is_set() or (self._waiting and is_due()))
            self._starting = slot
            return None if stopping.is_set() else self._waiting.popleft()

    def _could_end_the_run(self, attempt: Attempt) -> bool:
        return bool(
            (attempt.outcome.failures and self._context.stops_at_failures)
            or (attempt.facts.hung and self._context.options.max_hangs)
            or events.each(events.EndsRun, attempt.log)
        )

    def close(self) -> None:
        """Stop the jobs that are running, as Ctrl-C would, and drop the rest."""
        with self._changed:
            self._context.stopping.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self._context.stopping.clear()
