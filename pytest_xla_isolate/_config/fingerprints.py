"""Any process: recognises a test's parameters in another interpreter.

An id such as ``test_it[dtype0]`` gives only a position, and the order of a set differs between
interpreters. So a test is also known by a digest of its values, in which addresses and the order
of sets and dicts do not count. Values are not sent themselves: most cannot be pickled, and
loading them could start a runtime.
"""

import contextlib
import enum
import functools
import hashlib
import os
import re
import types
from typing import Any

import pytest

from .._model.job import Fingerprint

_PRIMITIVE = (type(None), bool, int, float, complex, bytes)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|id='\d+'")
_MAX_DEPTH = 30
_MAX_PARTS = 20_000


class Fingerprints:
    """Takes them, and remembers those of values that several tests share."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Fingerprint]] = {}

    def of(self, item: pytest.Item) -> Fingerprint | None:
        """None for a test without parameters."""
        if hasattr(item, "callspec"):
            values = [each for _, each in sorted(item.callspec.params.items())]
        elif _is_generated(item):
            values = [getattr(item.obj, "__func__", item.obj)]  # type: ignore[attr-defined]
        else:
            return None
        exact, outline = zip(*map(self._of_value, values), strict=True) if values else ((), ())
        return _digest(*exact), _digest(*outline)

    def _of_value(self, value: object) -> Fingerprint:
        if type(value) in _PRIMITIVE:
            return (_digest(value if type(value) is not int else hex(value)),) * 2
        if id(value) not in self._known:
            both = _Walk(contents=True).digest(value), _Walk(contents=False).digest(value)
            self._known[id(value)] = value, both
        return self._known[id(value)][1]


def is_named_by_position(item: pytest.Item) -> bool:
    """Whether its id says nothing of some value but its place in a list."""
    if hasattr(item, "callspec"):
        return any(re.search(rf"{name}\d", item.callspec.id) for name in item.callspec.params)
    return _is_generated(item)


def family(item: pytest.Item) -> tuple[object, str]:
    """Equal for the tests that were made from one function."""
    name = getattr(item, "originalname", item.name)
    return item.parent, name if hasattr(item, "callspec") else re.sub(r"\d.*", "", name)


def _is_generated(item: pytest.Item) -> bool:
    """As absl and parameterized make them: numbered functions that hold their values."""
    if not (isinstance(item, pytest.Function) and re.search(r"\d", item.originalname)):
        return False
    code = getattr(item.obj, "__code__", None)
    return code is not None and code.co_name != item.originalname


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


class _Walk:
    """One value's digest. Without ``contents``, an array counts only by its shape and dtype."""

    def __init__(self, contents: bool) -> None:
        self._contents = contents
        self._seen = 0

    def digest(self, value: object, outer: tuple[int, ...] = ()) -> str:
        self._seen += 1
        kind = type(value).__qualname__
        if id(value) not in outer and len(outer) < _MAX_DEPTH and self._seen < _MAX_PARTS:
            with contextlib.suppress(Exception):  # a broken repr, say
                return _digest(kind, self._parts(value, (*outer, id(value))))
        return _digest(kind)

    def _parts(self, value: Any, outer: tuple[int, ...]) -> object:
        inner = functools.partial(self.digest, outer=outer)
        match value:
            case enum.Enum():
                return value.name
            case type() | types.ModuleType():
                return getattr(value, "__qualname__", value.__name__)
            case str() | bytes() | int() | float():
                return repr(value)
            case os.PathLike():
                return os.fspath(value)
            case list() | tuple():
                return [inner(each) for each in value]
            case set() | frozenset():
                return sorted(map(inner, value))
            case dict():
                return sorted(map(inner, value.items()))
            case functools.partial():
                return inner((value.func, value.args, value.keywords))
            case types.MethodType():
                return inner((value.__func__, value.__self__))
            case types.FunctionType():
                code = value.__code__
                held = value.__closure__, value.__defaults__, value.__kwdefaults__
                return (
                    code.co_name,
                    code.co_firstlineno,
                    code.co_names,
                    inner((code.co_consts, held)),
                )
            case types.CellType():
                return inner(value.cell_contents)
        if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
            return str(value.shape), str(value.dtype), self._contents and _contents_of(value)
        slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
        state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        if state := state | dict(getattr(value, "__dict__", {})):
            return inner(state)
        return _ADDRESS.sub("", repr(value))


def _contents_of(array: Any) -> str:
    if "cpu" not in str(getattr(array, "device", "cpu")).lower():
        return ""  # reading it would compute on the device
    with contextlib.suppress(Exception):
        if (plain := array.__array__()).dtype != object:
            return hashlib.blake2b(plain.tobytes()).hexdigest()
    return _ADDRESS.sub("", repr(array))
