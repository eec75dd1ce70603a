"""Any process: counts how often ``jax.jit`` traces a function that is not JAX's own.

JAX's public event for this also fires when the trace was cached, and never under ``jax.grad``. So
we listen where its own tests do. In a release without that place, the count is unknown.
"""

import contextlib
import gc
import re
import sys
import weakref
from types import FunctionType
from typing import Any

from .base import NEW_FUNCTION, Spend


class TraceCounter:
    """Counts the traces of one process. Make it after JAX's import."""

    def __init__(self) -> None:
        self.count: int | None = None
        self.spend: Spend | None = None
        self._last: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._sources: set[str] = set()
        tracer: Any = sys.modules["jax._src.interpreters.partial_eval"]
        self._tracer = tracer
        if _announces_traces(tracer):
            self._theirs, tracer.test_event = tracer.test_event, self._hear
            self.count = 0

    def _hear(self, event: str, *arguments: Any) -> None:
        self._theirs(event, *arguments)
        if event != "trace_to_jaxpr":
            return
        caller = sys._getframe(1).f_locals
        about = caller["debug_info"]
        is_users = sys.modules["jax._src.source_info_util"].is_user_filename
        if about.traced_for == "jit" and is_users(about.func_filename or ""):
            self.count = (self.count or 0) + 1
            reason = ""
            with contextlib.suppress(Exception):  # it compares the user's static arguments
                reason = self._reason(caller["fun"], caller["in_avals"], about)
            if self.spend:
                self.spend("traces", 1, about.func_name, reason)

    def _reason(self, function: Any, inputs: Any, about: Any) -> str:
        key: Any = sys.modules["jax._src.config"].trace_context(), (inputs, about), {}
        earlier, self._last[function] = self._last.get(function), key
        if earlier and not self.spend:  # comparing is slow, and only a budget shows the reason
            return ""
        if earlier:
            reason = self._tracer.diff_tracing_cache_keys(key, earlier)[-1]
            return re.sub(r"<class '[\w.]+'> with pytree metadata (?=Static)|\* ", "", reason)
        is_known = about.func_src_info in self._sources
        self._sources.add(about.func_src_info)
        return NEW_FUNCTION if is_known else ""


def _announces_traces(tracer: Any) -> bool:
    """Whether jit traces in a function that calls ``test_event``, with the names that we read."""
    held = gc.get_referents(getattr(tracer, "trace_to_jaxpr", None))  # by its cache
    return hasattr(tracer, "diff_tracing_cache_keys") and any(
        "test_event" in code.co_names
        and {"fun", "in_avals", "debug_info"} <= {*code.co_varnames, *code.co_cellvars}
        for code in (item.__code__ for item in held if isinstance(item, FunctionType))
    )
