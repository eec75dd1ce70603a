"""A test's process: the teardown of the fixtures and finalizers that outlast a test.

pytest counts that as part of whichever test comes last, or first with a new parameter. An xfail
mark or a rerun of that test would then hide an error that belongs to the tests before it. And a
process may end before its module does, so the mark would hide one that pytest gives a later test.
"""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from .._compat import finalizers_by_node, on_fixture_teardown_error
from .._errors import CollectiveError

# Found only once a phase is over, so no fixture raises them. A thread's error is a warning.
_FOUND_LATE = Warning | CollectiveError


class _Shared:
    """A finalizer that is not the present test's alone."""

    def __init__(self, finalizer: Callable[[], object], on_error: Callable[[], None]) -> None:
        self._finalizer = finalizer
        self._on_error = on_error

    def __call__(self) -> None:
        __tracebackhide__ = True
        try:
            self._finalizer()
        except BaseException:
            self._on_error()
            raise


class SharedTeardown:
    """A plugin that tells whether an error may come from what other tests have a share in."""

    def __init__(self) -> None:
        self._tests = 0
        self._ends_a_scope = False
        self._outlasting: list[object] = []  # the test's parents that have later tests
        self._own: set[Any] = set()  # the definitions that the present test has set up
        self._failed: set[Any] = set()  # whose teardown has, in this phase
        self._shared_failed = False  # a finalizer, in this phase

    def begin(self, item: pytest.Item, following: pytest.Item | None, last_of: int) -> None:
        """Call this before each test. ``last_of`` is as in ``Job``."""
        if self._tests == 0 and following:  # before pytest holds on to any finalizer
            on_fixture_teardown_error(lambda fixturedef: self._failed.add(fixturedef))
        self._tests += 1
        self._ends_a_scope = following is None or following.parent is not item.parent
        self._outlasting = [*item.listchain()[: -1 - last_of]]
        self._own, self._failed, self._shared_failed = set(), set(), False
        for finalizers in finalizers_by_node(item.session).values():  # all are of earlier tests
            self._share(finalizers)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        for node, finalizers in finalizers_by_node(item.session).items():
            if node in self._outlasting:
                self._share(finalizers)

    def _share(self, finalizers: list[Callable[[], object]]) -> None:
        def note() -> None:
            self._shared_failed = True

        finalizers[:] = [f if isinstance(f, _Shared) else _Shared(f, note) for f in finalizers]

    def is_to_blame(self, when: str, error: BaseException) -> bool:
        """Whether the error of the phase that has just ended may come from a shared teardown."""
        failed, self._failed = self._failed, set()
        shared_failed, self._shared_failed = self._shared_failed, False
        if isinstance(error, pytest.xfail.Exception):
            return False
        if shared_failed or self._tests == 1:
            return shared_failed
        if failed:
            return not failed <= self._own
        if when != "teardown" or not self._ends_a_scope:
            return False
        return any(
            isinstance(member, _FOUND_LATE) for member in getattr(error, "exceptions", [error])
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._own.add(fixturedef)
        return (yield)
