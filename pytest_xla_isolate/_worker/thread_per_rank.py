"""A test's process: runs the body once per device, where a process drives two (TPU v2 and v3).

pytest cannot run one test twice at once, so the threads share one setup, one teardown and one
report. That report gets the error which explains their combined outcome, so that one thread's
skip or expected failure never hides the other's real one.

Each thread needs its own ``xla_rank`` and ``xla_device``, and its own value of every fixture that
takes them: a model that was moved to the other thread's device would be silently wrong. pytest
caches one value per fixture, so it gets a placeholder. Each thread makes its own value before the
body, and finalizes it afterwards.
"""

import asyncio
import functools
import inspect
import queue
import sys
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import pytest

from .._compat import (
    applicable_xfail,
    argument_names,
    copy_for_a_thread,
    fixture_function,
    is_pytests_own,
    is_unittest,
    set_fixture_value,
    unittest_errors,
    wrap_getfixturevalue,
)
from .._errors import CollectiveError, RankLeft, names_a_collective_error
from .._frameworks.base import RankRuntime
from .._model import events
from .._model.outcome import Finding, Kind, Outcome, Verdict, combine, decide
from .fixtures import THREAD
from .reporter import EventReporter, Stop

_FOR_THE_SIBLING = 0.5  # after a failure; it may be waiting for the thread that failed
_AFTER_A_SKIP = 30.0
_PER_RANK = ("xla_rank", "xla_device")

_Ended = queue.SimpleQueue[tuple[int, list[BaseException]]]


class ThreadPerRank:
    """A plugin that replaces the call of each test with one thread for each rank."""

    def __init__(self, runtime: RankRuntime, reporter: EventReporter) -> None:
        self._reporter = reporter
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
        outcome = _await_threads(item, ended, len(clones), self._reporter)
        if outcome.verdict is Verdict.PASSED:
            return
        # Only one error can be raised, and a skip would not show what else went wrong.
        first = min(outcome.causes, key=lambda finding: finding.kind is not Kind.FAILURE)
        self.failed_rank = first.participant
        self._skipped_unevenly = any(finding.kind is Kind.SKIP for finding in outcome.failures)
        if first.kind is Kind.SKIP and self._skipped_unevenly:
            pytest.fail(f"skipped, while other ranks did not: {first.cause}", pytrace=False)
        raise first.cause

    def _run(self, rank: int, clone: Any, ended: _Ended) -> None:
        __tracebackhide__ = True
        THREAD.rank, THREAD.values = rank, _Values(getattr(clone, "instance", None))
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
            if first := self._runtime.end_phase(rank, errors[0] if errors else None):
                errors[:1] = [first]
            self._runtime.leave(rank)  # first: once all have ended, the round is over
        finally:
            ended.put((rank, errors))


def _await_threads(
    item: pytest.Item, ended: _Ended, count: int, reporter: EventReporter
) -> Outcome[BaseException]:
    outcomes: list[Outcome[BaseException]] = []
    patience = None
    while len(outcomes) < count:
        try:
            rank, errors = ended.get(timeout=patience)
        except (queue.Empty, Stop) as error:
            if reporter.at_the_prompt and isinstance(error, queue.Empty):
                continue
            if not any(outcome.findings for outcome in outcomes):
                raise
            break
        findings = [Finding(_kind(item, error), error, rank, len(outcomes)) for error in errors]
        outcomes.append(decide(findings))
        kinds = {finding.kind for finding in findings}
        if Kind.FAILURE in kinds:
            patience = _FOR_THE_SIBLING
        elif Kind.SKIP in kinds:
            patience = _AFTER_A_SKIP
        elif Kind.XFAIL in kinds:
            reporter.send(events.XFailing())
    # A thread that is still running is waiting for one that has a finding.
    return combine([*outcomes, decide([], count - len(outcomes))])


def _kind(item: pytest.Item, error: BaseException) -> Kind:
    if isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest":
        return Kind.SKIP
    if isinstance(error, RankLeft):
        return Kind.SECONDARY
    if isinstance(error, pytest.xfail.Exception):
        return Kind.XFAIL
    if (xfail := applicable_xfail(item)) is None or item.config.option.runxfail:
        return Kind.FAILURE
    if isinstance(error, CollectiveError) and not names_a_collective_error(xfail.raises, error):
        return Kind.FAILURE
    if isinstance(xfail.raises, type | tuple):
        expected = isinstance(error, xfail.raises)
    else:  # pytest.RaisesExc or RaisesGroup
        expected = xfail.raises is None or xfail.raises.matches(error)
    return Kind.XFAIL if expected else Kind.FAILURE


def _run_body(clone: Any) -> None:
    __tracebackhide__ = True
    claimed = clone.get_closest_marker("asyncio") and not is_unittest(clone)
    if claimed and inspect.iscoroutinefunction(clone.obj):
        # pytest-asyncio has one event loop for the test, and a loop belongs to one thread.
        asyncio.run(clone.obj(**{name: clone.funcargs[name] for name in argument_names(clone)}))
    else:
        clone.runtest()


@dataclass(eq=False)
class _Placeholder:
    """What pytest caches in the place of a per-thread fixture: how to make its value."""

    name: str
    function: Callable[[Any], Callable[..., Any]]  # given the thread's instance of the test class
    arguments: dict[str, Any]


class Placeholders:
    """A plugin that answers for the fixtures that differ between threads."""

    def __init__(self) -> None:
        self._per_rank_requests: list[Any] = []
        wrap_getfixturevalue(self._resolving)

    def _resolving(self, lookup: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        one_at_a_time = threading.RLock()

        def getfixturevalue(request: Any, name: str) -> Any:
            __tracebackhide__ = True
            with one_at_a_time:
                value = lookup(request, name)
            caller = sys._getframe(1)
            is_the_users = not is_pytests_own(caller) and caller.f_globals is not globals()
            if not (isinstance(value, _Placeholder) and is_the_users):
                return value
            of_a_rank = request.fixturename is None or request in self._per_rank_requests
            if not of_a_rank or not hasattr(THREAD, "values"):
                pytest.fail(
                    f"{name} differs between this process's threads: take it as an argument"
                )
            return THREAD.values.resolve(value)

        return getfixturevalue

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Placeholder | None:
        arguments = {name: request.getfixturevalue(name) for name in fixturedef.argnames}
        takes_one = any(isinstance(value, _Placeholder) for value in arguments.values())
        if not takes_one and fixturedef.argname not in _PER_RANK:
            return None
        self._per_rank_requests.append(request)
        function = functools.partial(fixture_function, fixturedef, request)
        placeholder = _Placeholder(fixturedef.argname, function, arguments)
        set_fixture_value(fixturedef, request, placeholder)
        return placeholder


class _Values:
    """One thread's values for the placeholders."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._made: dict[_Placeholder, Any] = {}
        self._open: list[tuple[str, Generator[Any]]] = []

    def resolve(self, value: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(value, _Placeholder):
            return value
        if value not in self._made:
            function = value.function(self._instance)
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                pytest.fail(f"the async fixture {value.name} cannot be made once per thread")
            made = function(
                **{name: self.resolve(argument) for name, argument in value.arguments.items()}
            )
            if inspect.isgeneratorfunction(function):
                generator, made = made, next(made)
                self._open.append((value.name, generator))
            self._made[value] = made
        return self._made[value]

    def finalize(self) -> list[BaseException]:
        """Run the fixtures' teardowns, and return their errors."""
        errors = []
        for name, generator in reversed(self._open):
            try:
                for _ in generator:
                    pytest.fail(f"the fixture {name} has more than one 'yield'")
            except BaseException as error:
                errors.append(error)
        return errors
