"""Any process: recognises a test's parameters in another interpreter.

An id such as ``test_it[dtype0]`` gives only a position, and the order of a set differs between
interpreters. So a test is also known by a digest of its values, in which addresses and the order
of sets and dicts do not count. Values are not sent themselves: most cannot be pickled, and
loading them could start a runtime.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import logging
import marshal
import os
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from .._model.cases import Cases, Drawn, Fingerprint, Names, function_of

_PRIMITIVE = (type(None), bool, int, float, complex, str, bytes)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|id='\d+'")
_OF_A_MOCK = ("name", "return_value", "side_effect")
_MAX_DRAWN = 100
_MAX_DEPTH = 30
_MAX_PARTS = 200_000


class Fingerprints:
    """Takes tests' fingerprints, and remembers those of values that several tests share."""

    def __init__(self) -> None:
        self._exact, self._outline = _Digests(contents=True), _Digests(contents=False)

    def of(self, item: pytest.Item) -> Fingerprint | None:
        """The test's fingerprint, or None for a test without parameters."""
        if hasattr(item, "callspec"):
            values = [param for _, param in sorted(item.callspec.params.items())]
        elif _is_generated(item):
            values = [getattr(item.obj, "__func__", item.obj)]  # type: ignore[attr-defined]
        else:
            return None
        return self._exact.of(values), self._outline.of(values)


def as_drawn(items: Iterable[pytest.Item]) -> dict[pytest.Item, Drawn]:
    """Each test's place in its function and its plain parameters.

    An import that draws other parameters at random finds the test by that place.
    """
    families: dict[object, list[pytest.Item]] = {}
    for item in items:
        if hasattr(item, "callspec"):
            families.setdefault(family(item), []).append(item)
    found = {}
    for members in families.values():
        # A list of nprocs or env makes several tests of one set of parameters.
        places = {key: n for n, key in enumerate(sorted({*map(place, members)}))}
        for item in members:
            params = vars(item)["callspec"].params
            if all(map(_is_plain, params.values())):
                found[item] = places[place(item)], len(places), marshal.dumps(params)
    return found


def cases_of(
    items: Iterable[pytest.Item],
    names_of: Callable[[pytest.Item], Names],
    values_of: Callable[[pytest.Item], Fingerprint | None],
) -> dict[Names, Cases]:
    """The cases of each parametrized function, among the tests of one file."""
    found: dict[Names, Cases] = {}
    for item in sorted((item for item in items if hasattr(item, "callspec")), key=place):
        names, values = names_of(item), values_of(item)
        found.setdefault(function_of(names), {})[names[-1]] = values[0] if values else None
    return found


def place(item: pytest.Item) -> tuple[tuple[str, int], ...]:
    """A key that orders the tests of one function, whatever their values."""
    return tuple(sorted(vars(item)["callspec"].indices.items()))


def _is_plain(value: object, depth: int = 3) -> bool:
    if type(value) in (list, tuple, dict) and depth and len(value) <= _MAX_DRAWN:  # type: ignore[arg-type]
        parts: Any = value.items() if isinstance(value, dict) else value
        return all(_is_plain(part, depth - 1) for part in parts)
    return type(value) in _PRIMITIVE


def is_named_by_position(item: pytest.Item) -> bool:
    """Whether its id says nothing of some value but its place in a list."""
    if hasattr(item, "callspec"):
        params = item.callspec.params
        # Functions and classes are known by their names, which are numbered if they are equal.
        named = [param for param in params.values() if isinstance(param, type | types.FunctionType)]
        names = [*params, *(param.__name__ for param in named)]
        return any(re.search(rf"{re.escape(name)}_?\d", item.callspec.id) for name in names)
    return _is_generated(item)


def has_a_list_of_ids(item: pytest.Item) -> bool:
    """Whether its ids are given as a list, which pairs them with the values by position."""
    marks = item.iter_markers("parametrize")
    return any(isinstance(mark.kwargs.get("ids"), list | tuple) for mark in marks)


def family(item: pytest.Item) -> tuple[object, str]:
    """A key that is equal for the tests that were made from one function."""
    name = getattr(item, "originalname", item.name)
    return item.parent, name if hasattr(item, "callspec") else re.sub(r"\d.*", "", name)


def _is_generated(item: pytest.Item) -> bool:
    """Whether it is a numbered function that holds its values, as absl and parameterized make."""
    if not (isinstance(item, pytest.Function) and re.search(r"\d", item.originalname)):
        return False
    function = inspect.unwrap(getattr(item.obj, "__func__", item.obj))
    name = getattr(getattr(function, "__code__", None), "co_name", "")
    return bool(name) and name != item.originalname and item.originalname.startswith(name)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


class _Digests:
    """Digests of values. Without ``contents``, an array counts only by its shape and dtype."""

    def __init__(self, contents: bool) -> None:
        self._contents = contents
        self._known: dict[int, tuple[object, str]] = {}
        self._seen = self._cuts = 0

    def of(self, values: list[object]) -> str:
        self._seen = 0
        return _digest(*(self._of(value, ()) for value in values))

    def _of(self, value: object, outer: tuple[int, ...]) -> str:
        if id(value) in self._known:
            return self._known[id(value)][1]
        self._seen += 1
        kind, cuts = type(value).__qualname__, self._cuts
        if id(value) in outer or len(outer) >= _MAX_DEPTH or self._seen >= _MAX_PARTS:
            self._cuts += 1
            return kind
        try:
            digest = _digest(kind, self._parts(value, (*outer, id(value))))
        except Exception:  # a broken repr, say
            return kind
        # What was cut depends on the way by which the value was reached.
        if cuts == self._cuts and type(value) not in _PRIMITIVE:
            self._known[id(value)] = value, digest
        return digest

    def _parts(self, value: Any, outer: tuple[int, ...]) -> object:
        inner = functools.partial(self._of, outer=outer)
        if "_mock_name" in getattr(value, "__dict__", ()):  # its other state is its own business
            return inner([vars(value).get(f"_mock_{field}") for field in _OF_A_MOCK])
        match value:
            case enum.Enum():
                return value.name
            case type():
                return value.__module__, value.__qualname__
            case types.ModuleType():
                return value.__name__
            case logging.Logger():
                return value.name
            case str() | bytes() | int() | float():
                return repr(value)
            case os.PathLike():
                return os.fspath(value)
            case list() | tuple():
                is_flat = set(map(type, value)).issubset(_PRIMITIVE)
                return value[:] if is_flat else [inner(member) for member in value]
            case collections.OrderedDict():
                return inner(list(value.items()))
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
                    code.co_code,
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
