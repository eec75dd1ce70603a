"""A test's process: counts the computations that JAX runs, and its copies to and from a device.

JAX announces only its compiles. Everything else is seen through private names, which a release may
drop. The count is then known to be incomplete.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


class WorkCounter:
    """Counts the work of one process. Make it after JAX's import."""

    def __init__(self) -> None:
        self.count = 0
        self.is_complete = True
        try:
            self._watch_python()
            self._watch_cached_calls()
        except (AttributeError, KeyError, TypeError):
            self.is_complete = False

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            self.count += 1
            return function(*arguments, **keywords)

        return counted

    def _watch_python(self) -> None:
        executable = sys.modules["jax._src.interpreters.pxla"].ExecuteReplicated
        executable.__call__ = self._counted(executable.__call__)
        client = sys.modules["jax._src.lib"].xla_client
        client.batched_device_put = self._counted(client.batched_device_put)
        array = sys.modules["jax._src.array"].ArrayImpl
        array._value = property(self._counted(array._value.fget))

    def _watch_cached_calls(self) -> None:
        """Cached calls reach Python only in one hook. Ours replaces JAX's, and calls it too."""
        theirs = sys.modules["jax._src.api"]._post_hook_state

        def after_a_call(*arguments: Any) -> None:
            __tracebackhide__ = True
            self.count += 1
            if hook := theirs.value:
                hook(*arguments)

        # As JAX's own hook does, ours takes the frames that are not the user's out of an error.
        filtered = sys.modules["jax._src.traceback_util"].api_boundary(after_a_call)
        ours = type(theirs)("xla_isolate_post_hook", filtered, include_in_jit_key=False)
        sys.modules["jax._src.lib"].jax_jit.set_post_hook_state(ours)
