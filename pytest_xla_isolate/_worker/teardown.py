"""A test's process: the teardown of fixtures that outlast a test.

pytest counts that as part of whichever test comes last, or first with a new parameter. An xfail
mark or a rerun of that test would then hide an error that belongs to the tests before it.
"""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from .._compat import around_fixture_teardowns
from .._errors import CollectiveError

# Found only once a phase is over, so no fixture raises them. A thread's error is a warning.
_FOUND_LATE = Warning | CollectiveError


class SharedTeardown:
    """A plugin that tells whether an error may come from what earlier tests have left up."""

    def __init__(self) -> None:
        self._tests = 0
        self._ends_a_scope = False
        self._own: set[Any] = set()  # the definitions that the present test has set up
        self._failed: set[Any] = set()  # whose teardown has, in this phase

    def begin(self, item: pytest.Item, following: pytest.Item | None) -> None:
        if self._tests == 0 and following:  # before pytest holds on to any finalizer
            item.config.pluginmanager.register(self, "xla-isolate-teardown")
            around_fixture_teardowns(self._watch)
        self._tests += 1
        self._ends_a_scope = following is None or following.parent is not item.parent
        self._own, self._failed = set(), set()

    def is_to_blame(self, when: str, error: BaseException) -> bool:
        """For the error of the phase that has just ended."""
        failed, self._failed = self._failed, set()
        if self._tests == 1 or isinstance(error, pytest.xfail.Exception):
            return False
        if failed:
            return not failed <= self._own
        if when != "teardown" or not self._ends_a_scope:
            return False
        return any(isinstance(each, _FOUND_LATE) for each in getattr(error, "exceptions", [error]))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._own.add(fixturedef)
        return (yield)

    @contextlib.contextmanager
    def _watch(self, fixturedef: Any) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except BaseException:
            self._failed.add(fixturedef)
            raise
