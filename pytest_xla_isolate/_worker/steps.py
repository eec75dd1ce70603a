"""A test's process: takes the steps that it is sent, and then runs tests or becomes a layer.

A new interpreter and a fork of any layer run this same code. They differ only in how many steps
are behind them. See ``_model/steps.py``.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import pytest

from .. import _frameworks
from .._compat import capture_into, release_logging, stop_the_debug_log
from .._config import state
from .._fork_safety import ForkSafety
from .._model import events
from .._model.job import Boot, Command, Finish, ListTests, Placement, Quit, Run, Stay
from .._model.settings import Environment
from .._model.steps import Build, Collect, CollectAll, Preload, SetVariables, StartPytest
from .._process import forking, libc, line_coverage, wire
from .._process.fork_server import Changes, Work, change_environment
from .._process.forking import InheritedState
from .._process.layer import Branch, Layer
from .._process.memory import private_memory
from .._process.traces import STOP_SIGNAL, Traces
from . import session as sessions
from .collection import FileCollection
from .finder import InheritedItems, NotFound
from .lasting import LastingSession
from .lister import listing_of
from .preload import Preloaded
from .reporter import Stop
from .runner import Runner
from .whole_collection import WholeCollection
from .whole_lister import listing_of_the_run


class Worker:
    """What a process has after the steps so far. A fork goes on with its own copy."""

    def __init__(self, boot: Boot, terminal: tuple[int, int], safety: ForkSafety) -> None:
        """``terminal``: where the output goes that pytest does not capture."""
        self.is_a_layer = False
        self.inherited: InheritedState | None = None  # in a fork, or a layer
        self._boot = boot
        self._terminal = terminal
        self._safety = safety
        self._is_a_fork = self._is_a_rank = False
        self._is_one_of_many = False  # environments, which share the pages of a layer
        self._preloaded = Preloaded(boot.early, self._give_up_preloaded)
        self._session: pytest.Session | None = None
        self._listing: Callable[[], Sequence[events.Sent]] = list
        self._finish: Finish | None = None
        self._runner: Runner | None = None

    def serve(self, channel: wire.Channel, traces: Traces) -> int:
        """Obey the channel's commands, and return the code that the process is to exit with."""
        self._channel, self._traces, self._pid = channel, traces, os.getpid()
        commands = self._commands(channel)
        if (placement := next(commands, None)) is None:
            return 0  # a fork that was made ahead, and then not needed
        self._placement: Placement = placement
        self._unplaced: Changes = {name: os.environ.get(name) for name in placement.changes}
        libc.allow_tracing_by(placement.pytest_pid)
        if placement.coverage:
            line_coverage.save_into(placement.coverage)
        self._take_variables()
        try:
            code = self._obey(commands)
        except OSError as error:  # on a full disk, its traceback could not be written
            with contextlib.suppress(OSError):
                channel.send(events.Trouble(wire.text(error)))
            raise
        if self._runner:
            self._runner.watch_for_late_errors()
        return code

    def _commands(self, channel: wire.Channel) -> Iterator[Any]:
        for command in channel:
            if isinstance(command, Finish):
                self._finish = command  # for when the tests have been torn down
            else:
                yield command

    def _obey(self, commands: Iterator[Command]) -> int:
        code = 0
        try:
            for command in commands:
                match command:
                    case Preload():
                        self._preload(command)
                    case SetVariables():
                        self._set_variables(command)
                    case StartPytest():
                        return self._start_pytest(command, lambda: self._obey(commands))
                    case CollectAll():
                        return self._collect_all(command, lambda: self._obey(commands))
                    case Collect():
                        self._collect(command)
                    case Build():
                        self._connected().build(command, self._placement)
                    case ListTests():
                        for event in self._listing():
                            self._channel.send(event)
                    case Stay():
                        self._stay(commands)
                        break
                    case Run():
                        self._take_variables()  # again, since an import may have changed them
                        tests = itertools.chain([command], commands)
                        code = self._connected().run(tests, self._placement)
                        break
                    case Quit():
                        self._channel.send(events.Finished())
                        break
        except NotFound as error:
            self._channel.send(events.Trouble(wire.text(error)))
        line_coverage.save()
        return code

    def _take_variables(self) -> None:
        changes = self._placement.changes
        if self._placement.dumps_graphs:
            flags = (os.environ | changes).get("XLA_FLAGS") or ""
            changes = changes | _frameworks.graph_dump_variables(
                f"{self._traces.directory}/graphs", flags
            )
        self._change_variables(changes)
        for framework in _frameworks.ALL:
            framework.follow(changes)

    def _change_variables(self, changes: Changes) -> None:
        change_environment(changes)
        self._preloaded.expect(changes)

    def _connected(self) -> Runner:
        assert self._runner is not None
        self._runner.connect(self._channel, self._traces, self._is_a_fork)
        return self._runner

    # The steps.

    def _preload(self, step: Preload) -> None:
        self._safety.excuse_descriptors()  # a fork's own connection
        try:
            self._preloaded.load(step, functools.partial(sessions.with_plugins_loaded, self._boot))
        except Exception as error:
            raise NotFound(f"a library could not be imported ahead: {error!r}") from None
        self._safety.check("a library")

    def _set_variables(self, step: SetVariables) -> None:
        if not self._preloaded.may_set(step.env + step.early):
            self._channel.send(events.SetEarly((), by_a_step=True))
            os._exit(1)
        env = tuple(sorted(self._boot.env + step.env))
        self._boot = dataclasses.replace(self._boot, env=env)
        self._preloaded.expect_early(step.early)
        self._is_one_of_many = self._is_a_fork and bool(step.env or step.early)
        change_environment(dict(step.env))
        self._take_variables()

    def _start_pytest(self, step: StartPytest, go_on: Callable[[], int]) -> int:
        def in_the_session(session: pytest.Session) -> int:
            self._session, self._safety = session, session.config.stash[state.FORK_SAFETY]
            return go_on()

        self._is_a_rank = step.rank is not None
        start = sessions.Start(self._boot, step, self._traces, self._terminal, in_the_session)
        return start.run(before_conftests=self._preloaded.hide)

    def _collect_all(self, step: CollectAll, go_on: Callable[[], int]) -> int:
        send = self._channel.send
        collection = WholeCollection(step, send)
        collection.finder.may_differ = bool(self._boot.env or self._placement.devices)
        collection.finder.is_a_rank = step.has_ranks

        def in_the_session(session: pytest.Session) -> int:
            self._session = session
            self._listing = functools.partial(listing_of_the_run, session, collection)
            self._runner = Runner(session, collection.finder)
            for found in collection.found_under(self._boot.env, self._placement.devices, session):
                send(found)
            has_the_plugins = state.HAS_THE_PLUGINS in session.config.stash
            lasting = start.lasting = LastingSession(session, send) if has_the_plugins else None
            code = go_on()
            if lasting and self._finish:
                lasting.finish(self._finish)
            elif lasting:
                with contextlib.suppress(ConnectionError):  # it has been given up for lost
                    lasting.hand_over()
            return code

        start = sessions.Start(self._boot, step, self._traces, self._terminal, in_the_session)
        return start.run(self._preloaded.hide, collection)

    def _collect(self, step: Collect) -> None:
        assert self._session is not None
        self._channel.send(events.Phase("import"))
        collection = FileCollection(self._session)
        self._listing = functools.partial(listing_of, collection)
        collection.finder.may_differ = bool(self._boot.env or step.devices)
        collection.finder.is_a_rank = self._is_a_rank
        collection.collect(step)
        self._preloaded.check()
        if (env := self._boot.env) or step.devices:
            self._channel.send(collection.found_under(env, None if env else step.devices))
        self._runner = Runner(self._session, collection.finder)

    def _give_up_preloaded(self, variables: Environment) -> NoReturn:
        """Have the test started again with these variables. The test's forks may call this."""
        self._channel.send(events.SetEarly(variables))
        if os.getpid() != self._pid or self._runner is None:
            os._exit(1)
        signal.raise_signal(STOP_SIGNAL)  # as the pytest process is about to, for teardown
        raise Stop("the test is to be started again")

    # Being a layer.

    def _stay(self, commands: Iterator[Command]) -> None:
        """Serve as a layer, if a fork is safe, until the pytest process says to quit."""
        placed = self._placement.changes
        untouched = [name for name in placed if os.environ.get(name) == placed[name]]
        hazard = self._safety.hazard()
        if self._session and self._session.config.stash[state.OPTIONS].start == "fork":
            hazard = None
        if hazard is None:
            self._change_variables({name: self._unplaced[name] for name in untouched})
            self.is_a_layer = True
            # Huge pages make forks cheaper, but would be this layer's alone.
            has_many_forks = self._preloaded.is_new and not self._is_one_of_many
            self.inherited = forking.prepare(has_many_forks, self.inherited)
        self._channel.send(events.Stayed(hazard, self._safety.unseeded, private_memory()))
        self._channel.send(events.Finished())
        if self.inherited and self.is_a_layer:
            Layer(self._channel, self.prepare_a_server, self.inherited).serve(commands)
            for framework in _frameworks.ALL:  # the lease is long gone
                framework.keep_on_the_cpu()
        else:
            next(commands, None)
        if self._runner:
            self._connected().tear_down_the_rest()

    def prepare_a_server(self) -> Work:
        """Called in each fork server of this layer. Returns what its forks do."""
        if self._runner:
            self._runner.prefork.disown()
        for framework in _frameworks.ALL:
            framework.prepare_fork_server(for_ranks=False)
        return self._work

    def _work(self, connection: socket.socket, traces: Traces, inherited: InheritedState) -> int:
        self.inherited, self.is_a_layer, self._is_a_fork = inherited, False, True
        self._preloaded.is_new = False
        self._safety.generators.restore()
        traces.record_stacks()
        cleanups = contextlib.ExitStack()  # only those that this fork adds
        if (session := self._session) is None:
            traces.take_the_standard_streams()
        else:
            vars(session.config)["add_cleanup"] = cleanups.callback
            capture_into(session.config, traces.stdout, traces.stderr)
        code = self.serve(wire.Channel(connection, Command | Branch), traces)
        if session is not None:  # which this fork leaves without ending it
            if capture := session.config.pluginmanager.get_plugin("capturemanager"):
                capture.resume_global_capture()  # for what exit handlers print
            self._clean_up(cleanups)
            release_logging()  # or what they log, a runtime's late errors too, is lost
        return code

    def _clean_up(self, cleanups: contextlib.ExitStack) -> None:
        try:
            cleanups.close()
        except BaseException as error:
            text = f"a function given to config.add_cleanup failed: {error!r}"
            self._channel.send(events.Trouble(wire.text(f"{text}\n\n{traceback.format_exc()}")))

    @classmethod
    def of_the_pytest_process(
        cls, session: pytest.Session, boot: Boot, for_ranks: bool
    ) -> "Worker":
        """Make the worker in a fork of the pytest process, which has taken every step already."""
        safety = session.config.stash[state.FORK_SAFETY]
        stop_the_debug_log(session.config)
        worker = cls(boot, (1, 2), safety)
        worker._session, worker._runner = session, Runner(session, InheritedItems(session))
        for framework in _frameworks.ALL:
            framework.prepare_fork_server(for_ranks)
        return worker
