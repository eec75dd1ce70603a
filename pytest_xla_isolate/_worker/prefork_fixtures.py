"""A test's process: builds a prefork fixture, or is given one that an ancestor has built.

A fork does not inherit pytest's own record of the fixture, whose finalizers it would run. It asks
for the fixture as ever, and is answered with the value, or the exception, that was kept.
"""

import contextlib
import time
from collections.abc import Generator
from typing import Any

import pytest

from .. import _frameworks
from .._compat import (
    disown_fixtures,
    fixture_definitions,
    is_pytests_own_fixture,
    set_fixture_value,
    set_up_one_fixture,
)
from .._config import state
from .._config.prefork import is_prefork
from .._model import events
from .._model.steps import Build
from .finder import NotFound
from .reporter import EventReporter

_SLOW = 0.5  # seconds

_Result = tuple[object, BaseException | None]


class PreforkFixtures:
    """A plugin that keeps the result of each prefork fixture, and gives it to tests in forks."""

    def __init__(self, config: pytest.Config, reporter: EventReporter) -> None:
        self.wanted: tuple[str, ...] = ()  # the keys of the present test's
        self._config = config
        self._reporter = reporter
        self._built: dict[str, dict[Any, _Result]] = {}  # by key, and then by definition
        self._building: tuple[pytest.Item, Build] | None = None
        self._set_up: list[Any] = []  # the definitions, meanwhile
        self._finalizers: list[object] = []

    def build(self, item: pytest.Item, build: Build) -> None:
        """Build one fixture, and keep its result. Raises NotFound if it has started a runtime."""
        safety = self._config.stash[state.FORK_SAFETY]
        self._building, self._built[build.key] = (item, build), {}
        self.wanted = build.keys
        safety.excuse_descriptors()
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.resume_global_capture()
        with contextlib.suppress(BaseException):  # which is kept for the tests that need it
            set_up_one_fixture(item, build.name)
        if capture:
            capture.suspend_global_capture()
        safety.check(f"the prefork fixture {build.name}")
        if framework := _frameworks.started_runtime():
            raise NotFound(
                f"it started the {framework} runtime, which a fork cannot use\n\n"
                "Keep it on the CPU, and move its value to the device in an ordinary fixture."
            )

    def disown(self) -> None:
        """In a fork: leave the built fixtures' finalizers to the process that built them."""
        if self._building:
            self._finalizers += disown_fixtures(self._building[0], self._set_up)
            self._building, self._set_up = None, []

    @pytest.hookimpl(tryfirst=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_from_an_ancestor(self, fixturedef: Any, request: Any) -> bool | None:
        __tracebackhide__ = True
        for key in self.wanted:
            if result := self._built.get(key, {}).get(fixturedef):
                value, error = result
                set_fixture_value(fixturedef, request, value, error)
                if error is not None:
                    raise error
                return True
        if self._building and (refusal := self._refusal(fixturedef, self._building[1].name)):
            self._built[self._building[1].key][self._definition()] = None, refusal
            raise refusal
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        began, error = time.monotonic(), None
        try:
            return (yield)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if self._building:
                self._keep(fixturedef, self._building[1], error)
            elif (seconds := time.monotonic() - began) > _SLOW and self._could_be_prefork(
                fixturedef
            ):
                self._reporter.send(events.SlowFixture(fixturedef.argname, seconds))

    def _keep(self, fixturedef: Any, build: Build, error: BaseException | None) -> None:
        self._set_up.append(fixturedef)
        if fixturedef.argname == build.name:
            value = None if error else fixturedef.cached_result[0]
            self._built[build.key].setdefault(fixturedef, (value, error))

    def _definition(self) -> Any:
        assert self._building is not None
        item, build = self._building
        return fixture_definitions(item)[build.name]

    def _refusal(self, fixturedef: Any, name: str) -> BaseException | None:
        if is_pytests_own_fixture(fixturedef) and fixturedef.scope != "function":
            return None
        if fixturedef.argname == name and fixturedef.scope == "function":
            text = f"the prefork fixture {name} needs scope='class', 'module' or 'session'"
        elif not is_prefork(fixturedef, self._config):
            text = (
                f"the prefork fixture {name} depends on the ordinary fixture {fixturedef.argname},"
                " which is built in each test's process. Mark both with @xla_prefork, or neither."
            )
        else:
            return None
        return pytest.fail.Exception(text, pytrace=False)

    def _could_be_prefork(self, fixturedef: Any) -> bool:
        is_ordinary = fixturedef.scope == "session" and not is_prefork(fixturedef, self._config)
        return is_ordinary and not _frameworks.started_runtime()
