"""Run each PyTorch/XLA test in its own process, with crashes and hangs as failures.

PYTEST_DONT_REWRITE: a fresh interpreter imports this package before pytest starts.
"""

import importlib
from typing import TYPE_CHECKING

from . import _compat

_compat.exempt_from_rewriting(__name__)

from ._config.markers import xla_isolated, xla_spawn
from ._devices.discovery import host
from ._errors import CollectiveError, ProcessCrashed, ProcessHung, RankLeft

if TYPE_CHECKING:
    from ._budget import xla_budget
    from ._config.prefork import xla_prefork
else:
    # Every pytest run imports this package, and few need these.
    _LATER = {"xla_budget": "._budget", "xla_prefork": "._config.prefork"}

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LATER[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATER]


__all__ = [
    "CollectiveError",
    "ProcessCrashed",
    "ProcessHung",
    "RankLeft",
    "host",
    "xla_budget",
    "xla_isolated",
    "xla_prefork",
    "xla_spawn",
]

pytest_plugins = ["pytest_xla_isolate._plugin"]
