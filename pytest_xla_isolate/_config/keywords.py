"""Any process: the keywords that markers and rules take, each with its parser."""

from collections.abc import Callable
from typing import Any

from .. import _frameworks
from . import values

_SHARED: dict[str, Callable[[object], Any]] = {
    "timeout": values.seconds,
    "env": values.environments,
    "fresh": values.flag,
    "memory_limit": values.size,
    "scope": values.one_of("function", "class", "module", "session"),
    "idle_ok": values.flag,
}
OF_ISOLATED = {
    **_SHARED,
    "devices": values.count,
    "exitcode": values.exit_code,
    "resets_tpu": values.flag,
}
OF_SPAWN = {
    "nprocs": values.counts,
    **_SHARED,
    "framework": values.one_of(*(framework.module for framework in _frameworks.ALL)),
    "devices": values.count,
}
OF_RULES_ALONE: dict[str, Callable[[object], Any]] = {
    "script": values.flag,
    "args": values.arguments,
}
MEAN_SPAWN = OF_SPAWN.keys() - OF_ISOLATED.keys()  # in a rule


def ranks_take_devices(given: dict[str, Any]) -> bool:
    """Whether, with these keywords, a rank is a process that may have several devices."""
    return _frameworks.of_ranks(given.get("framework")).rank_is_a_process
