"""Any process: counts how often ``torch.compile`` traces a function.

There are two tracers. Dynamo traces Python when none of its guards hold. Behind it, torch_xla
traces Dynamo's graph again when an input's sharding or a dynamic size changes, and tells nobody.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

from ..base import Spend, when_imported

__tracebackhide__ = True

_DYNAMO = "torch._dynamo.convert_frame"
_BRIDGE = "torch_xla._dynamo.dynamo_bridge"
_EXPLAINERS = ("get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason")


class Traces:
    """Counts the traces of both tracers, and imports neither. Make one for each process."""

    def __init__(self) -> None:
        self.count: int | None = 0  # None if this release has other names
        self.spend: Spend | None = None
        self._reason = ""
        when_imported(_DYNAMO, self._watch_dynamo)
        when_imported(_BRIDGE, lambda: self._wrap(_BRIDGE, "extract_graph_helper", self._extract))

    def _watch_dynamo(self) -> None:
        self._wrap(_DYNAMO, "_compile", self._compile)
        for name in _EXPLAINERS:
            if hasattr(sys.modules[_DYNAMO], name):
                self._wrap(_DYNAMO, name, self._explain)

    def _wrap(self, module: str, name: str, wrapper: Callable[..., Any]) -> None:
        if original := getattr(sys.modules[module], name, None):
            setattr(sys.modules[module], name, functools.partial(wrapper, original))
        else:
            self.count = None

    def _note(self, function: str, reason: str) -> None:
        if self.count is not None:
            self.count += 1
        if self.spend:
            self.spend("traces", 1, function, reason)

    def _compile(self, trace: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        self._reason = ""
        try:
            return trace(code, *args, **kwargs)
        finally:
            self._note(code.co_name, self._reason)

    def _explain(self, explain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reasons = explain(*args, **kwargs)
        if reasons:
            guard = re.sub(r"^[\d/!_]+: |\s+# .*", "", str(reasons[0]))  # its number, and comments
            self._reason = f"this guard failed: {guard}"
        return reasons

    def _extract(self, extract: Callable[..., Any], graph: Any, known: dict[Any, Any]) -> Any:
        """Count a trace by torch_xla, except the first of a graph, which counts as Dynamo's.

        ``known`` has an entry for each set of dynamic sizes that has been traced.
        """
        before = len(known)
        result = extract(graph, known)
        if before:
            changed = "a dynamic size or number" if len(known) > before else "an input's sharding"
            self._note(_running_function(), f"{changed} changed")
        return result


def _running_function() -> str:
    rewritten = sys.modules["torch._dynamo.utils"].orig_code_map
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((code.co_name for code in codes if code in rewritten), "a backward pass")
