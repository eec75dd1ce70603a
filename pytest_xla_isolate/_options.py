"""Any process: the command line and the ini file, as one validated value per run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from . import _compat, _values


class Options(NamedTuple):
    isolate: str = "marked"
    isolate_markers: tuple[str, ...] = ()
    start: str = "auto"
    timeout: float | None = None


class _Option(NamedTuple):
    parse: Callable[[object], Any]
    metavar: str | None  # None: in the ini file only
    help: str


_OPTIONS = {
    "isolate": _Option(
        _values.one_of("marked", "all", "off"),
        "marked|all|off",
        "Which tests get a process of their own (default: marked)",
    ),
    "isolate_markers": _Option(
        _values.marker_names, None, "Existing markers that count as xla_isolated"
    ),
    "start": _Option(
        _values.one_of("auto", "fork", "fresh"),
        "auto|fork|fresh",
        "Fork a template, or start a new interpreter (default: auto, fork when that is safe)",
    ),
    "timeout": _Option(
        _values.seconds, "SECONDS", "Deadline of an isolated test; 0 for none (default: 600)"
    ),
}

OPTIONS = pytest.StashKey[Options]()


def _flag(name: str) -> str:
    return "--xla-" + name.replace("_", "-")


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("xla-isolate", "process isolation for XLA tests")
    for name, option in _OPTIONS.items():
        parser.addini(f"xla_{name}", option.help, default="")
        if option.metavar:
            group.addoption(_flag(name), metavar=option.metavar, help=option.help)


def read(config: pytest.Config) -> Options:
    values = {}
    for name, option in _OPTIONS.items():
        source, value = _flag(name), config.getoption(f"xla_{name}", None)
        if value is None:
            source, value = f"xla_{name}", _compat.ini_value(config, f"xla_{name}")
            if value == "":
                continue
        try:
            values[name] = option.parse(value)
        except ValueError as error:
            raise pytest.UsageError(f"{source}={value!r}: {error}") from None
    return Options(**values)
