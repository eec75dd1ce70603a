"""A test's process: the graphs that XLA has compiled, and how one differs from those before it.

A framework forgets a graph as it runs it, and to describe each in advance would slow every step.
XLA itself can write out the ones that it compiles, but must be told so before its runtime starts.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

_FLAG = re.compile(r"""--xla_dump_to=(?:"([^"]*)"|(\S+))""")
_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_LAYOUT = re.compile(r"(?<=\])\{[^}]*\}")
_NAMES = re.compile(r",? ?(\w+=%[\w.-]+|metadata=\{.*\})")  # which differ in equal graphs
_MOST_COMPARED = 30


class _Operation(NamedTuple):
    """One instruction of a graph, without its operands."""

    name: str
    shape: str
    numbers: str  # a constant's value, or attributes such as the bounds of a slice


class Difference(NamedTuple):
    """What set a graph apart, and what that usually comes from."""

    what: str
    cause: str


def files() -> list[str]:
    """In the order in which they were compiled."""
    found = _FLAG.search(os.environ.get("XLA_FLAGS", ""))
    pattern = found and f"{glob.escape(found[1] or found[2])}/module_*.before_optimizations.txt"
    return sorted(glob.glob(pattern)) if pattern else []


def explain(earlier: list[str]) -> Difference | None:
    """Of the graphs compiled since ``earlier`` were, the first that is like one before it."""
    every, found = files(), None
    graphs: dict[str, list[_Operation]] = {}
    for path in [dump for dump in every if dump not in earlier][:_MOST_COMPARED]:
        before = every[: every.index(path)][-_MOST_COMPARED:]
        graphs |= {dump: _parse(dump) for dump in [*before, path] if dump not in graphs}
        new = graphs[path]
        if others := [graphs[dump] for dump in reversed(before) if graphs[dump] != new]:
            old = min(others, key=lambda graph: _distance(graph, new))
            if not _distance(old, new)[0]:
                return _changed_numbers(old, new)
            found = found or _changed_operations(old, new)
    return found


def _parse(path: str) -> list[_Operation]:
    text = Path(path).read_text(errors="replace")
    return [
        _Operation(
            name,
            _LAYOUT.sub("", shape),
            operands if name == "constant" else _NAMES.sub("", attributes),
        )
        for shape, name, operands, attributes in _INSTRUCTION.findall(text)
    ]


def _distance(old: list[_Operation], new: list[_Operation]) -> tuple[int, int]:
    """In operations, and then in their shapes and numbers too."""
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
