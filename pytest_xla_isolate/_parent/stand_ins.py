"""The pytest process: look-alikes of the exceptions and warnings raised in a test's process."""

import functools
import sys
from collections.abc import Sequence


def stand_in(classes: Sequence[tuple[str, str]], message: str) -> BaseException:
    """It has the original's name and text, and its nearest base that is imported here."""
    return _build(_look_alike(tuple(classes)), message)


def _build(cls: type[BaseException], message: str) -> BaseException:
    error = cls.__new__(cls)  # __init__ may want arguments that we do not have
    error.args = (message,)
    return error


@functools.cache
def _look_alike(classes: tuple[tuple[str, str], ...]) -> type[BaseException]:
    (module, name), *_ = classes
    for base_module, base_name in classes:
        # Through the module's dict: a lazy attribute could import a framework.
        base = getattr(sys.modules.get(base_module), "__dict__", {}).get(base_name)
        if not isinstance(base, type) or not issubclass(base, BaseException):
            continue
        try:
            cls = type(name, (base,), {"__module__": module, "__str__": _text})
            _build(cls, "")
        except Exception:
            continue  # it cannot be built without its own arguments
        return cls
    return Exception


def _text(self: BaseException) -> str:
    return str(self.args[0])
