"""Any process: markers, ini values and hooks."""

from collections.abc import Callable
from typing import Any

import pytest


def make_mark(name: str, *args: object, **kwargs: object) -> pytest.Mark:
    """``pytest.mark.<name>`` warns of an unknown marker if it is read before we register it."""
    return pytest.Mark(name, args, kwargs, _ispytest=True)


def ini_value(config: pytest.Config, name: str) -> object:
    """``getini`` refuses a TOML number or list where a string is declared. We take both.

    None if it is not set.
    """
    try:
        value = config.getini(name)
    except (TypeError, pytest.UsageError):
        private: Any = config
        table = getattr(config, "_inicfg", None) or private.inicfg
        value = getattr(table[name], "value", table[name])
    return None if value == "" else value


def mute(config: pytest.Config, hook: str, which: Callable[[object], bool]) -> None:
    """pluggy can unregister a whole plugin, but not one of its hooks."""
    caller = getattr(config.hook, hook)
    for plugin in {id(impl.plugin): impl.plugin for impl in caller.get_hookimpls()}.values():
        if which(plugin):
            caller._remove_plugin(plugin)
