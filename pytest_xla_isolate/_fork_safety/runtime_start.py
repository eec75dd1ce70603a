"""The pytest process: notes which line of the suite starts a runtime during the collection.

No framework tells of that moment, so the few functions that lead to it are wrapped until it has
come, or the collection is over. Tracing every line would slow each import, and displace coverage.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

from .. import _frameworks
from .._frameworks.base import Framework, when_imported
from .._frameworks.user_lines import user_line


class RuntimeStart:
    """The line that started a runtime, if it was seen."""

    def __init__(self) -> None:
        self.line: str | None = None
        self._is_watching = False
        self._wrapped: list[tuple[object, str, Any]] = []

    def watch(self) -> None:
        self._is_watching = True
        for framework in _frameworks.ALL:
            when_imported(framework.module, functools.partial(self._wrap, framework))

    def stop(self) -> None:
        self._is_watching = False
        while self._wrapped:
            module, name, wrapper = self._wrapped.pop()
            if getattr(module, name, None) is wrapper:
                setattr(module, name, vars(wrapper)["__wrapped__"])

    def _wrap(self, framework: Framework) -> None:
        module, names = framework.runtime_starters()
        for name in names if self._is_watching else ():
            if inspect.isroutine(real := getattr(module, name, None)):
                setattr(module, name, wrapper := self._noting(framework, real))
                self._wrapped.append((module, name, wrapper))

    def _noting(self, framework: Framework, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            may_start_it = self._is_watching and not framework.runtime_started()
            try:
                return real(*args, **kwargs)
            finally:
                if self._is_watching and framework.runtime_started():
                    self.line = _line_of_the_suite() if may_start_it else None
                    self.stop()

        return wrapper


def _line_of_the_suite() -> str | None:
    """Return the innermost line on the stack that is not in an installed library, such as Keras."""
    import sysconfig

    paths = sysconfig.get_paths()
    installed = ("<", paths["stdlib"], paths["purelib"], paths["platlib"], paths["scripts"])
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_ours = str(frame.f_globals.get("__name__")).startswith("pytest_xla_isolate.")
        if not (is_ours or frame.f_code.co_filename.startswith(installed)):
            return user_line(frame)
    return user_line(sys._getframe())
