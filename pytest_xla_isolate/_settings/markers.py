"""Any process: the markers, as names to import."""

import pytest

from .._compat import make_mark

ISOLATED = "xla_isolated"
SPAWN = "xla_spawn"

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
    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def mark(self) -> pytest.Mark:  # type: ignore[override]
        if _plugin_is_loaded:
            return make_mark(self._name)
        return make_mark("skipif", _PluginIsDisabled(), reason="")


xla_isolated: pytest.MarkDecorator = _Marker(ISOLATED)
xla_spawn: pytest.MarkDecorator = _Marker(SPAWN)
