"""A test's process: sends what plugins and conftest files have gathered in it."""

import contextlib
from collections.abc import Generator, Iterator

import pytest

from .._config import state
from .._model import events
from .._other_plugins import allure, homes
from .._other_plugins.gathered import Roots, Snapshot
from .._process import wire
from .reporter import EventReporter


class Gathering:
    """A plugin that sends the changes which each test makes to other plugins' data."""

    def __init__(self, session: pytest.Session, reporter: EventReporter) -> None:
        self._roots = Roots(session)
        self._keeps_it = state.HAS_THE_PLUGINS in session.config.stash
        self._reporter = reporter
        allure.hold_back(session.config)
        for item in session.items[:1]:  # fills the roots' caches, so that each fork need not
            Snapshot(self._roots, item)

    # Innermost, because the other wrappers run in the pytest process too.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.watching(item):
            return (yield)

    @contextlib.contextmanager
    def watching(self, item: pytest.Item) -> Iterator[None]:
        sends = not self._keeps_it or homes.must_outlive_a_crash(item)
        snapshot = Snapshot(self._roots, item) if sends else None
        try:
            yield
        finally:
            try:
                changes = snapshot.changes() if snapshot else b""
                self._reporter.send(events.Gathered(changes, allure.take(item)))
            except Exception as error:
                reason = f"what plugins gathered in this test could not be copied: {error!r}"
                self._reporter.send(events.Trouble(wire.text(reason)))
