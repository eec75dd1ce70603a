"""Any process: a test's markers and the run's options, as one validated value per test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from . import _values
from ._markers import ISOLATED, SPAWN
from ._options import Options

DEFAULT_TIMEOUT = 600.0


class SettingsError(Exception):
    """A test cannot run as it is marked."""


class Settings(NamedTuple):
    timeout: float = DEFAULT_TIMEOUT  # 0: none
    call_timeout: float = 0  # pytest-timeout's func_only: a limit on the body alone
    env: tuple[tuple[str, str | None], ...] = ()
    fresh: bool = False
    exitcode: int | None = None


_KEYWORDS: dict[str, Callable[[object], Any]] = {
    "timeout": _values.seconds,
    "env": _values.variables,
    "fresh": _values.flag,
    "exitcode": _values.exit_code,
}


def is_marked(item: pytest.Item, options: Options) -> bool:
    return any(
        mark.name in (ISOLATED, SPAWN) or mark.name in options.isolate_markers
        for mark in item.iter_markers()
    )


def settings_for(item: pytest.Item, options: Options) -> Settings:
    """Raises SettingsError, naming the test and the keyword."""
    try:
        if item.get_closest_marker(SPAWN):
            raise SettingsError("this version cannot run xla_spawn tests")
        keywords: dict[str, Any] = {}
        for mark in item.iter_markers(ISOLATED):
            keywords = _keywords(mark) | keywords
        if "timeout" not in keywords:
            keywords |= _timeouts(item, options)
    except SettingsError as error:
        raise SettingsError(f"{item.nodeid}: {error}") from None
    return Settings(**keywords)


def _keywords(mark: pytest.Mark) -> dict[str, Any]:
    if mark.args:
        raise SettingsError(f"{mark.name} takes keywords only, but got {mark.args[0]!r}")
    keywords = {}
    for name, value in mark.kwargs.items():
        if name not in _KEYWORDS:
            known = ", ".join(_KEYWORDS)
            raise SettingsError(f"{mark.name} has no keyword {name!r}; it takes {known}")
        if value is not None:  # None is how a computed keyword says "the default"
            keywords[name] = _parse(mark.name, name, value)
    return keywords


def _parse(marker: str, keyword: str, value: object) -> Any:
    try:
        return _KEYWORDS[keyword](value)
    except ValueError as error:
        raise SettingsError(f"{marker}({keyword}={value!r}): {error}") from None


def _timeouts(item: pytest.Item, options: Options) -> dict[str, float]:
    """The first of: pytest-timeout's marker, --xla-timeout, pytest-timeout's global setting."""
    plugin = item.config.pluginmanager.get_plugin("timeout")
    plugin = plugin or item.config.pluginmanager.get_plugin("pytest_timeout")
    everywhere = plugin.get_env_settings(item.config) if plugin else None
    func_only = bool(everywhere and everywhere.func_only)
    limit = None
    if mark := item.get_closest_marker("timeout"):
        limit = mark.args[0] if mark.args else mark.kwargs.get("timeout")
        func_only = mark.kwargs.get("func_only", func_only)
    if limit is None and options.timeout is None and everywhere:
        limit = everywhere.timeout

    timeouts = {} if options.timeout is None else {"timeout": options.timeout}
    if limit is not None:
        # pytest-timeout takes a negative limit as none.
        limit = 0 if isinstance(limit, int | float) and limit < 0 else limit
        limit = _parse("timeout", "timeout", limit)
        if func_only:
            timeouts["call_timeout"] = limit
            # The fixtures keep the usual allowance, on top of the body's.
            whole = timeouts.get("timeout", DEFAULT_TIMEOUT)
            timeouts["timeout"] = limit and whole and limit + whole
        else:
            timeouts["timeout"] = limit
    return timeouts
