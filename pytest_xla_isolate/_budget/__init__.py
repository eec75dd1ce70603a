"""Any process: ``xla_budget``, which holds a block of a test to limits on its costs.

The counts are the frameworks' own totals, before and after the block. The lines are gathered
apart, so one that we miss makes a report poorer, and never a count lower. A budget only
watches: it runs nothing, so a program does under it what it does without it.
"""

import contextlib
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from .. import _frameworks
from .._frameworks.base import Framework, when_imported
from .._frameworks.user_lines import call_site
from .._model.costs import Costs
from . import dumps, report

__tracebackhide__ = True

_F = TypeVar("_F", bound=Callable[..., Any])
_open: list["xla_budget"] = []


class xla_budget(contextlib.ContextDecorator):
    """Fail if a block, or each call of a function, spends more than this.

    A keyword that is left out is not limited. ``with xla_budget() as spent`` gives the counts, as
    the attributes ``compiles``, ``graphs``, ``transfers``, ``fallbacks`` and ``traces``.
    """

    def __init__(
        self,
        *,
        compiles: int | None = None,
        graphs: int | None = None,
        transfers: int | None = None,
        fallbacks: int | None = None,
        traces: int | None = None,
    ) -> None:
        self._limits = Costs(compiles, graphs, transfers, fallbacks, traces)
        for name, limit in self._limits._asdict().items():
            if limit is not None and (type(limit) is not int or limit < 0):
                raise ValueError(
                    f"xla_budget({name}={limit!r}): expected a whole number, 0 or more"
                )
        self._at_entry: dict[Framework, Costs] = {}
        self._final: Costs | None = Costs()  # None while the block runs
        self._lines: Counter[report.Spending] = Counter()
        self._earlier_graphs = 0

    def __call__(self, function: _F) -> _F:
        if inspect.isclass(function) or _runs_later(function):
            raise TypeError("xla_budget decorates only a plain function. Use a `with` block in it.")
        return super().__call__(function)

    def _recreate_cm(self) -> "xla_budget":  # ContextDecorator's, so that calls can overlap
        return xla_budget(**self._limits._asdict())

    def __enter__(self) -> "xla_budget":
        if self in _open:
            raise RuntimeError("This xla_budget is already open. Make another for the inner block.")
        _watch_frameworks()
        self._pending = _pending_work()
        self._at_entry = {framework: framework.spent() for framework in _frameworks.imported()}
        self._workers = _workers()
        self._final, self._lines, self._earlier_graphs = None, Counter(), len(dumps.graphs())
        _open.append(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        is_done = kind is None or issubclass(kind, SystemExit)  # as a script ends
        _open.remove(self)
        spent = self._final = self._spent()
        if is_done and (left := _pending_work()) not in ("", self._pending):
            is_new = not any(framework.has_compiled(left) for framework in _started())
            owed = Costs(compiles=int(is_new), graphs=1)
            spent = self._final = Costs.total([spent, owed])
            for name in owed.above(Costs()):
                self._lines[report.Spending(name, call_site(), report.PENDING)] += 1
        if is_done and not _started() and _workers() != self._workers:
            raise RuntimeError(
                "xla_budget counts only for its own process, and this block left the device to"
                " others. Put the budget in the worker, or use @xla_spawn."
            )
        if is_done and (exceeded := spent.above(self._limits)):
            for name in exceeded:
                self._count(name)
            raise AssertionError(
                report.excess(spent, self._limits, self._lines, self._earlier_graphs)
            )

    def _spent(self) -> Costs:
        if self._final:
            return self._final
        spent = Costs.total(
            framework.spent().since(self._at_entry.get(framework, Costs()))
            for framework in _frameworks.imported()
        )
        # Only without a runtime does ``spent`` give 0 for traces that it cannot count.
        return spent._replace(traces=None) if not _started() and _blind_to("traces") else spent

    def _count(self, name: str) -> int:
        count: int | None = getattr(self._spent(), name)
        if count is None:
            raise RuntimeError(f"xla_budget cannot count {name} with {_blind_to(name)} here.")
        return count

    @property
    def compiles(self) -> int:
        return self._count("compiles")

    @property
    def graphs(self) -> int:
        return self._count("graphs")

    @property
    def transfers(self) -> int:
        return self._count("transfers")

    @property
    def fallbacks(self) -> int:
        return self._count("fallbacks")

    @property
    def traces(self) -> int:
        return self._count("traces")

    def __repr__(self) -> str:
        return repr(self._spent())


def _runs_later(function: object) -> bool:
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(is_one(function) for is_one in kinds)


def _workers() -> object:
    """Return a value that changes whenever a child process starts or ends."""
    import multiprocessing  # slow to import, and most runs never get here

    return set(multiprocessing.active_children()), os.times().children_user


def _started() -> list[Framework]:
    return [framework for framework in _frameworks.imported() if framework.runtime_started()]


def _blind_to(name: str) -> str | None:
    """The name of a framework in use that cannot measure that count."""
    counts = {f.module: f.spent() if _started() else f.costs() for f in _frameworks.imported()}
    return next((module for module, own in counts.items() if getattr(own, name) is None), None)


def _pending_work() -> str:
    for framework in _started():
        if framework.shares_its_counts():
            raise RuntimeError(
                f"xla_budget cannot count for one thread of a process with several devices:"
                f" {framework.module} counts for the whole process. On TPU v2 and v3, two ranks"
                " share one, so use @xla_isolated there."
            )
    return "".join(framework.pending_work() for framework in _started())


@functools.cache
def _watch_frameworks() -> None:
    def watch(framework: Framework) -> None:
        framework.costs()  # which begins its count
        framework.watch_costs(_spend)

    for framework in _frameworks.ALL:
        when_imported(framework.module, functools.partial(watch, framework))


def _spend(name: str, count: int, what: str, why: str = "") -> None:
    if count > 0 and _open:
        spending = report.Spending(name, call_site(), what, why)
        for budget in _open:
            budget._lines[spending] += count
