"""The pytest process: tells other plugins what they would know, had the tests run here."""

from collections.abc import Iterator, Sequence

import pytest

from .._model import events
from .._model.attempt import Attempt
from .._model.causes import Failed, Refused, Skipped
from .._model.job import Job
from .._model.outcome import Kind
from .._other_plugins import allure, dependency, gathered, snapshots
from .._other_plugins.refusals import refuse


class OtherPlugins:
    """What tests have gathered for other plugins, kept until the last test is over."""

    def __init__(self, session: pytest.Session) -> None:
        self.is_interrupted = False  # the run
        self._session = session
        self._changes: dict[tuple[pytest.Item, float, bytes], None] = {}

    def add(
        self, item: pytest.Item, attempt: Attempt, reports: Sequence[pytest.TestReport]
    ) -> None:
        self.keep(item, attempt)
        dependency.record(item, reports)
        allure.write(item, attempt, reports)

    def keep(self, item: pytest.Item, attempt: Attempt) -> None:
        """Keep what an attempt has gathered. Equal changes of several ranks count once."""
        for event in events.of(events.Gathered, attempt.log):
            if event.changes:
                self._changes[item, attempt.began, event.changes] = None

    def job_after(self, last: Job | None) -> Job | None:
        """The job that ``hand_over`` will run after ``last``, if any."""
        return None

    def hand_over(self) -> None:
        refuse(self._session.config, self._apply())

    def _apply(self) -> Iterator[str]:
        """Apply the gathered changes. Yield any errors, after which no plugin may write results."""
        roots = gathered.Roots(self._session)
        for item, _, changes in self._changes:
            try:
                gathered.apply(roots, item, changes)
            except Exception as error:
                yield (
                    f"{item.nodeid}: what plugins gathered in its process could not be copied:"
                    f" {error!r}. Run with --xla-isolate=off."
                )
                return
        yield from snapshots.missing_extensions(self._session.config)


def is_incomplete(attempt: Attempt) -> bool:
    """Whether some process was cut short, or failed to tell what it had gathered."""
    if any(
        finding.kind is Kind.SECONDARY or not isinstance(finding.cause, Failed | Refused | Skipped)
        for finding in attempt.outcome.findings
    ):
        return True
    told = {index for index, event in attempt.log if isinstance(event, events.Gathered)}
    return bool(attempt.log or attempt.outcome.failures) and len(told) < len(attempt.processes)
