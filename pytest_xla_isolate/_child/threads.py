"""A test's process: runs the body once per device, where a process drives two (TPU v2 and v3).

pytest cannot run one test twice at once, so the threads share one setup, one teardown and one
report. That report gets the error which matters most, so that one thread's skip or expected
failure never hides the other's real one.
"""

import asyncio
import contextlib
import enum
import inspect
import queue
import threading
from collections.abc import Generator
from typing import Any

import pytest

from .._compat import (
    applicable_xfail,
    argument_names,
    copy_for_a_thread,
    is_unittest,
    unittest_errors,
)
from .._errors import RankLeft
from .._fixtures import THREAD
from .._frameworks.base import RankRuntime
from .rank_fixtures import Values

_FOR_THE_SIBLING = 0.5  # after a failure; it may be waiting for the thread that failed
_AFTER_A_SKIP = 30.0

_Ended = queue.SimpleQueue[tuple[int, list[BaseException]]]


class _Kind(enum.IntEnum):
    FAILURE = enum.auto()
    SKIP = enum.auto()
    EXPECTED = enum.auto()
    KNOCK_ON = enum.auto()


class ThreadPerRank:
    def __init__(self, occupant: RankRuntime) -> None:
        self._occupant = occupant
        self.failed_rank: int | None = None
        self._skipped_unevenly = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        twins = [copy_for_a_thread(item) for _ in self._occupant.ranks]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(item), "runtest", lambda: self._run_all(item, twins))
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._skipped_unevenly and hasattr(report, "wasxfail"):  # which no xfail mark covers
            del report.wasxfail
            report.outcome = "failed"
        return report

    def pytest_runtest_teardown(self) -> None:
        self.failed_rank, self._skipped_unevenly = None, False

    def _run_all(self, item: pytest.Item, twins: list[pytest.Item]) -> None:
        __tracebackhide__ = True
        ended = _Ended()
        for rank, twin in zip(self._occupant.ranks, twins, strict=True):
            name, arguments = f"rank {rank}", (rank, twin, ended)
            threading.Thread(target=self._run, args=arguments, name=name, daemon=True).start()
        errors: list[tuple[_Kind, int, BaseException]] = []
        patience = None
        with contextlib.suppress(queue.Empty):
            for _ in twins:
                rank, raised = ended.get(timeout=patience)
                errors += [(_kind(item, error), rank, error) for error in raised]
                if errors:
                    patience = _AFTER_A_SKIP if errors[0][0] == _Kind.SKIP else _FOR_THE_SIBLING
        if not errors:
            return
        kind, self.failed_rank, error = min(errors, key=lambda entry: entry[0])
        skipped = {rank for each, rank, _ in errors if each == _Kind.SKIP}
        self._skipped_unevenly = 0 < len(skipped) < len(twins)
        if kind == _Kind.SKIP and self._skipped_unevenly:
            pytest.fail(f"skipped, while other ranks did not: {error}", pytrace=False)
        raise error

    def _run(self, rank: int, twin: Any, ended: _Ended) -> None:
        __tracebackhide__ = True
        THREAD.rank, THREAD.values = rank, Values(getattr(twin, "instance", None))
        errors = []
        try:
            self._occupant.enter_thread(rank)
            if hasattr(twin, "funcargs"):
                twin.funcargs = {k: THREAD.values.resolve(v) for k, v in twin.funcargs.items()}
            _run_body(twin)
        except BaseException as error:
            errors.append(error)
        ended.put((rank, [*errors, *unittest_errors(twin), *THREAD.values.finalize()]))
        self._occupant.leave(rank)


def _kind(item: pytest.Item, error: BaseException) -> _Kind:
    if isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest":
        return _Kind.SKIP
    if isinstance(error, RankLeft):
        return _Kind.KNOCK_ON
    raises = xfail.raises if (xfail := applicable_xfail(item)) else None
    if isinstance(raises, type | tuple):
        named = isinstance(error, raises)
    else:  # pytest.RaisesExc or RaisesGroup
        named = raises is not None and raises.matches(error)
    return _Kind.EXPECTED if named or isinstance(error, pytest.xfail.Exception) else _Kind.FAILURE


def _run_body(twin: Any) -> None:
    __tracebackhide__ = True
    claimed = twin.get_closest_marker("asyncio") and not is_unittest(twin)
    if claimed and inspect.iscoroutinefunction(twin.obj):
        # pytest-asyncio has one event loop for the test, and a loop belongs to one thread.
        asyncio.run(twin.obj(**{name: twin.funcargs[name] for name in argument_names(twin)}))
    else:
        twin.runtest()
