"""A test's process: our part in each of setup, call and teardown."""

import contextlib
import gc
import os
import sys
from collections.abc import Generator

import pytest

from .._compat import applicable_xfail, before_tear_down, is_from_a_cases_tear_down
from .._errors import CollectiveError, names_a_collective_error
from .._model import events
from .._model.job import Run
from .._process.memory import OwnMemory
from .entry import EntryCheck
from .fixtures import RUNTIME
from .reporter import EventReporter, Stop
from .usage import UsageMeter

COMMAND = pytest.StashKey[Run]()  # on the item
METER = pytest.StashKey[UsageMeter]()
_CALLED = pytest.StashKey[bool]()
_NOTHING = contextlib.nullcontext()


class Phases:
    """A plugin that announces each phase, checks the body's entry, and lets a test be stopped."""

    def __init__(self, reporter: EventReporter) -> None:
        self.exit_code = 0  # that the process is to end with
        self._reporter = reporter
        self.memory = OwnMemory(forked=False)
        self._interruptible = False
        self._stop_requested = False

    def stop(self, *_: object) -> None:
        """The handler of the signal to stop. It ends setup or call, and leaves teardown alone."""
        __tracebackhide__ = True
        self._stop_requested = True
        if self._interruptible:
            self._interruptible = False
            raise Stop("stopped by the pytest process")

    def _phase(
        self,
        item: pytest.Item,
        name: events.When,
        context: contextlib.AbstractContextManager[None] = _NOTHING,
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._reporter.send(events.Phase(name))
        item.config.stash[RUNTIME].begin_phase(name)
        try:
            self._interruptible = name != "teardown"
            if self._stop_requested:
                self.stop()
            with context:
                return (yield)
        finally:
            self._interruptible = False
            if self._reporter.is_a_copy():
                # It would tear down the original's fixtures, and go on as a second pytest.
                os._exit(_code_of(sys.exc_info()[1]))

    def _weigh(self, item: pytest.Item) -> None:
        """Send this process's memory use, since a quick test ends before anyone looks."""
        if item.stash[COMMAND].has_a_memory_limit:
            with contextlib.suppress(Exception):  # the test may have patched open()
                self._reporter.send(self.memory.measure())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._weigh(item)
        try:
            return (yield from self._phase(item, "setup"))
        finally:
            self._weigh(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._reporter.expectations(item)  # a fixture may have added an xfail mark
        send, ranks = self._reporter.send, item.config.stash[RUNTIME].ranks
        meter, pid = item.stash[METER], os.getpid()

        def entered() -> None:
            send(events.Entered())
            # A case's setUp is over only now. But another thread may have begun already.
            if len(ranks) == 1 and os.getpid() == pid:
                meter.enter_body()

        def left() -> None:
            meter.leave_body()
            if item.stash[COMMAND].expects_exit:  # only the body may give that code
                send(events.Phase("teardown"))

        check = EntryCheck(item, len(ranks), entered, self._reporter.traces.directory)
        if len(ranks) == 1:
            before_tear_down(item, left)
        meter.enter_body()
        if not check.applies:
            send(events.Entered())
        try:
            return (yield from self._phase(item, "call", check.watching()))
        finally:
            item.stash[_CALLED] = True  # only now: a subtest's report must not find it
            meter.leave_body()
            self._weigh(item)
            if check.doubt:
                send(events.Entered(check.doubt))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        item.config.stash[RUNTIME].end_round()
        if item.stash[COMMAND].then is None:
            # pytest finds an error in a cycle's __del__ as its session ends, too late for us.
            gc.collect()
        try:
            return (yield from self._phase(item, "teardown"))
        finally:
            self._weigh(item)

    # Runs after unittest's, which has put a case's exception into ``call``.
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        ends_the_call = call.when == "call" and _CALLED in item.stash
        if (
            item.stash[COMMAND].expects_exit
            and isinstance(error, SystemExit)
            and ends_the_call
            and not is_from_a_cases_tear_down(error)
        ):
            self.exit_code = _code_of(error)
            self._reporter.send(events.Leaving(self.exit_code))
            call.excinfo = None
        if call.when != "call" or ends_the_call:
            self._end_phase(item, call)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_despite_xfail(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A collective's error stands for a hang, which only a mark that names it expects."""
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, CollectiveError) and hasattr(report, "wasxfail"):
            xfail = applicable_xfail(item)
            if not (xfail and names_a_collective_error(xfail.raises, error)):
                del report.wasxfail
                report.outcome = "failed"
        return report

    def _end_phase(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        __tracebackhide__ = True
        runtime = item.config.stash[RUNTIME]
        error = raised = call.excinfo.value if call.excinfo else None
        for rank in runtime.ranks if call.when != "call" or len(runtime.ranks) == 1 else ():
            error = runtime.end_phase(rank, error)  # in a call, each of several threads does this
        if error is not None and error is not raised:
            try:
                raise error
            except BaseException:
                call.excinfo = pytest.ExceptionInfo.from_current()

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the pytest process keeps the deadline


def _code_of(error: BaseException | None) -> int:
    """The exit code of an interpreter that ends with ``error``."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    return int(error is not None)
