"""A test's process that drives two devices: the fixtures that each thread needs its own of.

They are ``xla_rank``, ``xla_device`` and all that take them: a model that was moved to the other
thread's device would be silently wrong. pytest caches one value per fixture, so it gets a
placeholder. Each thread makes its own value before the body, and finalizes it afterwards.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import pytest

from .._compat import fixture_function, is_pytests_own, set_fixture_value, wrap_getfixturevalue
from .fixtures import THREAD

_PER_RANK = ("xla_rank", "xla_device")


@dataclass(eq=False)
class _Placeholder:
    """What pytest caches for a fixture: how to make it."""

    name: str
    function: Callable[[Any], Callable[..., Any]]  # given the thread's instance of the test class
    arguments: dict[str, Any]


class Placeholders:
    """A plugin that answers for the fixtures that differ between threads."""

    def __init__(self) -> None:
        self._per_rank_requests: list[Any] = []
        wrap_getfixturevalue(self._resolving)

    def _resolving(self, lookup: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        one_at_a_time = threading.RLock()

        def getfixturevalue(request: Any, name: str) -> Any:
            __tracebackhide__ = True
            with one_at_a_time:
                value = lookup(request, name)
            caller = sys._getframe(1)
            is_the_users = not is_pytests_own(caller) and caller.f_globals is not globals()
            if not (isinstance(value, _Placeholder) and is_the_users):
                return value
            of_a_rank = request.fixturename is None or request in self._per_rank_requests
            if not of_a_rank or not hasattr(THREAD, "values"):
                pytest.fail(
                    f"{name} differs between this process's threads: take it as an argument"
                )
            return THREAD.values.resolve(value)

        return getfixturevalue

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Placeholder | None:
        arguments = {name: request.getfixturevalue(name) for name in fixturedef.argnames}
        takes_one = any(isinstance(value, _Placeholder) for value in arguments.values())
        if not takes_one and fixturedef.argname not in _PER_RANK:
            return None
        self._per_rank_requests.append(request)
        function = functools.partial(fixture_function, fixturedef, request)
        placeholder = _Placeholder(fixturedef.argname, function, arguments)
        set_fixture_value(fixturedef, request, placeholder)
        return placeholder


class Values:
    """One thread's values for the placeholders."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._made: dict[_Placeholder, Any] = {}
        self._open: list[tuple[str, Generator[Any]]] = []

    def resolve(self, value: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(value, _Placeholder):
            return value
        if value not in self._made:
            function = value.function(self._instance)
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                pytest.fail(f"the async fixture {value.name} cannot be made once per thread")
            made = function(**{name: self.resolve(each) for name, each in value.arguments.items()})
            if inspect.isgeneratorfunction(function):
                generator, made = made, next(made)
                self._open.append((value.name, generator))
            self._made[value] = made
        return self._made[value]

    def finalize(self) -> list[BaseException]:
        """Return the errors."""
        errors = []
        for name, generator in reversed(self._open):
            try:
                for _ in generator:
                    pytest.fail(f"the fixture {name} has more than one 'yield'")
            except BaseException as error:
                errors.append(error)
        return errors
