"""The pytest process: collectors and items that stand in for those of a file it has not imported.

They have names, marks, keywords and plain parameters, so selection and most hooks work as ever.
Of a function, a class or any other value they know only an outline. Asking for more is an error
that says so: a made-up answer could deselect or skip a test.

Nothing can intercept ``is`` or ``type``. So a hook gets the real object if this process has it
under the same name, and otherwise no parameter or argument of a mark that holds an ``Absent``.
Hooks need the test's class and function too often for that, so we look for a call of ``type``:
in the hook's text, and since Python 3.12 in all code that runs during the collection.
"""

import contextlib
import functools
import inspect
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .._compat import exact_id, is_pytests_own
from .._config.skips import settled_skip
from .._model.job import Skip, Source
from .._model.listing import Edit, Node, Outline, by_name
from .._model.settings import Environment
from .._other_plugins.copies import loaded

# We have read what these do with a function or a parameter here: nothing that matters.
_CONTENT_WITH_LESS = (
    "_hypothesis_pytestplugin",
    "anyio",
    "hypothesis",
    "pytest_asyncio",
    "pytest_benchmark",
)
_OUR_PACKAGE = __name__.partition(".")[0]
_SPARE_TOOLS = (3, 4)  # the ids in sys.monitoring that Python reserves for nobody
_OBJECTS = ("obj", "function", "cls", "module")
_ROLES = {"module": pytest.Module, "class": pytest.Class, "function": pytest.Function}


class Absent:
    """A value that lives in another process."""

    def __init__(self, outline: Outline) -> None:
        object.__setattr__(self, "_outline", outline)

    def __getattribute__(self, name: str) -> Any:
        outline: Outline = object.__getattribute__(self, "_outline")
        if name in outline.told:
            return outline.told[name]
        if name == "__bases__" and outline.bases:
            # issubclass goes by these. Nobody can ask about a class that is not loaded here.
            return tuple(base for named in outline.bases if (base := loaded(*named)) is not None)
        if (found := (outline.inspected or {}).get(name)) is not None and not _is_content(_asker()):
            return getattr(types, found) if name == "__class__" else found
        if outline.names is not None and name not in (*outline.names, "__class__"):
            raise AttributeError(name)
        _refuse_unless_content(outline, f"read {name} of")
        return (
            dict.fromkeys(outline.own)
            if name == "__dict__"
            else object.__getattribute__(self, name)
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        _refuse(f"set {name} of {self!r}")

    def __call__(self, *_: object, **__: object) -> NoReturn:
        _refuse(f"call {self!r}")

    def __bool__(self) -> bool:
        outline: Outline = object.__getattribute__(self, "_outline")
        if outline.names is None:
            _refuse_unless_content(outline, "test the truth of")
        return True

    def __eq__(self, other: object) -> bool:
        if other is self or other is None:
            return other is self
        outline: Outline = object.__getattribute__(self, "_outline")
        if type(other) is Absent:
            equal = outline.equals(object.__getattribute__(other, "_outline"))
            if equal is not None:
                return equal
        if (real := _real(self)) is not self:
            return bool(real == other)
        if outline.names is None and type(other) in (str, int, bool):  # as -m "mark(key=1)" asks
            _refuse(f"compare {outline.description}", _asker())
        _refuse_unless_content(outline, "compare")
        return False

    def __hash__(self) -> int:
        return hash(object.__getattribute__(self, "_outline").name or id(self))

    def __repr__(self) -> str:
        return str(object.__getattribute__(self, "_outline").description)

    def __str__(self) -> str:
        _refuse_unless_content(object.__getattribute__(self, "_outline"), "make text of")
        return repr(self)


def _refuse_unless_content(outline: Outline, what: str) -> None:
    if not _is_content(frame := _asker()):
        _refuse(f"{what} {outline.description}", frame)


def _asker() -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals is globals() or _package(frame) in sys.stdlib_module_names):
        frame = frame.f_back
    return frame


def _is_content(frame: types.FrameType | None) -> bool:
    return frame is not None and (is_pytests_own(frame) or _package(frame) in _CONTENT_WITH_LESS)


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _refuse(what: str, frame: types.FrameType | None = None) -> NoReturn:
    frame = frame or sys._getframe(2)
    raise pytest.UsageError(
        f"{frame.f_code.co_filename}:{frame.f_lineno}: cannot {what}: with --xla-isolate=imports it"
        " lives in another process. Go by the test's marks or names, or do this in a fixture."
        " A plugin that the suite does not need can be left out with -p no:NAME."
    )


def _real(value: object) -> Any:
    """What an ``Absent`` stands for, if this process has that. Or else the value itself."""
    home = type(value) is Absent and object.__getattribute__(value, "_outline").home
    return value if not home or (found := home.find()) is None else found


def _handed(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """A parameter or a mark's argument, with the real object for each ``Absent`` in it."""
    kind = type(value)
    if kind is Absent:
        if (real := _real(value)) is value:
            frame = _asker()
            if not (_is_content(frame) or (frame and _package(frame) == _OUR_PACKAGE)):
                _refuse(f"read {value!r}", frame)
        return real
    if kind is pytest.Mark:
        _guard(value)
    elif kind in (list, tuple, set, frozenset, dict) and id(value) not in outer:
        parts = [*value.items()] if kind is dict else value
        handed = [_handed(part, (*outer, id(value))) for part in parts]
        if any(new is not old for new, old in zip(handed, parts, strict=True)):
            return kind(handed)
    return value


class _Arguments(tuple[Any, ...]):
    """A mark's arguments, which are handed out one by one."""

    def __getitem__(self, index: Any) -> Any:
        return _handed(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(_handed, super().__iter__())

    def __add__(self, other: Any) -> Any:
        return tuple(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class _Unchangeable(dict[str, Any]):
    """A test's parameters or a mark's keywords, read-only since no change would reach the test."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _refuse("change a test's parameters, or a mark in place")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __getitem__(self, name: str) -> Any:
        return _handed(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:  # or a copy would not go through __getitem__
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _guard(mark: pytest.Mark) -> None:
    if not isinstance(mark.kwargs, _Unchangeable):
        object.__setattr__(mark, "args", _Arguments(mark.args))
        object.__setattr__(mark, "kwargs", _Unchangeable(mark.kwargs))


# The stand-ins for functions, classes and modules that hooks have got, each with who asked first.
_HANDED = pytest.StashKey[dict[int, tuple[Absent, str]]]()


def refuse_late_imports(config: pytest.Config) -> None:
    """Raise UsageError if a hook got a stand-in, and the real object was imported only later.

    The hook may have compared the two, and got a wrong answer.
    """
    for value, where in config.stash.get(_HANDED, {}).values():
        if _real(value) is not value:
            raise pytest.UsageError(
                f"{where}: got a stand-in for {value!r}, whose module was imported only later."
                " With --xla-isolate=imports, import it at the top of the file."
            )


@contextlib.contextmanager
def refusing_types() -> Iterator[None]:
    """Make ``type`` of an ``Absent`` an error in any function. It needs Python 3.12."""
    monitoring: Any = getattr(sys, "monitoring", None)
    free = [tool for tool in _SPARE_TOOLS if monitoring and monitoring.get_tool(tool) is None]
    if not free:
        yield
        return

    def on_call(code: object, offset: int, function: object, first: object) -> object:
        if function is not type:
            return monitoring.DISABLE  # for this place in the code, which is then as fast as ever
        if type(first) is not Absent or _is_content(frame := sys._getframe(1)):
            return None
        if _package(frame) not in (_OUR_PACKAGE, "pytest_django", *sys.stdlib_module_names):
            _refuse(f"take the type of {first!r}", frame)
        return None

    tool, call = free[0], monitoring.events.CALL
    monitoring.use_tool_id(tool, _OUR_PACKAGE)
    monitoring.register_callback(tool, call, on_call)
    monitoring.set_events(tool, call)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, call, None)
        monitoring.free_tool_id(tool)


@functools.cache
def _takes_the_type_of(attribute: str, code: types.CodeType) -> bool:
    """Whether the code passes that attribute to ``type``, directly or through a variable."""
    try:
        text = re.sub(r"#.*", "", inspect.getsource(code)) if "type" in code.co_names else ""
    except OSError:
        return False
    read = rf"""(?:[\w.\[\]]+\.{attribute}|getattr\([^()]*["']{attribute}["'][^()]*\))"""
    variables = re.findall(rf"(\w+) *:?= *{read}(?![\w.])", text)
    return bool(re.search(rf"\btype\(\s*({'|'.join([read, *variables])})\s*\)", text))


class _StandIn:
    """What the stand-ins for files, classes and tests have in common."""

    own_markers: list[pytest.Mark]
    keywords: Any
    extra_keyword_matches: set[str]
    config: pytest.Config

    def resemble(self, node: Node) -> None:
        for mark in node.marks:
            _guard(mark)
        self.listed_marks = list(node.marks)
        self.own_markers[:] = node.marks
        self.keywords.update(dict.fromkeys(node.keywords, True))
        self.keywords.update({mark.name: mark for mark in node.marks})
        self.extra_keyword_matches.update(node.extra_keywords)
        self._objects = {k: v for k, v in node.attributes.items() if k in _OBJECTS}
        if "originalname" in node.attributes:
            self.originalname = node.attributes["originalname"]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_objects", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = _real(self._objects[name])
        if type(value) is Absent and (frame := _asker()) and not _is_content(frame):
            if _package(frame) == "pytest_django":  # it imports late, but only for issubclass
                return value
            if _takes_the_type_of(name, frame.f_code):
                _refuse(f"take the type of {value!r}", frame)
            where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self.config.stash.setdefault(_HANDED, {}).setdefault(id(value), (value, where))
        return value


class ListedCollector(_StandIn, pytest.Collector):
    """The stand-in for a collector. Its maker sets its ``children``, or its ``problem``."""

    children: Sequence[pytest.Item | pytest.Collector] = ()
    problem: Node | None = None  # that has an error or a skip
    sections: Sequence[tuple[str, str]] = ()

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        if self.problem and self.problem.skip:
            pytest.skip(self.problem.skip[2].removeprefix("Skipped: "), allow_module_level=True)
        if self.problem:
            raise self.CollectError(self.problem.error)
        return self.children


class ListedItem(_StandIn, pytest.Item):
    """The stand-in for a test. It is only ever run as a job."""

    def __init__(
        self,
        *,
        node: Node,
        source: Source,
        env: Environment,
        above: Sequence[pytest.Mark],
        **kwargs: Any,
    ) -> None:
        """``env`` is the one it was listed under. ``above`` has the real test's parents' marks."""
        super().__init__(**kwargs)
        self.source = source
        self.fingerprint = node.fingerprint
        self.skipped_at_import: str | None = None
        self.node, self.env = node, env
        self.resemble(node)
        self.marks_from_above = above
        self.own_markers += above
        self.keywords.update({mark.name: mark for mark in above})
        self.user_properties = list(node.attributes["user_properties"])
        if "fixturenames" in node.attributes:
            self.fixturenames = list(node.attributes["fixturenames"])
        if fields := node.attributes["callspec"]:
            for mark in fields["marks"]:
                _guard(mark)
            self.callspec = types.SimpleNamespace(
                **fields | {"params": _Unchangeable(fields["params"])}
            )
        self._is_made = True

    @classmethod
    def of(cls, parent: pytest.Collector, node: Node, name: str, **kwargs: Any) -> "ListedItem":
        kind: type[ListedItem] = look_alike(cls, node.kind, node.role)
        return kind.from_parent(
            parent, name=name, nodeid=exact_id(parent, name), node=node, **kwargs
        )

    def renamed(self, name: str) -> "ListedItem":
        assert isinstance(self.parent, pytest.Collector)
        copy = ListedItem.of(
            self.parent,
            self.node,
            name,
            source=self.source,
            env=self.env,
            above=self.marks_from_above,
        )
        copy.own_markers[:] = self.own_markers
        copy.keywords.update({mark.name: mark for mark in self.own_markers})
        return copy

    def settled_skip(self, env: Environment) -> Skip | None:
        if self.skipped_at_import:
            return Skip(self.skipped_at_import)
        return settled_skip(self) if env == self.env else None

    def reportinfo(self) -> tuple[Path, int | None, str]:
        path, line, domain = self.node.attributes["reportinfo"]
        if domain.endswith(self.node.name):
            domain = domain.removesuffix(self.node.name) + self.name
        return Path(path), line, domain

    def runtest(self) -> NoReturn:
        pytest.fail(f"{self.nodeid} was not imported here, so it cannot run here", pytrace=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("obj", "_obj", "runtest") and "_is_made" in vars(self):
            _refuse(f"set {name} of {self.nodeid}")
        super().__setattr__(name, value)

    @property
    def instance(self) -> object:
        is_a_method = self._objects.get("cls") is not None
        return (
            Absent(Outline(f"<the instance of {self.name}>", {}, (), None)) if is_a_method else None
        )


@functools.cache
def look_alike(base: type, name: str, role: str) -> Any:
    """A class that shows as the real one does in ``--collect-only``, and passes for its kind."""
    kind = type(base)(name, (base,), {})
    if role in _ROLES:
        _ROLES[role].register(kind)
    return kind


def edits_of(item: pytest.Item) -> bytes:
    """What hooks have made of an item, for the process that has the real one."""
    own = by_name(getattr(item, "listed_marks", ()))
    keys = {id(mark): key for key, mark in own.items()}
    above = set(map(id, getattr(item, "marks_from_above", ())))
    marks = [keys.get(id(mark), mark) for mark in item.own_markers if id(mark) not in above]
    for node in reversed(item.listchain()[:-1]):
        listed = set(map(id, getattr(node, "listed_marks", ())))
        marks += [mark for mark in node.own_markers if id(mark) not in listed]
        above |= listed
    if not above <= set(map(id, item.iter_markers())):
        raise pytest.UsageError(
            f"{item.nodeid}: a hook took a mark off its class or module, which with"
            " --xla-isolate=imports lives in another process"
        )
    fixtures = item.node.attributes.get("fixturenames", ()) if isinstance(item, ListedItem) else ()
    edits = {
        "name": item.name,
        "marks": Edit([*own], marks),
        "fixturenames": Edit([*fixtures], [*getattr(item, "fixturenames", ())]),
        "user_properties": list(item.user_properties),
    }
    try:
        return pickle.dumps(edits)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pytest.UsageError(
            f"{item.nodeid}: a hook added a mark or a property that cannot be pickled, so it cannot"
            f" reach the test's process: {error}"
        ) from None
