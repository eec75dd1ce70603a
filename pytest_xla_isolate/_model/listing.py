"""What a file holds, as the process that imported it tells the pytest process.

Marks and parameters may hold anything, and the pytest process must import none of the suite or
its libraries. So only plain values are sent as they are, and of any other an outline.
"""

import contextlib
import io
import pickle
import signal
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import PosixPath, PurePosixPath
from typing import Any, Literal, NamedTuple

from .job import Fingerprint

_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    list,
    tuple,
    dict,
    set,
    frozenset,
    signal.Signals,
    PosixPath,
    PurePosixPath,
)
# Both sides have these modules, and so their classes and functions.
_SHARED = ("builtins", "copyreg", "enum", "pathlib", "pathlib._local", "signal")
_TOLD = ("__name__", "__qualname__", "__module__", "__doc__", "__file__")


class Outline(NamedTuple):
    """Of a value that is not plain."""

    description: str
    told: dict[str, str | None]  # attributes, with their values
    own: tuple[str, ...]  # the names in its ``__dict__``, for a function
    names: tuple[str, ...] | None  # of all its attributes, for a function or a class


class Node(NamedTuple):
    """A collector or an item."""

    name: str
    kind: str  # the name of its class
    role: Literal["module", "class", "collector", "function", "item"]
    marks: Sequence[Any]
    keywords: Sequence[str]
    extra_keywords: Sequence[str]
    attributes: dict[str, Any]  # that its stand-in is to have too
    children: Sequence["Node"] = ()
    error: str | None = None  # of its collection
    message: str | None = None  # of that error, if not its first line
    skip: tuple[str, int, str] | None = None
    fingerprint: Fingerprint | None = None


class Listing(NamedTuple):
    """One import of one file."""

    collectors: Sequence[Node]
    sections: Sequence[tuple[str, str]]  # what the import printed
    framework: str | None  # that it imported
    hazard: str | None  # why its process could not have been forked


def dump(listing: Listing, plain: Iterable[type]) -> bytes:
    """``plain``: more classes that both sides have."""
    file = io.BytesIO()
    _Pickler(file, {*_PLAIN, *plain, Listing, Node, Outline}).dump(listing)
    return file.getvalue()


def load(data: bytes, stand_in: Callable[[Outline], object]) -> Listing:
    listing: Listing = _Unpickler(data, stand_in).load()
    return listing


class _Pickler(pickle.Pickler):
    """Outlines what is not plain, each value once."""

    def __init__(self, file: io.BytesIO, plain: set[type]) -> None:
        super().__init__(file)
        self._plain = plain
        self._outlined: dict[int, object] = {}

    def persistent_id(self, value: Any) -> object:
        if type(value) in self._plain or self._is_shared(value):
            return None
        outline = None if id(value) in self._outlined else _outline(value)
        self._outlined[id(value)] = value
        return id(value), outline

    def _is_shared(self, value: Any) -> bool:
        if not issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
            return False
        module = sys.modules.get(value.__module__) if value.__module__ in _SHARED else None
        is_ours = any(value is each for each in self._plain)
        return is_ours or getattr(module, value.__name__, None) is value


class _Unpickler(pickle.Unpickler):
    """Makes one stand-in for each value that was outlined."""

    def __init__(self, data: bytes, stand_in: Callable[[Outline], object]) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_in = stand_in
        self._made: dict[int, object] = {}

    def persistent_load(self, key: tuple[int, Outline | None]) -> object:
        number, outline = key
        if outline is not None:
            self._made[number] = self._stand_in(outline)
        return self._made[number]


def _outline(value: Any) -> Outline:
    kind = type(value)
    if not issubclass(kind, type | types.FunctionType | types.MethodType | types.ModuleType):
        return Outline(f"<{kind.__module__}.{kind.__qualname__}>", {}, (), None)
    told = {}
    for name in _TOLD:
        with contextlib.suppress(AttributeError):
            if type(found := getattr(value, name)) in (str, type(None)):
                told[name] = found
    if issubclass(kind, types.ModuleType):
        return Outline(f"<module {told.get('__name__')}>", told, (), tuple(vars(value)))
    own = () if issubclass(kind, type) else tuple(value.__dict__)
    return Outline(f"<{told.get('__qualname__')}>", told, own, tuple(dir(value)))
