"""Any process: the deadlines of a test that has no ``timeout=`` of its own."""

import pytest

from . import values

DEFAULT_TIMEOUT = 600.0


def inherited_timeouts(item: pytest.Item, option: float | None) -> dict[str, float]:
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
