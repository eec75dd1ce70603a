"""Run each PyTorch/XLA test in its own process, with crashes and hangs as failures.

PYTEST_DONT_REWRITE: a fresh interpreter imports this package before pytest starts.
"""

from . import _compat

_compat.exempt_from_rewriting(__name__)

from ._budget import xla_budget
from ._config.markers import xla_isolated, xla_spawn
from ._config.prefork import xla_prefork
from ._devices.discovery import host
from ._errors import CollectiveError, ProcessCrashed, ProcessHung, RankLeft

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
