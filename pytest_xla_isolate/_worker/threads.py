"""A test's process: runs the body once per device, where a process drives two (TPU v2 and v3).

pytest cannot run one test twice at once, so the threads share one setup, one teardown and one
report. That report gets the error which explains their combined outcome, so that one thread's
skip or expected failure never hides the other's real one.
"""

import asyncio
import contextlib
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
from .._frameworks.base import RankRuntime
from .._model.outcome import Finding, Kind, Outcome, Verdict, combine, decide
from .fixtures import THREAD
from .thread_fixtures import Values

_FOR_THE_SIBLING = 0.5  # after a failure; it may be waiting for the thread that failed
_AFTER_A_SKIP = 30.0

_Ended = queue.SimpleQueue[tuple[int, list[BaseException]]]


class ThreadPerRank:
    """A plugin that replaces the call of each test with one thread for each rank."""

    def __init__(self, runtime: RankRuntime) -> None:
        self._runtime = runtime
        self.failed_rank: int | None = None
        self._skipped_unevenly = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        clones = [copy_for_a_thread(item) for _ in self._runtime.ranks]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(item), "runtest", lambda: self._run_all(item, clones))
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

    def _run_all(self, item: pytest.Item, clones: list[pytest.Item]) -> None:
        __tracebackhide__ = True
        ended = _Ended()
        for rank, clone in zip(self._runtime.ranks, clones, strict=True):
            name, arguments = f"rank {rank}", (rank, clone, ended)
            threading.Thread(target=self._run, args=arguments, name=name, daemon=True).start()
        outcome = _await_threads(item, ended, len(clones))
        if outcome.verdict is Verdict.PASSED:
            return
        # Only one error can be raised, and a skip would not show what else went wrong.
        first = min(outcome.causes, key=lambda each: each.kind is not Kind.FAILURE)
        self.failed_rank = first.participant
        self._skipped_unevenly = any(each.kind is Kind.SKIP for each in outcome.failures)
        if first.kind is Kind.SKIP and self._skipped_unevenly:
            pytest.fail(f"skipped, while other ranks did not: {first.cause}", pytrace=False)
        raise first.cause

    def _run(self, rank: int, clone: Any, ended: _Ended) -> None:
        __tracebackhide__ = True
        THREAD.rank, THREAD.values = rank, Values(getattr(clone, "instance", None))
        errors = []
        try:
            self._runtime.enter_thread(rank)
            if hasattr(clone, "funcargs"):
                clone.funcargs = {k: THREAD.values.resolve(v) for k, v in clone.funcargs.items()}
            _run_body(clone)
        except BaseException as error:
            errors.append(error)
        errors += [*unittest_errors(clone), *THREAD.values.finalize()]
        try:
            self._runtime.leave(rank)  # first: once all have ended, the round is over
        finally:
            ended.put((rank, errors))


def _await_threads(item: pytest.Item, ended: _Ended, count: int) -> Outcome[BaseException]:
    outcomes: list[Outcome[BaseException]] = []
    patience = None
    with contextlib.suppress(queue.Empty):
        while len(outcomes) < count:
            rank, errors = ended.get(timeout=patience)
            findings = [Finding(_kind(item, error), error, rank, len(outcomes)) for error in errors]
            outcomes.append(decide(findings))
            if findings and patience is None:
                patience = _AFTER_A_SKIP if findings[0].kind is Kind.SKIP else _FOR_THE_SIBLING
    # A thread that is still running is waiting for one that has a finding.
    return combine([*outcomes, decide([], count - len(outcomes))])


def _kind(item: pytest.Item, error: BaseException) -> Kind:
    if isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest":
        return Kind.SKIP
    if isinstance(error, RankLeft):
        return Kind.SECONDARY
    raises = xfail.raises if (xfail := applicable_xfail(item)) else None
    if isinstance(raises, type | tuple):
        named = isinstance(error, raises)
    else:  # pytest.RaisesExc or RaisesGroup
        named = raises is not None and raises.matches(error)
    return Kind.XFAIL if named or isinstance(error, pytest.xfail.Exception) else Kind.FAILURE


def _run_body(clone: Any) -> None:
    __tracebackhide__ = True
    claimed = clone.get_closest_marker("asyncio") and not is_unittest(clone)
    if claimed and inspect.iscoroutinefunction(clone.obj):
        # pytest-asyncio has one event loop for the test, and a loop belongs to one thread.
        asyncio.run(clone.obj(**{name: clone.funcargs[name] for name in argument_names(clone)}))
    else:
        clone.runtest()
