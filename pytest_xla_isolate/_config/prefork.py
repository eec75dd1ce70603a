"""Any process: ``xla_prefork``, and which such fixtures a test needs."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from .._compat import fixture_definitions, fixture_home, fixture_inputs
from .._model.job import Fixture
from . import state

_F = TypeVar("_F", bound=Callable[..., Any])
_MARK = "_xla_prefork"
_SCOPES: dict[str, Any] = {
    "session": pytest.Session,
    "package": pytest.Package,
    "module": pytest.File,
    "class": pytest.Class,
    "function": pytest.Item,  # an error, once it is built
}


def xla_prefork(function: _F) -> _F:
    """Build a class, module or session fixture once, before the tests' processes are forked."""
    if not inspect.isfunction(function) or hasattr(function, "_pytestfixturefunction"):
        raise TypeError("@xla_prefork goes under @pytest.fixture, directly on the function")
    setattr(function, _MARK, True)
    return function


def is_prefork(definition: Any, config: pytest.Config) -> bool:
    named = definition.argname in config.stash[state.OPTIONS].prefork
    return named or getattr(definition.func, _MARK, False) is True


def fixtures_of(item: pytest.Item) -> tuple[Fixture, ...]:
    """The prefork fixtures that a test needs, each after those that it takes."""
    definitions, found = fixture_definitions(item), dict[str, Fixture]()

    def visit(name: str, within: tuple[str, ...]) -> None:
        definition = definitions.get(name)
        if name in (*found, *within) or not (definition and is_prefork(definition, item.config)):
            return
        takes = fixture_inputs(item, name)
        for argname in takes:
            visit(argname, (*within, name))
        inputs = [found[argname] for argname in takes if argname in found]
        takes += definitions if _may_take_any(definition.func) else ()
        values = {
            argname: value for argname in (name, *takes) if (value := _parameter(item, argname))
        }
        owner = (
            item.getparent(_SCOPES[definition.scope]) or item.getparent(_SCOPES["module"]) or item
        )
        home = f"{fixture_home(definition)}::{name}"
        varies = bool(values) or any(fixture.rank % 2 for fixture in inputs)
        key = repr((home, owner.nodeid, values, [fixture.key for fixture in inputs]))
        rank = 2 * [*_SCOPES].index(definition.scope) + varies
        found[name] = Fixture(name, home, key, rank, owner.nodeid)

    for name in definitions:
        visit(name, ())
    return tuple(found.values())


def _may_take_any(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "getfixturevalue" in code.co_names


def _parameter(item: pytest.Item, name: str) -> str:
    """A key for the test's value of that parameter, which is equal only for the same value.

    Its index would not do: two tests may each have their own list.
    """
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if name not in params:
        return ""
    if type(value := params[name]) in (str, bytes, int, float, bool, type(None)):
        return repr(value)
    return f"object {id(value)} of process {os.getpid()}"
