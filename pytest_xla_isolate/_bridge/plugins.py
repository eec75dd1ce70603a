"""The pytest process: tells other plugins what they would know, had the tests run here."""

from collections.abc import Sequence
from typing import Any

import pytest

from .._model import events
from .._model.attempt import Attempt
from .._other_plugins import dependency, gathered


class OtherPlugins:
    """What tests have gathered for other plugins, kept until the last test is over."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._changes: dict[tuple[pytest.Item, float, bytes], None] = {}

    def add(
        self, item: pytest.Item, attempt: Attempt, reports: Sequence[pytest.TestReport]
    ) -> None:
        self.keep(item, attempt)
        dependency.record(item, reports)
        _correct_allure(item, attempt, reports)

    def keep(self, item: pytest.Item, attempt: Attempt) -> None:
        """What every rank of one attempt has gathered counts once."""
        for event in events.each(events.Gathered, attempt.log):
            if event.changes:
                self._changes[item, attempt.began, event.changes] = None

    def hand_over(self) -> None:
        roots = gathered.Roots(self._session)
        for item, _, changes in self._changes:
            try:
                gathered.apply(roots, item, changes)
            except Exception as error:
                raise pytest.UsageError(
                    f"{item.nodeid}: what plugins gathered in its process could not be copied:"
                    f" {error!r}. Run with --xla-isolate=off."
                ) from error


def is_incomplete(attempt: Attempt) -> bool:
    """Whether some process failed to tell what it had gathered, as one that crashes does."""
    told = {index for index, event in attempt.log if isinstance(event, events.Gathered)}
    return bool(attempt.log or attempt.outcome.failures) and len(told) < len(attempt.processes)


def _correct_allure(
    item: pytest.Item, attempt: Attempt, reports: Sequence[pytest.TestReport]
) -> None:
    """It opens a result here too, and would write that as a skip beside the real one."""
    listener: Any = item.config.pluginmanager.get_plugin("allure_listener")
    if listener is None or (uuid := listener._cache.get(item.nodeid)) is None:
        return
    if attempt.log and not is_incomplete(attempt):
        listener.allure_logger.drop_test(listener._cache.pop(item.nodeid))
    elif any(report.failed for report in reports):
        listener.allure_logger.get_test(uuid).status = "broken"
