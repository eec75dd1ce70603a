"""Any process: the message of an exceeded budget. It is short however long the block ran."""

from collections import Counter
from typing import NamedTuple

from .._frameworks.base import NEW_FUNCTION
from .._model.costs import Costs, counted
from . import dumps

_LINES_IN_ALL = 8  # of the user's
PENDING = "work left pending"
_UNSEEN = "at a line that cannot be seen, as in eager mode"


class Spending(NamedTuple):
    """A line of the user's, and what it spent."""

    name: str  # a field of ``Costs``
    line: str
    what: str
    why: str = ""


def excess(spent: Costs, limits: Costs, lines: Counter[Spending], earlier: int) -> str:
    """Write the message. ``earlier`` is the number of graphs compiled before the block."""
    names, text = spent.above(limits), []
    for name in names:
        count = getattr(spent, name)
        own: Counter[Spending] = Counter()
        for spending in lines:
            if spending.name == name:
                own[spending._replace(why="")] += lines[spending]
        shown = own.most_common(_LINES_IN_ALL // len(names))
        text.append(f"{counted(count, name)}, but the budget allows {getattr(limits, name)}")
        for spending, n in shown:
            text.append(
                f"  {n} x {f'{spending.what} ' if spending.what else ''}at {_cut(spending.line)}"
            )
        if (rest := count - sum(n for _, n in shown)) > 0:
            text.append(f"  {rest} x {'at other lines' if len(own) > len(shown) else _UNSEEN}")
        text += (f"  {_cut(line)}" for line in _cause(name, own, lines, earlier))
    return "\n".join(text)


def _cause(name: str, own: Counter[Spending], lines: Counter[Spending], earlier: int) -> list[str]:
    if name == "traces":
        reasons = {spending.what: spending.why for spending in lines if spending.why}
        return [
            f"{function} was traced again: {' '.join(why.split())}"
            for function, why in [*reasons.items()][:3]
        ] or [_likely("this is the function's first trace. Warm it up before the block.")]
    if own and all(spending.what == PENDING for spending in own):
        return [
            _likely(
                "a step has no torch_xla.sync(), so its graph grows. End each with one."
                " If a loader syncs it, the graph has changed: sync in the block to see how."
            )
        ]
    if name == "compiles":
        has_new_functions = any(spending.why == NEW_FUNCTION for spending in lines)
        if found := dumps.explain(earlier, has_new_functions):
            return [f"Against the nearest earlier graph, {found.what}.", _likely(found.cause)]
        if has_new_functions:
            return [_likely(dumps.NEW_FUNCTION)]
        if dumps.graphs():
            return [_likely("this graph had not run before. Warm it up before the block.")]
        return ["Graphs are compared only in an isolated test whose own file has xla_budget."]
    if name == "fallbacks":
        return [_likely("XLA has no such operation, or its result's shape depends on the values.")]
    reads = {spending.line for spending in lines if spending.name == "transfers"}
    repeated = any(n > 1 and spending.line in reads for spending, n in own.items())
    if any(spending.name == "fallbacks" and spending.line in reads for spending in lines):
        return [_likely("an operation fell back to the CPU, which reads its inputs.")]
    if repeated:
        return [_likely("a value is read inside a loop. Keep it on the device until the end.")]
    if any(spending.line in reads for spending in own):
        return [_likely("a value is read, which also runs the graph that computes it.")]
    if name == "graphs":
        return [_likely("more syncs than steps. Work left pending counts as one.")]
    return []


def _likely(cause: str) -> str:
    return f"Likely cause: {cause}"


def _cut(line: str) -> str:
    return line if len(line) <= 200 else f"{line[:197]}..."
