"""A test's process: follows the controller's commands, and runs each test under pytest's hooks.

It calls the whole ``pytest_runtest_protocol`` hook, because assertion diffs and warning filters
live in that hook's wrappers.
"""

import contextlib
import itertools
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import cast

import pytest

from .. import _frameworks
from .._budget import dumps
from .._compat import (
    capture_into,
    has_fixtures_up,
    keep_native_stderr_captured,
    mute,
    release_logging,
    set_basetemp,
    set_tmp_path,
    tear_down,
    tear_down_after,
)
from .._config import state
from .._frameworks.base import when_imported
from .._model import events
from .._model.job import Build, Command, Placement, Quit, Run
from .._other_plugins import dependency
from .._process import forking, libc, line_coverage, wire
from .._process.base import Base, Branch
from .._process.fork_server import Work
from .._process.forking import InheritedState
from .._process.traces import STOP_SIGNAL, Traces
from . import descendants
from .debugger import Debugger
from .finder import Finder, InheritedItems, NotFound
from .fixtures import RUNTIME
from .gathering import Gathering
from .phases import COMMAND, METER, Phases
from .prefork import PreforkFixtures
from .reporter import EventReporter
from .teardown import SharedTeardown
from .usage import UsageMeter

# These would fork or retry in this process, and keep its module's fixtures up for that retry.
# Each attempt gets a new process instead.
_OTHER_RUNNERS = ("pytest_forked", "pytest_rerunfailures")


class Runner:
    """Turns a copy of the pytest run into a process that runs the tests it is sent."""

    def __init__(self, session: pytest.Session, finder: Finder, forked: bool) -> None:
        self._session = session
        self._config = config = session.config
        self._finder = finder
        self._inherited: InheritedState | None = None  # in a fork
        self._has_inherited_generators = forked
        self._item: pytest.Item | None = None  # the last that was set up
        self._teardown = SharedTeardown()
        self._reporter = EventReporter(config, self._teardown)
        self._phases = Phases(self._reporter, forked)
        state.become_a_test_process(config)
        for hook in ("pytest_runtest_protocol", "pytest_runtest_teardown"):
            mute(config, hook, lambda plugin: getattr(plugin, "__name__", None) in _OTHER_RUNNERS)
        config.pluginmanager.register(self._phases, "xla-isolate-phases")
        self._prefork = PreforkFixtures(config, self._reporter)
        config.pluginmanager.register(self._prefork, "xla-isolate-prefork")
        self._gathering = Gathering(session, self._reporter)
        config.pluginmanager.register(self._gathering, "xla-isolate-gathering")
        self._debugger = Debugger(config, self._reporter)
        config.pluginmanager.register(self._debugger, "xla-isolate-debugger")

    def serve(self, channel: wire.Channel, traces: Traces) -> int:
        """Return the code that the process is to exit with."""
        self._reporter.connect(channel, traces)
        signal.signal(STOP_SIGNAL, self._phases.stop)
        commands = iter(channel)
        placement: Placement | None = next(commands, None)
        first: Run | None = next(commands, None)
        if placement is None or first is None:  # a fork that was made ahead, and then not needed
            return 0
        if placement.coverage:
            line_coverage.save_into(placement.coverage)
        if first.builds:
            return self._build(channel, commands, first, placement)
        with contextlib.ExitStack() as stack:
            changes = placement.changes
            if placement.dumps_graphs:
                flags = (os.environ | changes).get("XLA_FLAGS") or ""
                changes = changes | dumps.variables(os.path.join(traces.directory, "graphs"), flags)
            self._finder.begin(self._reporter.send, changes)
            meter = descendants.follow(traces, placement.pytest_pid, stack)
            if placement.basetemp:
                set_basetemp(self._config, placement.basetemp)
            if placement.junit_family:
                stack.enter_context(self._reporter.as_junit(placement.junit_family))
            for command in itertools.chain([first], commands) if self._take(placement) else ():
                if isinstance(command, Run):
                    self._run(command, meter)
                if isinstance(command, Quit) or not (command.then or command.waits):
                    self._tear_down_the_rest()
                    self._config.stash[RUNTIME].close(command == Quit() or placement.size == 1)
                    break
        line_coverage.save()
        return self._phases.exit_code

    def _build(
        self, channel: wire.Channel, commands: Iterator[object], first: Run, placement: Placement
    ) -> int:
        """Build a prefork fixture, and be a base until it is to be torn down.

        The forks will get their own placements, so this process takes next to none of its own.
        """
        send, build = self._reporter.send, Build(*first.builds or ())
        self._finder.begin(send, {})
        libc.allow_tracing_by(placement.pytest_pid)
        if placement.basetemp:
            set_basetemp(self._config, placement.basetemp)
        try:
            item = self._finder.item_for(self._session, first, send)
        except NotFound as error:
            send(events.Trouble(wire.text(error)))
            return 0
        assert item is not None
        self._item = item
        self._config.stash[state.FORK_SAFETY].set_generators(str(item.path))
        self._prefork.wanted = first.prefork
        send(events.Phase("setup"))
        if self._inherited:
            send(self._prefork.build(item, build))
        else:
            send(events.Built("its tests start in new interpreters", {}))
        send(events.Finished())

        def prepare() -> Work:
            self._prefork.disown()
            _prepare_frameworks(for_ranks=False)
            return self.work

        base = Base(channel, prepare, forking.prepare(True, self._inherited))
        for request in itertools.takewhile(lambda each: isinstance(each, Branch), commands):
            base.branch(cast(Branch, request))
        for framework in _frameworks.ALL:  # the lease is long gone
            framework.keep_on_the_cpu()
        self._tear_down_the_rest()
        line_coverage.save()
        return 0

    def work(self, connection: socket.socket, traces: Traces, inherited: InheritedState) -> int:
        """In a fork."""
        self._inherited = inherited
        traces.record_stacks()
        capture_into(self._config, traces.stdout, traces.stderr)
        code = self.serve(wire.Channel(connection, Command | Branch), traces)
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()  # for what exit handlers print
        release_logging()  # or what they log, a runtime's late errors too, is lost
        return code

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
            from .threads import Placeholders, ThreadPerRank

            threads = ThreadPerRank(runtime, self._reporter)
            plugins.register(threads, "xla-isolate-threads")
            plugins.register(Placeholders(), "xla-isolate-placeholders")
            self._reporter.failed_rank = lambda: threads.failed_rank
        if placement.size > 1:
            self._debugger.share_the_terminal(placement.directory)
        return True

    def _run(self, command: Run, meter: UsageMeter) -> None:
        send, session = self._reporter.send, self._session
        try:
            if (item := self._finder.item_for(session, command, send)) is None:
                send(events.Finished())
                return
            item.stash[COMMAND], item.stash[METER] = command, meter
            if self._has_inherited_generators:
                self._has_inherited_generators = False
                self._config.stash[state.FORK_SAFETY].set_generators(str(item.path))
            if command.execution_count is not None:
                vars(item)["execution_count"] = command.execution_count
            if command.earlier_results:
                dependency.restore(item, command.earlier_results)
            if command.tmp_path:
                set_tmp_path(self._config, command.tmp_path)
            meter.begin()
            self._prefork.wanted = command.prefork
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
            if session.shouldfail:
                send(events.EndsRun("shouldfail", wire.text(session.shouldfail)))
            if session.shouldstop:
                send(events.EndsRun("shouldstop", wire.text(session.shouldstop)))
            if problem := self._config.stash[RUNTIME].wrong_world():  # it may have started late
                send(events.Trouble(problem))
            for note in self._config.stash[RUNTIME].notes:
                send(events.Noted(note))
            send(used := meter.read())
            if (command.then or command.waits) and used.computed is not False:
                self._await_work()
            send(events.Finished())
            self._config.stash[RUNTIME].end_round()
            return
        send(events.Phase("teardown"))
        with contextlib.suppress(BaseException):  # the test has failed already
            tear_down(session, None)

    def _await_work(self) -> None:
        try:
            self._config.stash[RUNTIME].await_work()
        except Exception as error:
            self._send_trouble(f"the wait for the test's last computations failed: {error!r}")

    def _send_trouble(self, summary: str) -> None:
        """With the traceback of the exception that is being handled."""
        self._reporter.send(events.Trouble(wire.text(f"{summary}\n\n{traceback.format_exc()}")))

    def _following(self, command: Run) -> pytest.Item | None:
        """pytest leaves up the fixtures of all that is above that one."""
        if command.then:
            with contextlib.suppress(NotFound):  # that test will say so
                return self._finder.find(command.then)
        return None

    def _tear_down_the_rest(self) -> None:
        """The fixtures that were left up for a test which is not coming."""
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


def prepare_base(
    session: pytest.Session, for_ranks: bool, finder: Finder | None = None
) -> Callable[[], Work]:
    """Do once what each server would repeat. Returns the same for a server and its forks."""
    _prepare_frameworks(for_ranks)

    def prepare_server() -> Work:
        _prepare_frameworks(for_ranks)
        return Runner(session, InheritedItems(session) if finder is None else finder, True).work

    return prepare_server


def _prepare_frameworks(for_ranks: bool) -> None:
    for framework in _frameworks.ALL:
        framework.prepare_fork_server(for_ranks)
