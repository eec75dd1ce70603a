"""Any process: one test for each value, where ``nprocs`` or ``env`` is a list.

pytest's parametrization reaches neither unittest cases nor markers that a hook adds, so the
collected item is copied instead.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

import pytest

from .._compat import copy_function
from .._model.settings import Environment
from . import state
from .markers import CHOSEN, COPIED_FROM, ISOLATED, SPAWN, merged_keywords, original_names
from .values import SettingsError

Node = TypeVar("Node", bound=pytest.Item | pytest.Collector)

# On a copy that is to share its process: the index of its env in the list.
_ENV_PLACE = pytest.StashKey[int]()
# On every copy: the lists and values that the rules gave its original.
_RULED = pytest.StashKey[list[object]]()


def one_per_value(nodes: Sequence[Node]) -> list[Node]:
    result: list[Any] = []
    for node in _without_outdated_copies(nodes):
        may_have_lists = isinstance(node, pytest.Item) and (
            SPAWN in node.keywords or ISOLATED in node.keywords or state.RULES in node.config.stash
        )
        result += (may_have_lists and _copies(node)) or [node]
    return result


def grouped_by_env(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Sort each file's tests by env, so that those which share a process follow one another."""
    files = itertools.groupby(items, lambda item: item.path)
    return [
        item
        for _, of_a_file in files
        for item in sorted(of_a_file, key=lambda item: item.stash.get(_ENV_PLACE, 0))
    ]


def renamed(item: pytest.Item, name: str) -> pytest.Item | None:
    """A copy of the item under that name, or None for a kind of item that we cannot copy."""
    if copy := getattr(item, "renamed", None):  # our own kinds
        return copy(name)  # type: ignore[no-any-return]
    if not isinstance(item, pytest.Function):
        return None
    function = copy_function(item, name)
    if state.COLLECTED_MARKS in item.stash:
        function.stash[state.COLLECTED_MARKS] = item.stash[state.COLLECTED_MARKS]
    return function


def describe_env(env: Environment) -> str:
    text = ",".join(f"{name}={'unset' if value is None else value}" for name, value in env)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text) or "default"


def _ruled(item: pytest.Item) -> list[object]:
    rules = item.config.stash.get(state.RULES, None)
    given = rules.keywords_for(item.path, original_names(item), item=item) if rules else None
    return [(given or {}).get(name) for name in ("nprocs", "env")]


def _without_outdated_copies(nodes: Sequence[Node]) -> Iterator[Any]:
    """Where a hook's mark has changed which rules apply, the copies become one test again."""
    restored = set()
    for node in nodes:
        is_a_copy = isinstance(node, pytest.Item) and _RULED in node.stash
        if not is_a_copy or node.stash[_RULED] == _ruled(cast(pytest.Item, node)):
            yield node
        elif (key := (node.parent, node.stash[COPIED_FROM])) not in restored:
            restored.add(key)
            yield renamed(cast(pytest.Item, node), key[1])


def _copies(item: pytest.Item) -> list[pytest.Item]:
    given = {}
    with contextlib.suppress(SettingsError):  # the test will fail with it
        given = merged_keywords(item)
    lists = {name: given[name] for name in ("nprocs", "env") if isinstance(given.get(name), list)}
    stem = item.name[:-1] + "-" if item.name.endswith("]") else item.name + "["
    copies = []
    for values in itertools.product(*lists.values()) if lists else ():
        chosen = dict(zip(lists, values, strict=True))
        labels = [describe_env(v) if name == "env" else f"nprocs{v}" for name, v in chosen.items()]
        if (copy := renamed(item, f"{stem}{'-'.join(labels)}]")) is None:
            return []
        copy.stash[CHOSEN] = item.stash.get(CHOSEN, {}) | chosen
        copy.stash[COPIED_FROM] = item.stash.get(COPIED_FROM, item.name)
        copy.stash[_RULED] = _ruled(item)
        if "env" in chosen and given.get("scope", "function") != "function":
            copy.stash[_ENV_PLACE] = lists["env"].index(chosen["env"])
        copies.append(copy)
    return copies
