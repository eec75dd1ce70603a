"""Any process: tests' ids. One for each value of a list, and the same in every process.

pytest's parametrization reaches neither unittest cases nor markers that a hook adds, so for a
list the collected item is copied instead.
"""

from collections.abc import Sequence
from typing import TypeVar

import pytest

from .._compat import copy_function
from .markers import CHOSEN_NPROCS, SPAWN, listed_nprocs

Node = TypeVar("Node", bound=pytest.Item | pytest.Collector)


def one_per_size(nodes: Sequence[Node]) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        if SPAWN in node.keywords and isinstance(node, pytest.Function):
            result += _copies(node) or [node]  # type: ignore[arg-type]
        else:
            result.append(node)
    return result


def _copies(item: pytest.Function) -> list[pytest.Function]:
    copies = []
    stem = item.name[:-1] + "-" if item.name.endswith("]") else item.name + "["
    for nprocs in listed_nprocs(item):
        copies.append(copy_function(item, f"{stem}nprocs{nprocs}]"))
        copies[-1].stash[CHOSEN_NPROCS] = nprocs
    return copies


def names_in_file(item: pytest.Item) -> tuple[str, ...]:
    """Unlike the node id, these do not depend on the command line's paths."""
    containers = pytest.Session | pytest.Directory | pytest.File
    return tuple(str(node.name) for node in item.listchain() if not isinstance(node, containers))
