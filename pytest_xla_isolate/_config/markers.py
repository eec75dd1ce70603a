"""Any process: the markers, and the one validated value that they and the options give a test."""

import contextlib
import math
import re
from collections.abc import Iterable
from typing import Any

import pytest

from .. import _frameworks
from .._compat import make_mark, raw_ini_value
from .._model.settings import DEFAULT_TIMEOUT, Environment, Options, Part, Settings
from . import keywords, state, values
from .options import NO_XDIST_IN_A_POD
from .values import SettingsError

ISOLATED = "xla_isolated"
SPAWN = "xla_spawn"
MAX_RANKS = 64  # on each host
_OF_A_COLLECTION = ("timeout", "fresh", "devices", "memory_limit")

_plugin_is_loaded = False


def note_that_the_plugin_is_loaded() -> None:
    global _plugin_is_loaded
    _plugin_is_loaded = True


class _PluginIsDisabled:
    """A skipif condition that raises, so a marked test is an error where the plugin is disabled."""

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


_KEYWORDS = {ISOLATED: keywords.OF_ISOLATED, SPAWN: keywords.OF_SPAWN}
# On each of the tests that a list was turned into: its own value, by keyword.
CHOSEN = pytest.StashKey[dict[str, Any]]()
COPIED_FROM = pytest.StashKey[str]()  # on the same: the name that pytest gave the test


def is_marked(item: pytest.Item, options: Options) -> bool:
    """Whether a test has one of our markers, or a rule matches it."""
    return _ruled(item) is not None or _has_a_marker(item, options)


def _has_a_marker(item: pytest.Item, options: Options) -> bool:
    return any(
        mark.name in (ISOLATED, SPAWN) or mark.name in options.isolate_markers
        for mark in item.iter_markers()
    )


def settings_for(item: pytest.Item, options: Options) -> Settings:
    """A test's settings. Raises SettingsError, naming the keyword."""
    given = merged_keywords(item)
    for name, value in given.items():
        if isinstance(value, list):
            raise SettingsError(
                f"a list for {name} works only on a Python test, as it is collected"
            )
    limits = {"nprocs": MAX_RANKS * max(len(options.pod), 1), "devices": MAX_RANKS}
    for name, most in limits.items():
        if given.get(name, 0) > most:
            raise SettingsError(f"{name}={given[name]} is past the limit of {most}")
    if given["spawn"] and options.pod and state.is_an_xdist_worker(item.config):
        raise SettingsError(NO_XDIST_IN_A_POD)
    if "args" in given and not given.get("script") and options.isolate in ("marked", "all"):
        raise SettingsError("a rule's args need script = true, or --xla-isolate=shared or imports")
    if given.get("scope") == "session" and options.isolate == "imports":
        raise SettingsError(
            "scope='session' shares a process among files, and --xla-isolate=imports keeps each"
            " file apart. Use --xla-isolate=shared, or scope='module'."
        )
    if "timeout" not in given:
        given |= _inherited_timeouts(item, options.timeout)
    if options.isolate != "shared":
        return Settings(marked=is_marked(item, options), **given)
    has_a_marker = _has_a_marker(item, options)
    given.setdefault("scope", "function" if has_a_marker else "session")
    return Settings(marked=has_a_marker or given.get("idle_ok") is False, **given)


def settings_for_the_collection(session: pytest.Session, part: Part) -> Settings:
    """The settings of the process that collects that part, chosen to suit most of its tests too."""
    rules = session.config.stash.get(state.RULES, None)
    given = rules.keywords_for_all() if rules else {}
    kept = {name: given[name] for name in _OF_A_COLLECTION if name in given}
    timeouts = _inherited_timeouts(session, session.config.stash[state.OPTIONS].timeout)
    return Settings(scope="session", env=part[0], args=part[1], **timeouts | kept)


def parts_of(given: dict[str, Any]) -> list[Part]:
    """The parts of the run that a file belongs to, if the rules give it these keywords."""
    env, has_ranks = given.get("env", ()), bool(given.keys() & keywords.MEAN_SPAWN)
    if given.get("script"):  # which is not imported
        return [((), None, False)]
    return [(one, given.get("args"), has_ranks) for one in values.each(env)]


def settings_for_an_import(file: pytest.Collector, env: Environment) -> Settings:
    """The settings of the process that lists the file's tests."""
    options, given = file.config.stash[state.OPTIONS], _ruled(file) or {}
    kept = {name: given[name] for name in ("timeout", "fresh", "args", "devices") if name in given}
    return Settings(env=env, **_inherited_timeouts(file, options.timeout) | kept)


def environments_of(file: pytest.Collector) -> list[Environment]:
    """The environments that rules give the file as a whole."""
    return values.each((_ruled(file) or {}).get("env", ()))


def merged_keywords(item: pytest.Item | pytest.Collector) -> dict[str, Any]:
    """A node's keywords, each from the closest marker that has it, or else from the rules.

    Raises SettingsError.
    """
    # pytest lists a pytest.param's marks after the function's, but they are the more specific.
    of_param = item.callspec.marks if hasattr(item, "callspec") else []
    marks = [mark for mark in (*of_param, *item.iter_markers()) if mark.name in _KEYWORDS]
    given = dict(_ruled(item) or {})
    kind = marks[0].name if marks else SPAWN if given.keys() & keywords.MEAN_SPAWN else ISOLATED
    for mark in reversed(marks):
        given |= _keywords(mark)
    given |= item.stash.get(CHOSEN, {})
    if kind == SPAWN and not keywords.ranks_take_devices(given):
        if any(mark.name == SPAWN and mark.kwargs.get("devices") for mark in marks):
            able = next(
                framework.module for framework in _frameworks.ALL if framework.rank_is_a_process
            )
            raise SettingsError(f"{SPAWN} has no keyword 'devices' without framework={able!r}")
        given.pop("devices", None)  # a wider marker's, for its isolated tests
    known = _KEYWORDS[kind] | keywords.OF_RULES_ALONE
    return {name: value for name, value in given.items() if name in known} | {
        "spawn": kind == SPAWN
    }


def known_marks(config: pytest.Config, items: Iterable[pytest.Item] = ()) -> set[str]:
    """The names of the registered markers, and of those on these tests."""
    registered = {re.split(r"[:(]", line)[0].strip() for line in config.getini("markers")}
    return registered | {mark.name for item in items for mark in item.iter_markers()}


def names_in_file(node: pytest.Item | pytest.Collector) -> tuple[str, ...]:
    """The names that lead to a node in its file. Unlike its id, they do not depend on any path."""
    containers = pytest.Session | pytest.Directory | pytest.File
    return tuple(
        str(ancestor.name) for ancestor in node.listchain() if not isinstance(ancestor, containers)
    )


def original_names(item: pytest.Item) -> tuple[str, ...]:
    """The test's ``names_in_file``, before a list of ``nprocs`` or ``env`` renamed it."""
    *parents, name = names_in_file(item)
    return (*parents, item.stash.get(COPIED_FROM, name))


def names_for_rules(node: pytest.Item | pytest.Collector) -> set[tuple[str, ...]]:
    """The names that rules match. A copy for one value of a list also has its original's name."""
    names = names_in_file(node)
    return {names, (*names[:-1], node.stash[COPIED_FROM])} if COPIED_FROM in node.stash else {names}


def _ruled(node: pytest.Item | pytest.Collector) -> dict[str, Any] | None:
    rules = node.config.stash.get(state.RULES, None)
    item = node if isinstance(node, pytest.Item) else None
    return rules.keywords_for(node.path, *names_for_rules(node), item=item) if rules else None


def _keywords(mark: pytest.Mark) -> dict[str, Any]:
    parsers, given = _KEYWORDS[mark.name], dict(mark.kwargs)
    if mark.name == SPAWN and len(mark.args) == 1 and "nprocs" not in given:
        given["nprocs"] = mark.args[0]
    elif mark.args:
        takes = "nprocs once, and then keywords" if mark.name == SPAWN else "keywords only"
        raise SettingsError(f"{mark.name} takes {takes}, but got {mark.args[-1]!r}")
    parsed = {}
    for name, value in given.items():
        if name not in parsers:
            known = ", ".join(parsers)
            raise SettingsError(f"{mark.name} has no keyword {name!r}; it takes {known}")
        if value is not None:  # None is how a computed keyword says "the default"
            parsed[name] = values.parse_keyword(mark.name, name, value, parsers[name])
    return parsed


def _inherited_timeouts(
    item: pytest.Item | pytest.Collector, option: float | None
) -> dict[str, Any]:
    """The deadlines of a test that has no ``timeout`` of its own.

    The first of these holds: pytest-timeout's marker, --xla-timeout, pytest-timeout's setting.
    """
    manager = item.config.pluginmanager
    plugin = manager.get_plugin("timeout") or manager.get_plugin("pytest_timeout")
    everywhere = plugin.get_env_settings(item.config) if plugin else None
    func_only = bool(everywhere and everywhere.func_only)
    limit = None
    if mark := item.get_closest_marker("timeout"):
        limit = mark.args[0] if mark.args else mark.kwargs.get("timeout")
        func_only = func_only if (own := mark.kwargs.get("func_only")) is None else own
    if limit is None and option is None and everywhere:
        limit = everywhere.timeout
        if limit is None:  # pytest-timeout 2.5 drops a 0
            limit = 0 if str(raw_ini_value(item.config, "timeout")) in ("0", "0.0") else None

    usual = DEFAULT_TIMEOUT if option is None else option
    if limit is None:
        return {"timeout": usual}
    with contextlib.suppress(TypeError, ValueError):  # pytest-timeout takes these as no limit
        limit = 0 if float(limit) < 0 or float(limit) == math.inf else limit
    seconds: float = values.parse_keyword("timeout", "timeout", limit, values.seconds)
    if not func_only:
        return {"timeout": seconds}
    # The fixtures keep the usual allowance, on top of the body's.
    return {"call_timeout": seconds, "timeout": seconds and usual and seconds + usual}
