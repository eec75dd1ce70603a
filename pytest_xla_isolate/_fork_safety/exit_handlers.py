"""Any process: the exit handlers that the user's own code has registered.

A fork drops the handlers that it inherits, or the first test to exit would clean up for all. A
library's only clean up, but the user's may check what the test has left.
"""

import atexit
import functools
import inspect
import os
import weakref
from typing import Any

from .. import _frameworks
from .._model.libraries import is_installed

_LIBRARIES = {
    "pytest_xla_isolate",
    *(name for framework in _frameworks.ALL for name in framework.packages),
}
_PYTHONS_OWN = (os.path.dirname(inspect.__file__) + os.sep, "<")  # or code that has no file


class _Spy(list[object]):
    """Collects the exit handlers. atexit lists none, but ``unregister`` compares each with this."""

    def __eq__(self, handler: object) -> bool:
        self.append(handler)
        return False


def users_exit_handlers() -> dict[object, str]:
    atexit.unregister(spy := _Spy())  # type: ignore[arg-type]
    finalizers = vars(weakref.finalize)["_registry"].copy().values()
    handlers = [*spy, *(finalizer.func for finalizer in finalizers if finalizer.atexit)]
    return {
        ("exit handler", id(handler)): f"registered the exit handler {name}"
        for handler in handlers
        if (name := _name_if_the_users(handler))
    }


def _name_if_the_users(handler: Any) -> str | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if inspect.isbuiltin(handler):
        return handler.__name__ if handler.__module__ in ("builtins", "posix", "sys") else None
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    if (code := getattr(function, "__code__", None)) is None:
        return None
    file, package = code.co_filename, str(function.__module__).partition(".")[0]
    is_a_librarys = is_installed(file) or file.startswith(_PYTHONS_OWN)
    return None if is_a_librarys or package in _LIBRARIES else str(code.co_name)
