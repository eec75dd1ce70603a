"""Any process: the markers, as names to import."""

from ._compat import mark_decorator

ISOLATED = "xla_isolated"
SPAWN = "xla_spawn"

xla_isolated = mark_decorator(ISOLATED)
xla_spawn = mark_decorator(SPAWN)
