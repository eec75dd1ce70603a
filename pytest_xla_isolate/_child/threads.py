"""A test's process: runs the body once per device, where a process drives two (TPU v2 and v3).

pytest cannot run one test twice at once, so the threads share one setup and one teardown. The
exceptions are ``xla_rank``, ``xla_device`` and the fixtures that take them: a model that was
moved to the other thread's device would be silently wrong. pytest gets a placeholder for each of
those, and each thread makes its own value just before the body, and finalizes it just after.
"""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import pytest

from .. import _compat
from .._fixtures import THREAD
from .seat import Occupant

_PER_RANK = ("xla_rank", "xla_device")
_FOR_THE_SIBLING = 0.5  # after a failure; it may be waiting for the thread that failed


@dataclass(eq=False)
class _Placeholder:
    name: str
    function: Callable[[Any], Callable[..., Any]]  # given the thread's instance of the test class
    arguments: dict[str, Any]


class ThreadPerRank:
    def __init__(self, occupant: Occupant) -> None:
        self._occupant = occupant
        self.failed_rank: int | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Placeholder | None:
        arguments = {name: request.getfixturevalue(name) for name in fixturedef.argnames}
        takes_one = any(isinstance(value, _Placeholder) for value in arguments.values())
        if not takes_one and fixturedef.argname not in _PER_RANK:
            return None
        if "request" in arguments:
            arguments["request"] = request
        function = functools.partial(_compat.fixture_function, fixturedef, request)
        placeholder = _Placeholder(fixturedef.argname, function, arguments)
        _compat.set_fixture_value(fixturedef, request, placeholder)
        return placeholder

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        twins = [_compat.twin_for_a_thread(item) for _ in self._occupant.ranks]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(item), "runtest", lambda: self._run_all(twins))
            return (yield)

    def pytest_runtest_teardown(self) -> None:
        self.failed_rank = None

    def _run_all(self, twins: list[pytest.Item]) -> None:
        __tracebackhide__ = True
        ended: queue.SimpleQueue[tuple[int, BaseException | None]] = queue.SimpleQueue()
        for rank, twin in zip(self._occupant.ranks, twins, strict=True):
            arguments = rank, twin, ended.put
            threading.Thread(
                target=self._run, args=arguments, name=f"rank {rank}", daemon=True
            ).start()
        errors: dict[int, BaseException] = {}
        limit = None
        with contextlib.suppress(queue.Empty):
            for _ in twins:
                rank, error = ended.get(timeout=limit and max(limit - time.monotonic(), 0))
                if error is not None:
                    errors[rank] = error
                    if not _is_skip(error):
                        limit = time.monotonic() + _FOR_THE_SIBLING
        skips = [rank for rank, error in errors.items() if _is_skip(error)]
        if 0 < len(skips) < len(twins) and all(
            rank in skips or type(error).__name__ == "RankLeft" for rank, error in errors.items()
        ):
            self.failed_rank = skips[0]
            pytest.fail(f"skipped, while other ranks did not: {errors[skips[0]]}", pytrace=False)
        for rank in sorted(errors, key=skips.__contains__):
            self.failed_rank = rank
            raise errors[rank]

    def _run(
        self, rank: int, twin: Any, report: Callable[[tuple[int, BaseException | None]], None]
    ) -> None:
        __tracebackhide__ = True
        THREAD.rank = rank
        try:
            self._occupant.enter_thread(rank)
            with contextlib.ExitStack() as finalizers:
                resolve = functools.partial(
                    _resolve, {}, finalizers, getattr(twin, "instance", None)
                )
                if hasattr(twin, "funcargs"):
                    twin.funcargs = {name: resolve(value) for name, value in twin.funcargs.items()}
                _run_body(twin)
        except BaseException as error:
            report((rank, error))
        else:
            report((rank, None))
        self._occupant.leave(rank)


def _is_skip(error: BaseException) -> bool:
    return isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest"


def _run_body(twin: Any) -> None:
    __tracebackhide__ = True
    function = getattr(twin, "obj", None)
    if inspect.iscoroutinefunction(function) and not _compat.is_unittest(twin):
        # An async plugin has one event loop for the test, and a loop belongs to one thread.
        asyncio.run(
            function(**{name: twin.funcargs[name] for name in _compat.argument_names(twin)})
        )
    else:
        twin.runtest()
        _compat.raise_unittest_error(twin)


def _resolve(
    made: dict[_Placeholder, Any], finalizers: contextlib.ExitStack, instance: Any, value: Any
) -> Any:
    __tracebackhide__ = True
    if not isinstance(value, _Placeholder):
        return value
    if value not in made:
        function = value.function(instance)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            pytest.fail(
                f"the async fixture {value.name} cannot be made once per thread", pytrace=False
            )
        arguments = {k: _resolve(made, finalizers, instance, v) for k, v in value.arguments.items()}
        made[value] = function(**arguments)
        if inspect.isgeneratorfunction(function):
            generator = made[value]
            made[value] = next(generator)
            finalizers.callback(next, generator, None)
    return made[value]
