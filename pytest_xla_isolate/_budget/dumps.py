"""A test's process: the graphs that XLA has compiled, and how one differs from those before it.

A framework forgets a graph as it runs it, and to describe each in advance would slow every step.
XLA itself can write out the ones that it compiles, but must be told so before its runtime starts.
It writes none that came from a cache, so for JAX we keep them ourselves.
"""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import _frameworks
from .._frameworks.base import Graph

_FLAG = re.compile(r"""--xla_dump_to=(?:"([^"]*)"|(\S+))""")
_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_LAYOUT = re.compile(r"(?<=\])\{[^}]*\}")
_NAMES = re.compile(r",? ?(\w+=%[\w.-]+|metadata=\{.*\})")  # which differ in equal graphs
_PLACES = re.compile(r",? ?metadata=\{.*\}")
_MOST_COMPARED = 30
NEW_FUNCTION = "jax.jit is given a new function object each time. Define and wrap it once."
_FORGOTTEN = "a function is made anew each time, as for lax.scan, or runs on another device."


class _Operation(NamedTuple):
    """One instruction of a graph, without its operands."""

    name: str
    shape: str
    numbers: str  # a constant's value, or attributes such as the bounds of a slice


class Difference(NamedTuple):
    """What set a graph apart, and what that usually comes from."""

    what: str
    cause: str


def graphs() -> list[Graph]:
    """Return this process's graphs, in the order in which they were compiled."""
    return _kept() or _dumped()


def _kept() -> list[Graph]:
    return [graph for framework in _frameworks.ALL for graph in framework.graphs]


def _dumped() -> list[Graph]:
    found = _FLAG.search(os.environ.get("XLA_FLAGS", ""))
    pattern = found and f"{glob.escape(found[1] or found[2])}/module_*.before_optimizations.txt"
    paths = sorted(glob.glob(pattern)) if pattern else []
    return [functools.partial(Path(path).read_text, errors="replace") for path in paths]


def explain(earlier: int, has_new_functions: bool) -> Difference | None:
    """Say how a graph that the block compiled differs from the nearest one before it.

    ``earlier`` is the number of graphs that were compiled before the block.
    """
    every, found = graphs(), None
    text = functools.cache(lambda index: every[index]())
    parsed = functools.cache(lambda index: _parse(text(index)))
    for index in range(earlier, len(every))[:_MOST_COMPARED]:
        before, new = range(index)[-_MOST_COMPARED:][::-1], parsed(index)
        equal = [other for other in before if parsed(other) == new]
        if new and equal and has_new_functions:
            return Difference("nothing changed", NEW_FUNCTION)
        if new and _kept() and any(_is_the_same(text(index), text(other)) for other in equal):
            return Difference("nothing changed", _FORGOTTEN)
        if others := [parsed(other) for other in before if other not in equal]:
            old = min(others, key=lambda graph: _distance(graph, new))
            if not _distance(old, new)[0]:
                return _changed_numbers(old, new)
            found = found or _changed_operations(old, new)
    return found


def _is_the_same(*texts: str) -> bool:
    """Whether two graphs are equal, even in their names and their instructions' operands."""
    parts = (
        (text.partition("\n")[0], _INSTRUCTION.findall(_PLACES.sub("", text))) for text in texts
    )
    return next(parts) == next(parts)


def _parse(text: str) -> list[_Operation]:
    return [
        _Operation(
            name,
            _LAYOUT.sub("", shape),
            operands if name == "constant" else _NAMES.sub("", attributes),
        )
        for shape, name, operands, attributes in _INSTRUCTION.findall(text)
    ]


def _distance(old: list[_Operation], new: list[_Operation]) -> tuple[int, int]:
    """Count the operations that two graphs do not share: by name, and then in every detail."""
    names = ([op.name for op in graph] for graph in (old, new))
    return _unshared(*names), _unshared(old, new)


def _unshared(*both: Sequence[Hashable]) -> int:
    one, other = map(Counter, both)
    return (one - other).total() + (other - one).total()


def _changed_numbers(old: list[_Operation], new: list[_Operation]) -> Difference:
    pairs = [(a, b) for a, b in zip(old, new, strict=True) if a != b and a.name == b.name]
    if shapes := [(a, b) for a, b in pairs if a.shape != b.shape]:
        a, b = min(shapes, key=lambda pair: pair[0].name != "parameter")
        what = "an input" if a.name == "parameter" else f"a {a.name}"
        if a.shape.partition("[")[2] == b.shape.partition("[")[2]:
            return Difference(f"{what} was {a.shape} and is now {b.shape}", "a dtype changed.")
        return Difference(
            f"{what} was {a.shape} and is now {b.shape}",
            "a shape changed. Pad to a few fixed sizes.",
        )
    if pairs:
        a, b = pairs[0]
        return Difference(
            f"a {a.name} was {a.numbers} and is now {b.numbers}",
            "a Python number is baked into the graph. Keep it in a tensor.",
        )
    return Difference("its operations are in another order", "the code took another path.")


def _changed_operations(old: list[_Operation], new: list[_Operation]) -> Difference:
    before, after = (Counter(op.name for op in graph) for graph in (old, new))
    changes = [
        f"{word} {', '.join(f'{n} {name}' for name, n in counts.most_common(4))}"
        for word, counts in (("adds", after - before), ("drops", before - after))
        if counts
    ]
    # torch_xla passes most numbers in as inputs, but 0 and 1 are constants.
    if {*(after - before), *(before - after)} == {"constant", "parameter"}:
        cause = "a Python number, such as 0 or 1, is baked into the graph. Keep it in a tensor."
    else:
        cause = "the code took another path, or the graph ends in another place. Warm it up first."
    return Difference(f"it {' and '.join(changes)}", cause)
