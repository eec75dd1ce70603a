"""Any process: what plugins and conftest files gather as tests run, brought to the pytest process.

Many of them keep a list or a count, and act on it when the run ends: they write snapshots, delete
the unused ones, or fail the run. What they gather in a test's process would be lost with it.

So a test's process takes a ``Snapshot`` of their data before each test, and sends the differences
after it. The pytest process applies all of them once the last test is over. Any earlier, one test
could affect another. Data is addressed by its path from a plugin, the config or the session.
"""

import contextlib
import functools
import io
import operator
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, Literal, NamedTuple, TypeAlias

import pytest

from .._compat import attributes_of_pytests, cleanups, module_of, stash_contents
from .._model.libraries import is_installed
from . import copies, numbers

Path: TypeAlias = tuple[Any, ...]  # the name of a root, then attributes and keys
_Node: TypeAlias = pytest.Item | pytest.Session
_END_HOOKS = (
    "pytest_runtestloop",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_unconfigure",
)
_NOT_OTHERS = ("_pytest", copies.package_of(__name__))
_LISTS = (list, deque)
_CONTAINERS = (dict, set, tuple, *_LISTS, io.StringIO, types.SimpleNamespace, pytest.Stash)
_NUMBERS = (int, float)
_ABSENT = object()


class Change(NamedTuple):
    """One difference in one container or object."""

    path: Path
    action: Literal["add", "remove", "set", "create", "count", "delete", "write"]
    key: Any  # or the member of a list or a set, or the text of a StringIO
    value: Any = None


def _file_of(plugin: object) -> str:
    own = vars(plugin).get("__file__") if isinstance(plugin, types.ModuleType) else None
    return own or copies.file_of(module_of(plugin))


def _is_anothers(plugin: object) -> bool:
    return copies.package_of(module_of(plugin)) not in _NOT_OTHERS


def is_an_installed_plugin(plugin: object) -> bool:
    return _is_anothers(plugin) and is_installed(_file_of(plugin))


def owners_of_cleanups(config: pytest.Config) -> Iterator[object]:
    """The suite's modules and objects that have given a function to ``config.add_cleanup``."""
    for function in cleanups(config):
        while isinstance(function, functools.partial):
            function = function.func
        if isinstance(function, types.FunctionType):
            # Several conftest files may have one name, so sys.modules does not have them all.
            modules = (*config.pluginmanager.get_plugins(), sys.modules.get(function.__module__))
            owners = [m for m in modules if getattr(m, "__dict__", None) is function.__globals__]
        else:
            owners = [getattr(function, "__self__", function)]
        yield from (owner for owner in owners[:1] if copies.is_the_suites(module_of(owner)))


class Roots:
    """The objects from which gathered data can be reached, by names that hold in any process."""

    def __init__(self, session: pytest.Session) -> None:
        hooks = (getattr(session.config.hook, name) for name in _END_HOOKS)
        plugins = [impl.plugin for hook in hooks for impl in hook.get_hookimpls()]
        plugins += owners_of_cleanups(session.config)
        self.by_name: dict[str, object] = {"config": session.config, "session": session}
        self.packages: set[str] = set()
        for plugin in plugins:
            if (package := copies.package_of(module := module_of(plugin))) in _NOT_OTHERS:
                continue
            self.packages.add(package)
            if isinstance(plugin, types.ModuleType):  # every conftest.py may have the same name
                self.by_name[vars(plugin).get("__file__") or module] = plugin
            else:
                name = f"{module}.{type(plugin).__qualname__}"
                self.by_name[name], self.by_name[f"the class {name}"] = plugin, type(plugin)
        self._manager = session.config.pluginmanager
        self.holds_data: Callable[[type], bool] = functools.cache(self._holds_data)

    @functools.cached_property
    def files(self) -> set[str]:
        """The file of every plugin and conftest, since any may change the config or the session."""
        return {_file_of(plugin) for plugin in self._manager.get_plugins() if _is_anothers(plugin)}

    @functools.cached_property
    def stash_keys(self) -> dict[str, object]:
        """The stash keys among plugins' globals, by names that hold in any process."""
        plugins = [p for p in self._manager.get_plugins() if p is not None]
        modules = [
            p if type(p) is types.ModuleType else sys.modules.get(module_of(p)) for p in plugins
        ]
        return {
            f"{vars(module).get('__file__')}:{name}": value
            for module in modules
            if module and copies.package_of(module.__name__) not in _NOT_OTHERS
            for name, value in vars(module).items()
            if type(value) is pytest.StashKey
        }

    def _holds_data(self, kind: type) -> bool:
        if issubclass(kind, _CONTAINERS):
            return True
        module = kind.__module__
        is_own = copies.package_of(module) in self.packages or copies.is_the_suites(module)
        is_a_node = issubclass(kind, pytest.Item | pytest.Collector)
        has_attributes = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
        return is_own and has_attributes and not is_a_node and not issubclass(kind, type)


def _is_a_namespace(value: Any) -> bool:
    """Whether it is a class or a module of the suite's. A package may be a whole library."""
    if type(value) is types.ModuleType:
        return "__path__" not in vars(value) and copies.is_the_suites(value.__name__)
    return type(value) is type and copies.is_the_suites(value.__module__)


@functools.cache
def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def _entries(holder: Any) -> MutableMapping[Any, Any]:
    """The keys of a dict or a stash, or the attributes of an object."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, tuple):
        return dict(enumerate(holder))
    if isinstance(holder, pytest.Stash):
        return stash_contents(holder)
    entries = vars(holder) if type(holder).__dictoffset__ else {}
    for name, slot in _slots(type(holder)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            entries = entries | {name: slot.__get__(holder)}
    return entries


@functools.cache
def _left_to_pytest(kind: type) -> tuple[str, ...]:
    return tuple(attributes_of_pytests(kind) - {"stash", "testsfailed"})


def _contents(holder: Any) -> Any:
    if isinstance(holder, io.StringIO):
        return "" if holder.closed else holder.getvalue()
    if isinstance(holder, (set, *_LISTS)):
        return list(holder)
    entries = dict(_entries(holder))
    if isinstance(holder, pytest.Config | pytest.Session):
        for name in _left_to_pytest(type(holder)):  # type: ignore[arg-type]
            entries.pop(name, None)
    elif isinstance(holder, types.ModuleType | type):
        return {name: value for name, value in entries.items() if not name.startswith("__")}
    return entries


class Snapshot:
    """A shallow copy of every container and object that can be reached, taken before a test."""

    def __init__(self, roots: Roots, item: _Node, tests: Mapping[str, pytest.Item] = {}) -> None:
        """``tests``: more items that the data may refer to, by id."""
        self._roots = roots
        self._held: list[tuple[Path, object, Any]] = []
        self._paths: dict[int, Path] = {id(key): ("key", n) for n, key in roots.stash_keys.items()}
        self._paths |= {id(node): ("node", n) for n, node in enumerate(item.listchain()[::-1])}
        self._paths |= {id(test): ("test", nodeid) for nodeid, test in tests.items()}
        if callspec := getattr(item, "callspec", None):
            self._paths[id(callspec.params)] = ("params", None)
        queue: deque[tuple[Path, object]] = deque(
            (("root", name), root) for name, root in roots.by_name.items()
        )
        self._paths |= {id(root): path for path, root in queue}
        namespaces = set(self._paths)  # a root is walked once
        while queue:
            path, holder = queue.popleft()
            contents = _contents(holder)
            self._held.append((path, holder, contents))
            # A list's members have no address: it may be longer in the pytest process.
            for key, value in contents.items() if isinstance(contents, dict) else ():
                if isinstance(holder, pytest.Stash) and id(key) not in self._paths:
                    continue
                if roots.holds_data(type(value)) and id(value) not in self._paths:
                    if not isinstance(value, tuple):  # equal ones are often the same object
                        self._paths[id(value)] = (*path, key)
                    queue.append(((*path, key), value))
                elif len(path) == 2 and _is_a_namespace(value) and id(value) not in namespaces:
                    namespaces.add(id(value))
                    queue.append(((*path, key), value))

    def assigned(self) -> set[Path]:
        """The entries that have been given a value since the snapshot was taken."""
        return {
            (*change.path, change.key)
            for held in self._held
            for change in _differences(*held)
            if change.action in ("set", "create")
        }

    def changes(self) -> bytes:
        """What is different now, for ``apply``. It is empty if nothing is."""
        found = [
            tuple(change)
            for path, holder, before in self._held
            for change in _differences(path, holder, before)
            if not isinstance(holder, pytest.Stash) or id(change.key) in self._paths
        ]
        if not found:
            return b""
        return copies.dump(found, self._roots.packages, lambda value: self._paths.get(id(value)))


def _differences(path: Path, holder: Any, before: Any) -> Iterator[Change]:
    now = _contents(holder)
    if isinstance(now, str):
        if text := now.removeprefix(before):
            yield Change(path, "write", text)
        return
    if isinstance(now, list):
        if len(now) >= len(before) and all(map(operator.is_, before, now)):
            yield from (Change(path, "add", member) for member in now[len(before) :])
            return
        for action, members, others in (("remove", before, now), ("add", now, before)):
            unmatched = Counter(map(id, others))
            for member in members:
                unmatched[id(member)] -= 1
                if unmatched[id(member)] < 0:
                    yield Change(path, action, member)  # type: ignore[arg-type]
        return
    yield from (Change(path, "delete", key) for key in before.keys() - now.keys())
    for key, value in now.items():
        if (old := before.get(key, _ABSENT)) is value:
            continue
        if type(old) in _NUMBERS and type(value) in _NUMBERS:
            yield Change(path, "count", key, (old, value))
        else:
            yield Change(path, "create" if old is _ABSENT else "set", key, value)


def apply(
    roots: Roots,
    item: _Node,
    changes: bytes,
    tests: Mapping[str, pytest.Item] = {},
    newer: Collection[Path] = (),
) -> None:
    """Make the changes that ``item`` made in its own process.

    ``newer``: the entries to which later tests have given a value here, which stands.
    """

    def follow(path: Path) -> Any:
        kind, name, *keys = path
        if kind == "params":
            return vars(item)["callspec"].params
        starts: Any = {
            "key": roots.stash_keys,
            "node": item.listchain()[::-1],
            "root": roots.by_name,
            "test": tests,
        }
        found = starts[kind][name]
        for key in keys:
            found = _entries(found)[key]
        return found

    files = {str(item.path), *roots.files}
    for change in map(Change._make, copies.load(changes, roots.packages, follow)):
        try:
            holder = follow(change.path)
        except LookupError:  # only that process had it
            continue
        is_stale = change.action in ("set", "create") and (*change.path, change.key) in newer
        if is_stale and change.action == "set":
            continue
        if _is_a_namespace(holder) or roots.holds_data(type(holder)) or len(change.path) == 2:
            _make(change, holder, files | {_file_of(holder)}, is_stale)


def _make(change: Change, holder: Any, files: set[str], is_stale: bool) -> None:
    path, action, key, value = change
    if action == "add":
        (holder.add if isinstance(holder, set) else holder.append)(key)
    elif action == "write":
        holder.write(key)
    elif action == "remove":
        if copies.was_copied(key) and key in filter(copies.was_copied, holder):
            holder.remove(key)
    elif action == "delete":
        if not isinstance(holder, type):
            _entries(holder).pop(key, None)
    elif isinstance(holder, dict) or copies.was_copied(value):
        # An attribute that held a server or a model is left as it is: that ended with its process.
        old = _entries(holder).get(key, _ABSENT)
        names = [name for name in (key, *path[:1:-1]) if isinstance(name, str)]
        if action == "count":
            before, value = value
            if type(old) in _NUMBERS and old != before:
                value = numbers.merged(old, before, value, names, files)
        elif action == "create":
            first, last = (value, old) if is_stale and old is not _ABSENT else (old, value)
            value = _merged(first, last, isinstance(holder, Counter), names, files)
        if isinstance(holder, type):
            setattr(holder, key, value)
        elif not isinstance(holder, dict) and (slot := _slots(type(holder)).get(key)):  # type: ignore[arg-type]
            slot.__set__(holder, value)
        elif isinstance(holder, dict | pytest.Stash):
            _entries(holder)[key] = value
        else:
            vars(holder)[key] = value


def _merged(old: Any, new: Any, is_a_count: bool, names: list[str], files: set[str]) -> Any:
    """Merge two values that processes have each created, and that tests would have shared."""
    if type(old) in _NUMBERS and type(new) in _NUMBERS:
        return old + new if is_a_count else numbers.merged(old, 0, new, names, files)
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, Counter | set):
        old.update(new)
    elif isinstance(old, dict):
        for key, value in new.items():
            old[key] = _merged(old.get(key, _ABSENT), value, False, [str(key), *names], files)
    elif isinstance(old, _LISTS):
        old.extend(new)
    else:
        return new
    return old
