"""Any process: the markers, and the one validated value that they and the options give a test."""

from collections.abc import Callable
from typing import Any

import pytest

from .._compat import make_mark
from .._model.settings import DEFAULT_TIMEOUT, Options, Settings
from . import state, values
from .options import NO_XDIST_IN_A_POD
from .values import SettingsError

ISOLATED = "xla_isolated"
SPAWN = "xla_spawn"
MAX_RANKS = 64  # on each host

_plugin_is_loaded = False


def note_that_the_plugin_is_loaded() -> None:
    global _plugin_is_loaded
    _plugin_is_loaded = True


class _PluginIsDisabled:
    """As a skipif condition, it makes an error of a test in any position that a marker can have."""

    def __bool__(self) -> bool:
        raise RuntimeError(
            "this test needs pytest-xla-isolate, which is disabled: add -p pytest_xla_isolate"
        )


class _Marker(pytest.MarkDecorator):
    """A marker that can be imported, and that notices if the plugin is not loaded."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def mark(self) -> pytest.Mark:  # type: ignore[override]
        if _plugin_is_loaded:
            return make_mark(self._name)
        return make_mark("skipif", _PluginIsDisabled(), reason="")


xla_isolated: pytest.MarkDecorator = _Marker(ISOLATED)
xla_spawn: pytest.MarkDecorator = _Marker(SPAWN)


_SHARED: dict[str, Callable[[object], Any]] = {
    "timeout": values.seconds,
    "env": values.variables,
    "fresh": values.flag,
    "memory_limit": values.size,
    "scope": values.one_of("function", "class", "module"),
    "idle_ok": values.flag,
}
_KEYWORDS = {
    ISOLATED: {
        **_SHARED,
        "devices": values.count,
        "exitcode": values.exit_code,
        "resets_tpu": values.flag,
    },
    SPAWN: {"nprocs": values.counts, **_SHARED},
}

# On each of the tests that a list of sizes was turned into.
CHOSEN_NPROCS = pytest.StashKey[int]()


def is_marked(item: pytest.Item, options: Options) -> bool:
    return any(
        mark.name in (ISOLATED, SPAWN) or mark.name in options.isolate_markers
        for mark in item.iter_markers()
    )


def settings_for(item: pytest.Item, options: Options) -> Settings:
    """Raises SettingsError, naming the keyword."""
    keywords = _merged(item)
    if isinstance(keywords.get("nprocs"), tuple):
        raise SettingsError("a list for nprocs works only on a Python test, as it is collected")
    for name, most in {
        "nprocs": MAX_RANKS * max(len(options.pod), 1),
        "devices": MAX_RANKS,
    }.items():
        if keywords.get(name, 0) > most:
            raise SettingsError(f"{name}={keywords[name]} is past the limit of {most}")
    if keywords["spawn"] and options.pod and state.is_an_xdist_worker(item.config):
        raise SettingsError(NO_XDIST_IN_A_POD)
    if "timeout" not in keywords:
        keywords |= _inherited_timeouts(item, options.timeout)
    return Settings(marked=is_marked(item, options), **keywords)


def listed_nprocs(item: pytest.Item) -> tuple[int, ...]:
    try:
        nprocs = _merged(item).get("nprocs")
    except SettingsError:
        return ()  # the test will fail with it
    return nprocs if isinstance(nprocs, tuple) else ()


def _merged(item: pytest.Item) -> dict[str, Any]:
    """The closest marker decides the kind, and each keyword comes from the closest that has it."""
    # pytest lists a pytest.param's marks after the function's, but they are the more specific.
    of_param = item.callspec.marks if hasattr(item, "callspec") else []
    marks = [mark for mark in (*of_param, *item.iter_markers()) if mark.name in _KEYWORDS]
    kind = marks[0].name if marks else ISOLATED
    keywords: dict[str, Any] = {}
    for mark in marks:
        keywords = _keywords(mark) | keywords
    if CHOSEN_NPROCS in item.stash:
        keywords["nprocs"] = item.stash[CHOSEN_NPROCS]
    own = {name: value for name, value in keywords.items() if name in _KEYWORDS[kind]}
    return own | {"spawn": kind == SPAWN}


def _keywords(mark: pytest.Mark) -> dict[str, Any]:
    parsers, given = _KEYWORDS[mark.name], dict(mark.kwargs)
    if mark.name == SPAWN and len(mark.args) == 1 and "nprocs" not in given:
        given["nprocs"] = mark.args[0]
    elif mark.args:
        takes = "nprocs once, and then keywords" if mark.name == SPAWN else "keywords only"
        raise SettingsError(f"{mark.name} takes {takes}, but got {mark.args[-1]!r}")
    keywords = {}
    for name, value in given.items():
        if name not in parsers:
            known = ", ".join(parsers)
            raise SettingsError(f"{mark.name} has no keyword {name!r}; it takes {known}")
        if value is not None:  # None is how a computed keyword says "the default"
            keywords[name] = values.parse_keyword(mark.name, name, value, parsers[name])
    return keywords


def _inherited_timeouts(item: pytest.Item, option: float | None) -> dict[str, float]:
    """The first of: pytest-timeout's marker, --xla-timeout, pytest-timeout's global setting."""
    manager = item.config.pluginmanager
    plugin = manager.get_plugin("timeout") or manager.get_plugin("pytest_timeout")
    everywhere = plugin.get_env_settings(item.config) if plugin else None
    func_only = bool(everywhere and everywhere.func_only)
    limit = None
    if mark := item.get_closest_marker("timeout"):
        limit = mark.args[0] if mark.args else mark.kwargs.get("timeout")
        func_only = mark.kwargs.get("func_only", func_only)
    if limit is None and option is None and everywhere:
        limit = everywhere.timeout

    usual = DEFAULT_TIMEOUT if option is None else option
    if limit is None:
        return {"timeout": usual}
    # pytest-timeout takes a negative limit as none.
    limit = 0 if isinstance(limit, int | float) and limit < 0 else limit
    seconds: float = values.parse_keyword("timeout", "timeout", limit, values.seconds)
    if not func_only:
        return {"timeout": seconds}
    # The fixtures keep the usual allowance, on top of the body's.
    return {"call_timeout": seconds, "timeout": seconds and usual and seconds + usual}
