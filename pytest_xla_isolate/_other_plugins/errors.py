"""Any process: makes an exception of a test's process again in the pytest process.

Plugins decide by it whether to rerun a test, so it has the classes, text, attributes and causes of
the real one. Its own class may not be loaded here, and many cannot be made from their arguments.
"""

import builtins
import contextlib
import functools
import types
from typing import Any

from .._model.events import Classes
from .._process import wire
from . import copies

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_TEXT = "_xla_isolate_text"


def classes_of(cls: type) -> Classes:
    return tuple((wire.text(base.__module__), base.__name__) for base in cls.__mro__)


def dump(error: BaseException) -> bytes:
    """Serialize the error with its causes and members, which refer to each other by position."""
    errors = [error]

    def position(other: BaseException | None) -> int | None:
        if other is None:
            return None
        if id(other) not in map(id, errors):
            errors.append(other)
        return [*map(id, errors)].index(id(other))

    described = []
    for current in errors:
        members = current.exceptions if isinstance(current, _GROUP) else ()
        links = (
            position(current.__cause__),
            position(current.__context__),
            [*map(position, members)],
        )
        described.append(
            (classes_of(type(current)), wire.text(current), _attributes(current), *links)
        )
    return copies.dump(described)


def _attributes(error: BaseException) -> dict[str, object]:
    """An error's attributes, also those that are slots or properties, such as ``errno``."""
    found: dict[str, object] = {}
    for name in dir(error):
        if name == "__suppress_context__" or not (name.startswith("__") or name == "exceptions"):
            with contextlib.suppress(Exception):
                value = getattr(error, name)
                if not isinstance(value, types.MethodType | types.BuiltinMethodType):
                    found[name] = value
    return found


def load(data: bytes) -> BaseException:
    described = copies.load(data)

    @functools.cache
    def make(index: int) -> BaseException:
        classes, text, _, _, _, members = described[index]
        return stand_in(classes, text, [*map(make, members)])

    for index, (_, _, attributes, cause, context, _) in enumerate(described):
        error = make(index)
        error.__cause__ = None if cause is None else make(cause)
        error.__context__ = None if context is None else make(context)
        for name, value in attributes.items():
            with contextlib.suppress(Exception):  # a property works it out from the others
                setattr(error, name, value)
    return make(0)


def stand_in(
    classes: Classes, text: str, members: list[BaseException] | None = None
) -> BaseException:
    """An exception with that name and text, and with each of those bases that is loaded here."""
    for first in range(len(classes)):
        with contextlib.suppress(Exception):  # a base may refuse to be made like this
            cls = _look_alike(classes, first)
            # Not through __init__, which may want arguments that we do not have.
            error: BaseException = cls.__new__(cls, *((text, members) if members else ()))
            error.args, vars(error)[_TEXT] = (text,), text
            return error
    return Exception(text)


@functools.cache
def _look_alike(classes: Classes, first: int) -> Any:
    found = (copies.loaded(*named) for named in classes[first:])
    bases = tuple(
        base for base in found if isinstance(base, type) and issubclass(base, BaseException)
    )
    module, name = classes[0]
    return type(name, bases, {"__module__": module, "__str__": lambda self: vars(self)[_TEXT]})
