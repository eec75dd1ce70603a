"""A test's process: follows the pytest process's orders, and runs the test under pytest's hooks.

It calls the whole ``pytest_runtest_protocol`` hook, because assertion diffs and warning filters
live in that hook's wrappers.
"""

import contextlib
import signal
import sys
import traceback
from collections.abc import Callable

import pytest

from .. import _events, _frameworks, _orders, _role
from .._compat import has_fixtures_up, mute, set_basetemp, set_tmp_path, tear_down
from .._fixtures import RANK, WORLD_SIZE
from .._frameworks.base import when_imported
from .._process import wire
from .._process.fork_server import change_environment
from .._process.traces import STOP_SIGNAL, Traces
from .._proof.usage import Meter
from . import workers
from .occupant import OCCUPANT
from .phases import ORDER, Phases
from .relay import Relay

# These would fork or retry in this process, and keep its wider fixtures up for that retry.
# Each attempt gets a new process instead.
_OTHER_RUNNERS = ("pytest_forked", "pytest_rerunfailures")
Find = Callable[[_orders.Address], pytest.Item]


class NotFound(Exception):
    """This process did not collect exactly the test that it is to run."""


class Runner:
    def __init__(self, session: pytest.Session, find: Find, forked: bool) -> None:
        self._session = session
        self._config = config = session.config
        self._find = find
        self._relay = Relay(config)
        self._phases = Phases(self._relay, forked)
        _role.become_a_test_process(config)
        for hook in ("pytest_runtest_protocol", "pytest_runtest_teardown"):
            mute(config, hook, lambda plugin: getattr(plugin, "__name__", None) in _OTHER_RUNNERS)
        config.pluginmanager.register(self._phases, "xla-isolate-phases")

    def serve(self, channel: wire.Channel, traces: Traces) -> int:
        """Return the code that the process is to exit with."""
        self._relay.connect(channel, traces)
        signal.signal(STOP_SIGNAL, self._phases.stop)
        orders = iter(channel)
        seat: _orders.Seat | None = next(orders, None)
        if seat is None:  # a fork that was made ahead, and then not needed
            return 0
        with contextlib.ExitStack() as stack:
            change_environment(seat.changes)
            meter = workers.follow(traces, seat.pytest_pid, stack)
            if seat.basetemp:
                set_basetemp(self._config, seat.basetemp)
            if seat.junit_family:
                stack.enter_context(self._relay.as_junit(seat.junit_family))
            for order in orders if self._take(seat) else ():
                if isinstance(order, _orders.Quit):
                    self._tear_down_the_rest()
                    break
                self._run(order, meter)
        _save_coverage()
        return self._phases.exit_code

    def _take(self, seat: _orders.Seat) -> bool:
        stash, plugins = self._config.stash, self._config.pluginmanager
        try:
            for framework in _frameworks.ALL:  # one that only the test imports
                when_imported(framework.module, _frameworks.check_releases)
            occupant = stash[OCCUPANT] = _frameworks.DEFAULT.start_ranks(seat)
        except Exception as error:
            self._send_trouble(f"the runtime could not be started: {error}".partition("\n")[0])
            return False
        if occupant.ranks != seat.ranks:
            self._relay.send(_events.Seated(occupant.ranks))
        stash[RANK], stash[WORLD_SIZE] = occupant.ranks[0], seat.size
        if len(occupant.ranks) > 1:
            from .rank_fixtures import Placeholders
            from .threads import ThreadPerRank

            threads = ThreadPerRank(occupant)
            plugins.register(threads, "xla-isolate-threads")
            plugins.register(Placeholders(), "xla-isolate-placeholders")
            self._relay.failed_rank = lambda: threads.failed_rank
        if seat.size > 1 and (pdb := plugins.get_plugin("pdbinvoke")):
            plugins.unregister(pdb)
        return True

    def _run(self, order: _orders.Run, meter: Meter) -> None:
        send, session = self._relay.send, self._session
        try:
            item = self._find(order.test)
            item.stash[ORDER] = order
            if order.execution_count is not None:
                vars(item)["execution_count"] = order.execution_count
            if order.tmp_path:
                set_tmp_path(self._config, order.tmp_path)
            self._relay.begin(item)
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._following(order))
        except NotFound as error:
            send(_events.Trouble(wire.text(error)))
        except pytest.exit.Exception as error:
            reason, code = wire.text(error.msg), error.returncode and int(error.returncode)
            send(_events.EndsRun("exit", reason, code))
            send(_events.Trouble(f"pytest.exit was called: {reason}"))
        except BaseException as error:
            self._send_trouble(f"{type(error).__name__} escaped pytest's handling of the test")
        else:
            for how in ("shouldfail", "shouldstop"):
                if reason := getattr(session, how):
                    send(_events.EndsRun(how, wire.text(reason)))
            send(meter.read())
            send(_events.Finished())
            self._config.stash[OCCUPANT].end_round()
            return
        send(_events.Phase("teardown"))
        with contextlib.suppress(BaseException):  # the test has failed already
            tear_down(session, None)

    def _send_trouble(self, summary: str) -> None:
        """With the traceback of the exception that is being handled."""
        self._relay.send(_events.Trouble(wire.text(f"{summary}\n\n{traceback.format_exc()}")))

    def _following(self, order: _orders.Run) -> pytest.Item | None:
        with contextlib.suppress(NotFound):  # that test will say so
            return self._find(order.then) if order.then else None
        return None

    def _tear_down_the_rest(self) -> None:
        """The wider fixtures that were left up for a test which is not coming."""
        if not has_fixtures_up(self._session):
            return
        self._relay.send(_events.Phase("teardown"))
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.resume_global_capture()
        try:
            tear_down(self._session, None)
        except BaseException as error:
            self._send_trouble(f"a wider fixture failed: {error!r}")
        else:
            self._relay.send(_events.Finished())
        if capture:
            capture.suspend_global_capture()


def _save_coverage() -> None:
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    if measuring := coverage and coverage.current():
        # Most tests alone leave some source unimported, which is no cause for a warning.
        measuring.set_option("run:disable_warnings", ["module-not-imported", "no-data-collected"])
        measuring.stop()
        measuring.save()
