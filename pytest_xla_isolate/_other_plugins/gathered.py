"""Any process: what plugins and conftest files gather as tests run, brought to the pytest process.

Many of them keep a list or a count, and act on it when the run ends: they write snapshots, delete
the unused ones, or fail the run. What they gather in a test's process would be lost with it.

So a test's process takes a ``Snapshot`` of their data before each test, and sends the differences
after it. The pytest process applies all of them once the last test is over. Any earlier, one test
could affect another. Data is addressed by its path from a plugin, the config or the session.
"""

import functools
import io
import operator
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Literal, NamedTuple, TypeAlias

import pytest

from .._compat import attributes_of_pytests, stash_contents
from . import copies

Path: TypeAlias = tuple[Any, ...]  # the name of a root, then attributes and keys
_END_HOOKS = (
    "pytest_runtestloop",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_unconfigure",
)
_NOT_OTHERS = ("_pytest", copies.package_of(__name__))
_LISTS = (list, deque)
_NUMBERS = (int, float)
_ABSENT = object()


class Change(NamedTuple):
    """One difference in one container or object."""

    path: Path
    action: Literal["add", "remove", "set", "create", "increase", "delete", "write"]
    key: Any  # or the member of a list or a set, or the text of a StringIO
    value: Any = None


def _module_of(plugin: object) -> str:
    return plugin.__name__ if isinstance(plugin, types.ModuleType) else type(plugin).__module__


def is_an_installed_plugin(plugin: object) -> bool:
    module = _module_of(plugin)
    file = vars(plugin).get("__file__") if isinstance(plugin, types.ModuleType) else None
    return (
        copies.is_installed(file or copies.file_of(module))
        and copies.package_of(module) not in _NOT_OTHERS
    )


class Roots:
    """The objects from which gathered data can be reached, by names that hold in any process."""

    def __init__(self, session: pytest.Session) -> None:
        hooks = (getattr(session.config.hook, name) for name in _END_HOOKS)
        plugins = [impl.plugin for hook in hooks for impl in hook.get_hookimpls()]
        self.by_name: dict[str, object] = {"config": session.config, "session": session}
        self.packages: set[str] = set()
        for plugin in plugins:
            if (package := copies.package_of(module := _module_of(plugin))) in _NOT_OTHERS:
                continue
            self.packages.add(package)
            if isinstance(plugin, types.ModuleType):  # every conftest.py may have the same name
                self.by_name[vars(plugin).get("__file__") or module] = plugin
            else:
                name = f"{module}.{type(plugin).__qualname__}"
                self.by_name[name], self.by_name[f"the class {name}"] = plugin, type(plugin)
        self._manager = session.config.pluginmanager

    @functools.cached_property
    def stash_keys(self) -> dict[str, object]:
        """Those that a plugin's module has among its globals."""
        plugins = [p for p in self._manager.get_plugins() if p is not None]
        modules = [
            p if type(p) is types.ModuleType else sys.modules.get(_module_of(p)) for p in plugins
        ]
        return {
            f"{vars(module).get('__file__')}:{name}": value
            for module in modules
            if module and copies.package_of(module.__name__) not in _NOT_OTHERS
            for name, value in vars(module).items()
            if type(value) is pytest.StashKey
        }

    def holds_data(self, kind: type) -> bool:
        if issubclass(kind, (dict, set, *_LISTS, io.StringIO, types.SimpleNamespace, pytest.Stash)):
            return True
        module = kind.__module__
        is_own = copies.package_of(module) in self.packages or copies.is_the_suites(module)
        is_a_node = issubclass(kind, pytest.Item | pytest.Collector)
        return is_own and kind.__dictoffset__ != 0 and not is_a_node


def _entries(holder: Any) -> MutableMapping[Any, Any]:
    """The keys of a dict or a stash, or the attributes of an object."""
    if isinstance(holder, dict):
        return holder
    return stash_contents(holder) if isinstance(holder, pytest.Stash) else vars(holder)


def _contents(holder: Any) -> Any:
    if isinstance(holder, io.StringIO):
        return "" if holder.closed else holder.getvalue()
    if isinstance(holder, (set, *_LISTS)):
        return list(holder)
    entries = dict(_entries(holder))
    if isinstance(holder, pytest.Config | pytest.Session):
        for name in attributes_of_pytests(holder) - {"stash", "testsfailed"}:
            entries.pop(name, None)
    elif isinstance(holder, types.ModuleType | type):
        return {name: value for name, value in entries.items() if not name.startswith("__")}
    return entries


class Snapshot:
    """A shallow copy of every container and object that can be reached, taken before a test."""

    def __init__(self, roots: Roots, item: pytest.Item) -> None:
        self._roots = roots
        self._held: list[tuple[Path, object, Any]] = []
        self._paths: dict[int, Path] = {id(key): ("key", n) for n, key in roots.stash_keys.items()}
        self._paths |= {id(node): ("node", n) for n, node in enumerate(item.listchain()[::-1])}
        if callspec := getattr(item, "callspec", None):
            self._paths[id(callspec.params)] = ("params", None)
        holds_data: Callable[[type], bool] = functools.cache(roots.holds_data)
        queue: deque[tuple[Path, object]] = deque(
            (("root", name), root) for name, root in roots.by_name.items()
        )
        self._paths |= {id(root): path for path, root in queue}
        while queue:
            path, holder = queue.popleft()
            contents = _contents(holder)
            self._held.append((path, holder, contents))
            # A list's members have no address: it may be longer in the pytest process.
            for key, value in contents.items() if isinstance(contents, dict) else ():
                if isinstance(holder, pytest.Stash) and id(key) not in self._paths:
                    continue
                if holds_data(type(value)) and id(value) not in self._paths:
                    self._paths[id(value)] = (*path, key)
                    queue.append(((*path, key), value))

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
    counts = isinstance(holder, Counter | defaultdict)
    for key, value in now.items():
        if (old := before.get(key, 0 if counts else _ABSENT)) is value and key in before:
            continue
        if type(old) in _NUMBERS and type(value) in _NUMBERS:
            yield Change(path, "increase", key, value - old)
        else:
            yield Change(path, "set" if key in before else "create", key, value)


def apply(roots: Roots, item: pytest.Item, changes: bytes) -> None:
    """Make the changes that ``item`` made in its own process."""

    def follow(path: Path) -> Any:
        kind, name, *keys = path
        if kind == "params":
            return vars(item)["callspec"].params
        starts: Any = {
            "key": roots.stash_keys,
            "node": item.listchain()[::-1],
            "root": roots.by_name,
        }
        found = starts[kind][name]
        for key in keys:
            if not (
                isinstance(found, dict)
                or hasattr(found, "__dict__")
                or isinstance(found, pytest.Stash)
            ):
                raise LookupError(key)
            found = _entries(found)[key]
        return found

    for change in map(Change._make, copies.load(changes, roots.packages, follow)):
        try:
            holder = follow(change.path)
        except LookupError:  # only that process had it
            continue
        if isinstance(holder, type) or roots.holds_data(type(holder)) or len(change.path) == 2:
            _make(change, holder)


def _make(change: Change, holder: Any) -> None:
    _, action, key, value = change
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
        if action == "increase":
            value += old if type(old) in _NUMBERS else 0
        elif action == "create":
            value = _merged(old, value)
        if isinstance(holder, type):
            setattr(holder, key, value)
        else:
            _entries(holder)[key] = value


def _merged(old: Any, new: Any) -> Any:
    """Each process has started a container that, in one process, the tests would have shared."""
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, Counter | set):
        old.update(new)
    elif isinstance(old, dict):
        old.update({key: _merged(old.get(key, _ABSENT), value) for key, value in new.items()})
    elif isinstance(old, _LISTS):
        old.extend(new)
    else:
        return new
    return old
