"""A test's process: follows the pytest process's orders, and runs the test under pytest's hooks.

It calls the whole ``pytest_runtest_protocol`` hook, because assertion diffs and warning filters
live in that hook's wrappers.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Generator

import pytest

from .. import _compat, _events, _frameworks, _orders
from .._errors import NO_PDB
from .._fixtures import ISOLATED_HERE, RANK, WORLD_SIZE
from .._process import wire
from .._process.template import Work, change_environment
from .._process.traces import STOP_SIGNAL, Traces
from .._proof.witness import Witness
from . import workers
from .relay import Relay, Stop
from .seat import Occupant

# These would fork or retry in this process. Each attempt gets a new one instead.
_OTHER_RUNNERS = ("pytest_forked", "pytest_rerunfailures")
Find = Callable[[_orders.Address], pytest.Item]
_NOTHING = contextlib.nullcontext()


class NotFound(Exception):
    """This process did not collect exactly the test that it is to run."""


def prepare_template(session: pytest.Session, for_ranks: bool, find: Find | None = None) -> Work:
    """Do once, in the template, what each of its forks would otherwise repeat."""
    for framework in _frameworks.imported():
        framework.prepare_template(for_ranks)
    runner = Runner(session, find or (lambda address: session.items[address[0]]), forked=True)

    def work(connection: socket.socket, traces: Traces) -> int:
        traces.record_stacks()
        _compat.capture_into(session.config, traces.stdout, traces.stderr)
        code = runner.serve(wire.Channel(connection, _orders.Order), traces)
        if capture := session.config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()  # for what exit handlers print
        _compat.release_logging()  # or what they log, torch_xla's late errors too, is lost
        return code

    return work


class Runner:
    def __init__(self, session: pytest.Session, find: Find, forked: bool) -> None:
        self._session = session
        self._config = config = session.config
        self._find = find
        self._forked = forked
        self._relay = Relay(config)
        self._interruptible = False
        self._stop_requested = False
        self._expects_exit = False
        self._last = True
        self._exit_code = 0
        self._stack = contextlib.ExitStack()
        config.stash[ISOLATED_HERE] = True
        _compat.mute(
            config,
            "pytest_runtest_protocol",
            lambda plugin: getattr(plugin, "__name__", None) in _OTHER_RUNNERS,
        )
        config.pluginmanager.register(self, "xla-isolate-runner")

    def serve(self, channel: wire.Channel, traces: Traces) -> int:
        """Return the code that the process is to exit with."""
        self._relay.connect(channel, traces)
        signal.signal(STOP_SIGNAL, self._on_stop)
        with self._stack:
            for order in channel:
                match order:
                    case _orders.Prepare():
                        self._prepare(order, traces)
                    case _orders.Seat() if not self._take_seat(order):
                        break
                    case _orders.Run():
                        self._run(order)
                    case _orders.Quit():
                        self._tear_down_the_rest()
                        break
        if hasattr(self, "_occupant"):  # not a fork that was made ahead, and then not needed
            _save_coverage()
        return self._exit_code

    def _prepare(self, order: _orders.Prepare, traces: Traces) -> None:
        change_environment(order.changes)
        self._meter = workers.follow(traces, order.pytest_pid, self._stack)
        if order.basetemp:
            _compat.set_basetemp(self._config, order.basetemp)
        if order.junit_family:
            self._stack.enter_context(self._relay.as_junit(order.junit_family))

    def _take_seat(self, seat: _orders.Seat) -> bool:
        try:
            self._occupant = Occupant(seat)
        except Exception as error:
            summary = f"the runtime could not be started: {error}".partition("\n")[0]
            self._send_trouble(summary)
            return False
        if self._occupant.ranks != seat.ranks:
            self._relay.send(_events.Seated(self._occupant.ranks))
        self._config.stash[RANK] = self._occupant.ranks[0]
        self._config.stash[WORLD_SIZE] = seat.size
        if len(self._occupant.ranks) > 1:
            from .rank_fixtures import Placeholders
            from .threads import ThreadPerRank

            threads = ThreadPerRank(self._occupant)
            self._config.pluginmanager.register(threads, "xla-isolate-threads")
            self._config.pluginmanager.register(Placeholders(), "xla-isolate-placeholders")
            self._relay.failed_rank = lambda: threads.failed_rank
        if seat.size > 1 and (pdb := self._config.pluginmanager.get_plugin("pdbinvoke")):
            self._config.pluginmanager.unregister(pdb)
        return True

    def _run(self, order: _orders.Run) -> None:
        send, session = self._relay.send, self._session
        self._expects_exit = order.expects_exit
        self._last = order.then is None
        try:
            item = self._find(order.test)
            if order.execution_count is not None:
                vars(item)["execution_count"] = order.execution_count
            if order.tmp_path:
                _compat.set_tmp_path(self._config, order.tmp_path)
            self._relay.begin(item)
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._following(order))
        except NotFound as error:
            send(_events.Trouble(wire.text(error)))
        except pytest.exit.Exception as error:
            send(
                _events.EndsRun(
                    "exit", wire.text(error.msg), error.returncode and int(error.returncode)
                )
            )
            send(_events.Trouble(wire.text(f"pytest.exit was called: {error.msg}")))
        except BaseException as error:
            summary = f"{type(error).__name__} escaped pytest's handling of the test"
            self._send_trouble(summary)
        else:
            for how in ("shouldfail", "shouldstop"):
                if reason := getattr(session, how):
                    send(_events.EndsRun(how, wire.text(reason)))
            send(self._meter.read())
            send(_events.Finished())
            self._occupant.end_round()
            return
        send(_events.Phase("teardown"))
        with contextlib.suppress(BaseException):  # the test has failed already
            _compat.tear_down(session, None)

    def _send_trouble(self, summary: str) -> None:
        """With the traceback of the exception that is being handled."""
        self._relay.send(_events.Trouble(wire.text(f"{summary}\n\n{traceback.format_exc()}")))

    def _following(self, order: _orders.Run) -> pytest.Item | None:
        with contextlib.suppress(NotFound):  # that test will say so
            return self._find(order.then) if order.then else None
        return None

    def _tear_down_the_rest(self) -> None:
        """The wider fixtures that were left up for a test which is not coming."""
        if not _compat.has_fixtures_up(self._session):
            return
        self._relay.send(_events.Phase("teardown"))
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.resume_global_capture()
        try:
            _compat.tear_down(self._session, None)
        except BaseException as error:
            summary = f"a wider fixture failed: {error!r}"
            self._send_trouble(summary)
        else:
            self._relay.send(_events.Finished())
        if capture:
            capture.suspend_global_capture()

    def _on_stop(self, *_: object) -> None:
        __tracebackhide__ = True
        self._stop_requested = True
        if self._interruptible:
            self._interruptible = False
            raise Stop("stopped by the pytest process")

    def _phase(
        self, name: str, context: contextlib.AbstractContextManager[None] = _NOTHING
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._relay.send(_events.Phase(name))
        try:
            self._interruptible = name != "teardown"
            if self._stop_requested:
                self._on_stop()
            with context:
                return (yield)
        finally:
            self._interruptible = False
            if self._relay.is_a_copy():
                # It would tear down the original's fixtures, and go on as a second pytest.
                os._exit(_code_of(sys.exc_info()[1]))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, object, object]:
        return (yield from self._phase("setup"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        self._relay.expectations(item)  # a fixture may have added an xfail mark
        __tracebackhide__ = True
        send = self._relay.send
        witness = Witness(item, len(self._occupant.ranks), lambda: send(_events.Entered()))
        if self._expects_exit:  # only the body may give that code
            _compat.before_tear_down(item, lambda: send(_events.Phase("teardown")))
        if not witness.applies:
            send(_events.Entered())
        try:
            return (yield from self._phase("call", witness.watching()))
        finally:
            if witness.doubt:
                send(_events.Entered(witness.doubt))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        self._occupant.end_round()
        if self._forked and self._last:
            # pytest finds an error in a cycle's __del__ as its session ends, which a fork skips.
            gc.collect()
        return (yield from self._phase("teardown"))

    # Runs after unittest's, which has put a case's exception into ``call``.
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if self._expects_exit and call.when == "call" and isinstance(error, SystemExit):
            self._exit_code = _code_of(error)
            self._relay.send(_events.Leaving())
            call.excinfo = None

    def pytest_enter_pdb(self) -> None:
        if self._occupant.size > 1:
            pytest.fail(f"breakpoint() was called, but {NO_PDB}", pytrace=False)
        self._relay.send(_events.Debugging())

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the pytest process keeps the deadline


def _code_of(error: BaseException | None) -> int:
    """The exit code of an interpreter that ends with ``error``."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    return int(error is not None)


def _save_coverage() -> None:
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    if measuring := coverage and coverage.current():
        # Most tests alone leave some source unimported, which is no cause for a warning.
        measuring.set_option("run:disable_warnings", ["module-not-imported", "no-data-collected"])
        measuring.stop()
        measuring.save()
