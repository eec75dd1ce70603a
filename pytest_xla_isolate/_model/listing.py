"""What a file holds, as the process that imported it tells the pytest process.

Marks and parameters may hold anything, and the pytest process must import none of the suite or
its libraries. So only plain values are sent as they are, and of any other an outline.
"""

import contextlib
import enum
import io
import pickle
import signal
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import PosixPath, PurePosixPath
from typing import Any, Literal, NamedTuple

from .cases import Drawn, Fingerprint, Names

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


class Home(NamedTuple):
    """Where a class, a function, a module or an enum's member is found by name."""

    module: str
    file: str | None  # several modules may have one name, as conftest files do
    path: tuple[str, ...]

    def find(self) -> object:
        """Return the object if this process has it already, or else None. This imports nothing."""
        found: object = sys.modules.get(self.module)
        if getattr(found, "__dict__", {}).get("__file__") != self.file:
            return None
        for name in self.path:
            members: Any = found.__members__ if isinstance(found, enum.EnumMeta) else {}
            found = members.get(name, getattr(found, "__dict__", {}).get(name))
        return found


class Outline(NamedTuple):
    """What is sent in place of a value that is not plain."""

    description: str
    told: dict[str, object]  # attributes, with their values
    own: tuple[str, ...]  # the names in its ``__dict__``, for a function
    names: tuple[str, ...] | None  # of all its attributes, for a function or a class
    # What ``inspect.iscoroutinefunction`` and its like read. A class is a name in ``types``.
    inspected: dict[str, Any] | None = None
    # For one that equals only itself: its full name, and whether that name leads to it.
    name: str | None = None
    is_importable: bool = False
    bases: tuple[tuple[str, str], ...] | None = None  # of a class: the module and name of each
    home: Home | None = None

    def equals(self, other: "Outline") -> bool | None:
        """Whether two values, perhaps from different imports, are equal. None if we cannot tell."""
        if self.name is None or other.name is None:
            return None
        if self.name != other.name:
            return False
        return True if self.is_importable and other.is_importable else None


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
    drawn: Drawn | None = None


class Written(NamedTuple):
    """A keyword of one of our markers in a file's text, or else a conditional test."""

    names: Names  # of the class or function that it is on, or in
    is_conditional: bool  # whether that is a test under an ``if`` or the like
    keyword: str | None
    values: list[Any]
    computed: str | None  # the expression, if only running it would give the values


class Listing(NamedTuple):
    """One import of one file."""

    collectors: Sequence[Node]
    sections: Sequence[tuple[str, str]]  # what the import printed
    framework: str | None  # that it imported
    libraries: tuple[str, ...]  # the other installed modules that it loaded
    written: list[Written]


class Edit(NamedTuple):
    """What hooks have made of a list, such as a test's marks, by the keys of its entries.

    The test's own process may have other entries than were listed, if its environment differs.
    """

    listed: list[Any]
    edited: list[Any]  # the keys that are left, among the values that were added

    def applied_to(self, real: dict[Any, Any]) -> list[Any]:
        if self.edited == self.listed:
            return [*real.values()]
        unlisted = [value for key, value in real.items() if key not in self.listed + self.edited]
        left = [member for member in self.edited if member in [*real] or member not in self.listed]
        return unlisted + [real[member] if member in self.listed else member for member in left]


class AddedMark(NamedTuple):
    """A mark that a hook has added, on its way to a process that collects for itself."""

    name: str
    pickled: bytes | None  # None if it cannot be

    @classmethod
    def of(cls, mark: Any) -> "AddedMark":
        try:
            return cls(mark.name, pickle.dumps(mark))
        except Exception:
            return cls(mark.name, None)


def by_name(marks: Iterable[Any]) -> dict[tuple[str, int], Any]:
    """Key each mark by its name, and by how many marks of that name came before it."""
    keyed: dict[tuple[str, int], Any] = {}
    for mark in marks:
        keyed[mark.name, sum(name == mark.name for name, _ in keyed)] = mark
    return keyed


def dump(listing: Listing, plain: Iterable[type]) -> bytes:
    """Pickle a listing. ``plain`` has more classes that both sides can import."""
    file = io.BytesIO()
    _Pickler(file, {*_PLAIN, *plain, Listing, Node, Outline, Home, Written}).dump(listing)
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
        outline = outline and outline._replace(home=_home(value))
        self._outlined[id(value)] = value
        return id(value), outline

    def _is_shared(self, value: Any) -> bool:
        if not issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
            return False
        module = sys.modules.get(value.__module__) if value.__module__ in _SHARED else None
        is_ours = any(value is plain for plain in self._plain)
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


def _home(value: Any) -> Home | None:
    kind = type(value)
    if issubclass(kind, enum.Enum):
        home = _home(kind)
        homes = [home._replace(path=(*home.path, value._name_))] if home else []
    elif issubclass(kind, types.ModuleType):
        homes = [Home(str(vars(value).get("__name__")), vars(value).get("__file__"), ())]
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        module = str(value.__module__)
        names = getattr(sys.modules.get(module), "__dict__", {})
        paths = [tuple(value.__qualname__.split(".")), (value.__name__,)]
        if "<" in value.__qualname__:  # a lambda, or made by a function
            paths = [(name,) for name, found in names.items() if found is value]
        homes = [Home(module, names.get("__file__"), path) for path in paths]
    else:
        return None
    return next((home for home in homes if home.find() is value), None)


def _outline(value: Any) -> Outline:
    kind = type(value)
    if kind is types.CodeType:  # enough to tell a coroutine or a generator
        return Outline(f"<the code of {value.co_name}>", {"co_flags": value.co_flags}, (), None)
    if not issubclass(kind, type | types.FunctionType | types.MethodType | types.ModuleType):
        return Outline(f"<{kind.__module__}.{kind.__qualname__}>", {}, (), None)
    told: dict[str, object] = {}
    for name in _TOLD:
        with contextlib.suppress(AttributeError):
            if type(found := getattr(value, name)) in (str, type(None)):
                told[name] = found
    if issubclass(kind, types.ModuleType):
        outline = Outline(f"<module {told.get('__name__')}>", told, (), tuple(vars(value)))
        return outline._replace(
            name=f"{outline.description} {told.get('__file__')}", is_importable=True
        )
    tags = vars(value).get("tags")  # Django's, which pytest-django turns into marks
    if type(tags) is set and all(type(tag) is str for tag in tags):
        told["tags"] = frozenset(tags)
    own = () if issubclass(kind, type) else tuple(value.__dict__)
    outline = Outline(f"<{told.get('__qualname__')}>", told, own, tuple(dir(value)))
    if kind.__eq__ is object.__eq__:
        module, path = str(told.get("__module__")), str(told.get("__qualname__"))
        found = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        outline = outline._replace(name=f"{module}:{path}", is_importable=found is value)
    if issubclass(kind, type):
        return outline._replace(bases=tuple((b.__module__, b.__qualname__) for b in value.__mro__))
    if kind is types.FunctionType:
        return outline._replace(inspected={"__class__": "FunctionType", "__code__": value.__code__})
    if kind is types.MethodType:
        return outline._replace(inspected={"__class__": "MethodType", "__func__": value.__func__})
    return outline
