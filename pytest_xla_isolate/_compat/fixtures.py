"""Any process: fixtures' functions, values and teardown."""

import types
from collections.abc import Callable
from typing import Any, cast

import pytest
from _pytest.fixtures import resolve_fixture_function


def fixture_function(fixturedef: Any, request: Any, instance: object) -> Callable[..., Any]:
    """The fixture's function. If it is a method of the test, bound to ``instance``."""
    function: Any = resolve_fixture_function(fixturedef, request)
    if instance is not None and type(getattr(function, "__self__", None)) is type(instance):
        return types.MethodType(function.__func__, instance)
    return cast(Callable[..., Any], function)


def set_fixture_value(fixturedef: Any, request: Any, value: object) -> None:
    """Whoever answers ``pytest_fixture_setup`` must also fill the cache."""
    fixturedef.cached_result = value, fixturedef.cache_key(request), None


def has_fixtures_up(session: pytest.Session) -> bool:
    return bool(session._setupstate.stack)


def tear_down(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    """Finalize what ``nextitem`` does not need, outside any test's teardown hook."""
    session._setupstate.teardown_exact(nextitem)
