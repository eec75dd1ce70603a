"""Any process: a test's markers and the run's options, as one validated value per test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from .. import _role
from . import values
from .markers import ISOLATED, SPAWN
from .options import NO_XDIST_IN_A_POD, Options
from .timeouts import DEFAULT_TIMEOUT, inherited_timeouts
from .values import SettingsError

MAX_RANKS = 64  # on each host


class Settings(NamedTuple):
    marked: bool = True  # not isolated merely by --xla-isolate=all
    spawn: bool = False
    nprocs: int | None = None  # None: every device of the host
    devices: int | None = None
    timeout: float = DEFAULT_TIMEOUT  # 0: none
    call_timeout: float = 0  # pytest-timeout's func_only: a limit on the body alone
    env: tuple[tuple[str, str | None], ...] = ()
    fresh: bool = False
    scope: str = "function"
    idle_ok: bool = False
    memory_limit: int | None = None  # bytes
    exitcode: int | None = None
    resets_tpu: bool = False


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
    if keywords["spawn"] and options.pod and _role.is_an_xdist_worker(item.config):
        raise SettingsError(NO_XDIST_IN_A_POD)
    if "timeout" not in keywords:
        keywords |= inherited_timeouts(item, options.timeout)
    return Settings(marked=is_marked(item, options), **keywords)


def sharing_key(item: pytest.Item, settings: Settings) -> object:
    """Consecutive tests share their processes if this is equal, and not None."""
    if settings.scope == "function" or settings.exitcode is not None:
        return None
    node = item.getparent(pytest.Class if settings.scope == "class" else pytest.File)
    # Each test keeps its own deadline and proofs, so those need not be equal.
    return node and (node, settings._replace(timeout=0, call_timeout=0, idle_ok=False))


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
