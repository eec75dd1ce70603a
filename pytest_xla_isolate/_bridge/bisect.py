"""The pytest process: ``--xla-bisect`` runs failed tests again, after some of the earlier ones.

Those trials are no part of the run. Their attempts reach no report and no plugin.
"""

import os
import shlex
from collections.abc import Iterator, Sequence

import pytest

from .._config import state
from .._controller.scheduler import Scheduler
from .._diagnostics.report import failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.bisection import MOST_TRIALS, find_culprits
from .._model.job import Job
from . import summary
from .jobs import without_its_group

# They would leave out some of the tests that a command names, or change their order.
_LEFT_OUT = {"--xla-bisect", "-x", "--exitfirst", "--lf", "--last-failed", "--ff", "--failed-first"}
_LEFT_OUT |= {"--nf", "--new-first", "--sw", "--stepwise", "--sw-skip", "--stepwise-skip"}


class _CannotTry(Exception):
    """A trial did not get as far as its test."""


class Bisection:
    """The first failures in shared processes, and the search for what caused each."""

    def __init__(self, session: pytest.Session, scheduler: Scheduler) -> None:
        self.failures: list[Attempt] = []
        self._config = session.config
        self._items = list(session.items)
        self._scheduler = scheduler

    def add(self, job: Job, attempt: Attempt) -> None:
        """Keep a test's last attempt, if it failed in a shared process and is to be bisected."""
        is_wanted = self._scheduler.context.options.bisect and len(self.failures) < summary.BISECTED
        if is_wanted and job.batch is not None and attempt.group and attempt.outcome.failures:
            self.failures.append(attempt)

    def run(self) -> None:
        """Call this once every process of the run has ended."""
        for failure in self.failures:
            nodeid = failure.job.nodeid
            self._scheduler.context.notify_on_a_terminal(f"bisecting {nodeid}")
            try:
                first, *rest = self._explain(failure)
            except _CannotTry as error:
                first, rest = f"could not be run again: {error}", []
            summary.add_bisected(self._config, failure.ended, [f"{nodeid}: {first}", *rest])

    def _explain(self, failure: Attempt) -> Iterator[str]:
        job, earlier = failure.job, failure.before.jobs
        if job.settings.spawn and self._scheduler.context.options.pod:
            raise _CannotTry("its ranks span the hosts of a pod")
        found = find_culprits(
            len(earlier), lambda places: self._fails([*(earlier[n] for n in places), job])
        )
        if found is None:
            yield "did not fail again"
        elif not found.tests:
            yield "fails alone too"
        else:
            culprits = [earlier[place] for place in found.tests]
            yield "passes alone"
            yield f"  fails after {' and '.join(culprit.nodeid for culprit in culprits)}"
            if not found.is_minimal:
                yield f"  fewer may be enough: the search stops after {MOST_TRIALS} processes"
            yield f"  {self._command([*culprits, job])}"

    def _fails(self, jobs: Sequence[Job]) -> bool:
        """Run the jobs in one new interpreter, and return whether the last of them fails."""
        trial = [
            job._replace(is_a_trial=True, settings=job.settings._replace(fresh=True))
            for job in jobs
        ]
        for job, following in zip(trial, [*trial[1:], None], strict=True):
            attempt = self._scheduler.run_alone(job, following)
            has_begun = attempt.earlier or events.Phase("setup") in events.of(
                events.Phase, attempt.log
            )
            if attempt.outcome.failures and not has_begun:
                text = failure_text(attempt, self._scheduler.context.style)
                raise _CannotTry(text.partition("\n")[0])
        return bool(attempt.outcome.failures)

    def _command(self, jobs: Sequence[Job]) -> str:
        """The run's command line, changed to run only these tests, in order and in one process."""
        config = self._config
        given = [os.fspath(word) for word in config.invocation_params.args]
        for path in config.option.file_or_dir or ():
            places = [place for place, word in enumerate(given) if word == path]
            # An option's value may be the same word.
            sure = [n for n in places if n == 0 or not given[n - 1].startswith("-")]
            if places:
                del given[(sure or places)[-1]]
        words = ["pytest", *(word for word in given if word not in _LEFT_OUT)]
        if state.is_an_xdist_worker(config):
            words.append("-n0")
        if config.stash[state.OPTIONS].jobs != 1:
            words.append("--xla-jobs=1")
        if config.pluginmanager.has_plugin("randomly"):
            words.append("--randomly-dont-reorganize")
        for job in jobs:
            _, colons, names = without_its_group(self._items[job.index]).partition("::")
            words.append(os.path.relpath(job.file, config.invocation_params.dir) + colons + names)
        return shlex.join(words)
