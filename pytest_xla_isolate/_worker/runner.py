"""A test's process: runs each test that it is sent under pytest's hooks.

It calls the whole ``pytest_runtest_protocol`` hook, because assertion diffs and warning filters
live in that hook's wrappers.
"""

import contextlib
import signal
import traceback
from collections.abc import Iterable

import pytest

from .. import _frameworks
from .._compat import (
    has_fixtures_up,
    keep_native_stderr_captured,
    mute,
    set_basetemp,
    set_tmp_path,
    tear_down,
    tear_down_after,
)
from .._config import state
from .._devices import discovery
from .._frameworks.base import when_imported
from .._model import events, hosts
from .._model.job import Placement, Quit, Run
from .._model.steps import Build
from .._other_plugins import dependency
from .._process import line_coverage, wire
from .._process.memory import OwnMemory
from .._process.traces import STOP_SIGNAL, Traces
from . import descendants, late_errors
from .debugger import Debugger
from .device_check import why_the_device_is_lost
from .finder import Finder, NotFound
from .fixtures import RUNTIME
from .gathering import Gathering
from .leaks import Leaks
from .phases import COMMAND, METER, Phases
from .prefork_fixtures import PreforkFixtures
from .reporter import EventReporter
from .teardown import SharedTeardown
from .usage import UsageMeter

# These would fork or retry in this process, and keep its module's fixtures up for that retry.
# Each attempt gets a new process instead.
_OTHER_RUNNERS = ("pytest_forked", "pytest_rerunfailures")
_ADDED = (
    "tests that were added to session.items during this one cannot run: {}\n\n"
    "The pytest process runs only what was collected. Add them in a collection hook."
)


class Runner:
    """Turns a copy of the pytest run into a process that runs the tests it is sent."""

    def __init__(self, session: pytest.Session, finder: Finder) -> None:
        self._session = session
        self._config = config = session.config
        self._finder = finder
        self._item: pytest.Item | None = None  # the last that was set up
        self._leaks: Leaks | None = None  # only where tests share the process
        self._teardown = SharedTeardown()
        self._reporter = EventReporter(config, self._teardown)
        self._phases = Phases(self._reporter)
        state.become_a_test_process(config)
        for hook in ("pytest_runtest_protocol", "pytest_runtest_teardown"):
            mute(config, hook, lambda plugin: getattr(plugin, "__name__", None) in _OTHER_RUNNERS)
        config.pluginmanager.register(self._phases, "xla-isolate-phases")
        self.prefork = PreforkFixtures(config, self._reporter)
        config.pluginmanager.register(self.prefork, "xla-isolate-prefork")
        self._gathering = Gathering(session, self._reporter)
        config.pluginmanager.register(self._gathering, "xla-isolate-gathering")
        self._debugger = Debugger(config, self._reporter)
        config.pluginmanager.register(self._debugger, "xla-isolate-debugger")
        config.pluginmanager.register(self._teardown, "xla-isolate-teardown")

    def connect(self, channel: wire.Channel, traces: Traces, is_a_fork: bool) -> None:
        self._reporter.connect(channel, traces)
        self._phases.memory = OwnMemory(is_a_fork, traces)
        signal.signal(STOP_SIGNAL, self._phases.stop)

    def build(self, step: Build, placement: Placement) -> None:
        """Build a prefork fixture. Raises NotFound."""
        if placement.basetemp:
            set_basetemp(self._config, placement.basetemp)
        self._item = self._finder.find(step.test)
        self._reporter.send(events.Phase("setup"))
        self.prefork.build(self._item, step)

    def run(self, commands: Iterable[object], placement: Placement) -> int:
        """Run the tests that are sent, and return the code that the process is to exit with."""
        # Not before the file's import, which must define the tests that pytest has collected.
        discovery.settle(hosts.from_plain(placement.host))
        with contextlib.ExitStack() as stack:
            meter = descendants.follow(self._reporter.traces, placement.pytest_pid, stack)
            if placement.basetemp:
                set_basetemp(self._config, placement.basetemp)
            if placement.junit_family:
                stack.enter_context(self._reporter.as_junit(placement.junit_family))
            if placement.is_a_trial:
                self._leave_no_results()
            for command in commands if self._take(placement) else ():
                if isinstance(command, Run):
                    self._run(command, meter)
                if not (isinstance(command, Run) and (command.then or command.waits)):
                    self.tear_down_the_rest()
                    self.watch_for_late_errors()
                    self._config.stash[RUNTIME].close(command == Quit() or placement.size == 1)
                    break
        return self._phases.exit_code

    def watch_for_late_errors(self) -> None:
        """Report the errors of threads that outlive the last test.

        Call this again after the session's end, which puts Python's own hook back.
        """
        if self._item is not None:
            late_errors.watch(self._item, self._reporter.send)

    def _leave_no_results(self) -> None:
        self._reporter.tell_no_plugin()
        line_coverage.save_into(self._reporter.traces.directory)  # where nobody looks
        manager = self._config.pluginmanager
        for debugger in filter(manager.has_plugin, ("pdbinvoke", "pdbtrace")):
            manager.unregister(name=debugger)

    def _take(self, placement: Placement) -> bool:
        stash, plugins = self._config.stash, self._config.pluginmanager
        if placement.size > 1:  # a runtime that aborts for a peer's sake says so at any moment
            keep_native_stderr_captured(self._config)
        try:
            for framework in _frameworks.ALL:  # one that only the test imports
                when_imported(framework.module, _frameworks.check_releases)
            runtime = stash[RUNTIME] = _frameworks.of_ranks(placement.framework).start_ranks(
                placement
            )
        except Exception as error:
            self._send_trouble(f"the runtime could not be started: {error}".partition("\n")[0])
            return False
        if problem := runtime.wrong_world():
            self._reporter.send(events.Trouble(problem))
            return False
        if runtime.ranks != placement.ranks:
            self._reporter.send(events.Renumbered(runtime.ranks))
        if len(runtime.ranks) > 1:
            from .thread_per_rank import Placeholders, ThreadPerRank

            threads = ThreadPerRank(runtime, self._reporter)
            plugins.register(threads, "xla-isolate-threads")
            plugins.register(Placeholders(), "xla-isolate-placeholders")
            self._reporter.failed_rank = lambda: threads.failed_rank
        if placement.size > 1:
            self._debugger.share_the_terminal(placement.directory)
        return True

    def _run(self, command: Run, meter: UsageMeter) -> None:
        send, session = self._reporter.send, self._session
        failures, tests = session.testsfailed, len(session.items)
        try:
            item = self._finder.item_for(command)
            item.stash[COMMAND], item.stash[METER] = command, meter
            if command.execution_count is not None:
                vars(item)["execution_count"] = command.execution_count
            if command.earlier_results:
                dependency.restore(item, command.earlier_results)
            if command.tmp_path:
                set_tmp_path(self._config, command.tmp_path)
            if command.may_be_called_idle:
                meter.look_for_hidden_use()
            if command.then and self._leaks is None:
                self._leaks = Leaks()
            meter.begin()
            self.prefork.wanted = command.prefork
            self._reporter.begin(item)
            self._item, following = item, self._following(command)
            self._teardown.begin(item, following, command.last_of)
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except NotFound as error:
            send(events.Trouble(wire.text(error)))
        except pytest.exit.Exception as error:
            reason, code = wire.text(error.msg), error.returncode and int(error.returncode)
            send(events.EndsRun("exit", reason, code))
            send(events.Trouble(f"pytest.exit was called: {reason}"))
        except BaseException as error:
            self._send_trouble(f"{type(error).__name__} escaped pytest's handling of the test")
        else:
            if (unreported := session.testsfailed - failures - self._reporter.failed_reports) > 0:
                send(events.CountedFailures(unreported))
            if added := [wire.text(new.nodeid) for new in session.items[tests:]]:
                send(events.Trouble(_ADDED.format(", ".join(added))))
            if session.shouldfail:
                send(events.EndsRun("shouldfail", wire.text(session.shouldfail)))
            if session.shouldstop:
                send(events.EndsRun("shouldstop", wire.text(session.shouldstop)))
            if problem := self._config.stash[RUNTIME].wrong_world():  # it may have started late
                send(events.Trouble(problem))
            for note in (*self._config.stash[RUNTIME].notes, *_frameworks.shortfalls()):
                send(events.Noted(note))
            send(used := meter.read())
            if (command.then or command.waits) and used.computed is not False:
                self._await_work()
            if command.then:
                self._tell_what_it_left(item)
            send(events.Finished())
            self._config.stash[RUNTIME].end_round()
            return
        send(events.Phase("teardown"))
        with contextlib.suppress(BaseException):  # the test has failed already
            tear_down(session, None)

    def _tell_what_it_left(self, item: pytest.Item) -> None:
        """Send the settings that the test left changed, and whether it left the device broken.

        Ranks do not stay after a failure, so their devices need no check.
        """
        send = self._reporter.send
        for change in self._leaks.since_the_last_test() if self._leaks else ():
            send(change)
        is_due = self._reporter.has_failed and self._config.stash[RUNTIME].size == 1
        if not (is_due and _frameworks.started_runtime()):
            return
        send(events.CheckingTheDevice())
        if why := why_the_device_is_lost():
            send(events.DeviceLost())
            note = f"{item.nodeid} left the device unable to compute, so its process was replaced"
            send(events.Noted(wire.text(f"{note}: {why}")))

    def _await_work(self) -> None:
        try:
            self._config.stash[RUNTIME].await_work()
        except Exception as error:
            self._send_trouble(f"the wait for the test's last computations failed: {error!r}")

    def _send_trouble(self, summary: str) -> None:
        """Fail the test with this summary, and the traceback of the exception being handled."""
        self._reporter.send(events.Trouble(wire.text(f"{summary}\n\n{traceback.format_exc()}")))

    def _following(self, command: Run) -> pytest.Item | None:
        """The next test of this process, for which pytest keeps the fixtures that both share."""
        if command.then:
            with contextlib.suppress(NotFound):  # that test will say so
                return self._finder.find(command.then)
        return None

    def tear_down_the_rest(self) -> None:
        """Tear down the fixtures that were left up for a test which is not coming."""
        if self._item is None or not has_fixtures_up(self._session):
            return
        self._reporter.send(events.Phase("teardown"))
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.resume_global_capture()
        try:
            runtime = self._config.stash.get(RUNTIME, None)  # a prefork fixture has none
            with self._gathering.watching(self._item):
                tear_down_after(self._item, with_its_own_marks=runtime is not None)
            if runtime:
                for rank in runtime.ranks:
                    if late := runtime.end_phase(rank, None):
                        raise late
        except BaseException as error:
            self._send_trouble(f"a fixture's teardown failed: {error!r}")
        else:
            self._reporter.send(events.Finished())
        if capture:
            capture.suspend_global_capture()
