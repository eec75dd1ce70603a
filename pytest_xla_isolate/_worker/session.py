"""A test's process: starts pytest again, as the run was started, and stops before it collects.

It gets the original arguments, so options and conftest files are the same. Like an xdist worker it
runs the session's start hooks. Of the finish hooks it runs only those that may undo a conftest's
start: the others would act on a part of the run as on the whole.

A lasting process is left to collect, and one of them to finish: see ``lasting``.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterator

import pytest

from .._compat import (
    capture_into,
    is_pytests_own_plugin,
    mute,
    start_the_terminal_silently,
    terminal_descriptors,
)
from .._config import state
from .._model.job import Boot
from .._model.steps import CollectAll, StartPytest
from .._other_plugins.gathered import is_an_installed_plugin
from .._process.traces import Traces
from .lasting import LastingSession

# Plugins that tell or keep the run's results.
_WRITERS = {"terminalreporter", "lfplugin", "nfplugin", "stepwiseplugin", "_cov"}
_MUTED = (
    "pytest_collection",
    "pytest_collectreport",
    "pytest_collection_finish",
    "pytest_keyboard_interrupt",
    "pytest_runtestloop",
    "pytest_sessionfinish",
)
# The options whose effect belongs to the pytest process alone, where they exist.
_OVERRIDES: dict[str, object] = {
    "stepwise_reset": False,
    # Results and state on disk.
    "cacheclear": False,
    "xmlpath": None,
    "pastebin": None,
    "log_file_mode": "a",
    "cov_append": True,
    "htmlpath": None,
    "report_log": None,
    "clean_alluredir": False,
    # xdist.
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
}
# And those that would get in the way of collecting one file.
_FOR_ONE_FILE: dict[str, object] = {"pyargs": False, "maxfail": 0, "collectonly": False}


def _finishes_only_the_run(plugin: object) -> bool:
    """Whether a plugin's ``pytest_sessionfinish`` is for the run's results, and not to clean up.

    We take a conftest's to clean up if the conftest also has a ``pytest_sessionstart``.
    """
    if is_pytests_own_plugin(plugin):
        return False
    return is_an_installed_plugin(plugin) or not hasattr(plugin, "pytest_sessionstart")


class _Loaded(BaseException):
    """Ends a start of pytest that was only to load its plugins."""


def with_plugins_loaded(boot: Boot, action: Callable[[], None]) -> None:
    """Call ``action`` once pytest has loaded its plugins, and before any conftest.py.

    Modules that it imports then have their assertions rewritten, or pytest would warn later.
    """

    class Loading:
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
            action()
            raise _Loaded
            yield

    with contextlib.suppress(_Loaded):
        pytest.main(boot.args, [*boot.plugins, Loading()])


class Start:
    """A plugin that steers this process's pytest, and takes over its test loop."""

    def __init__(
        self,
        boot: Boot,
        step: StartPytest | CollectAll,
        traces: Traces,
        terminal: tuple[int, int],
        go_on: Callable[[pytest.Session], int],
    ) -> None:
        """``go_on`` runs in the place of the test loop, and returns the exit code."""
        self._boot = boot
        self._step = step
        self._traces = traces
        self._terminal = terminal
        self._go_on = go_on
        self._collects_all = isinstance(step, CollectAll)
        self._has_started = False
        self._exit_code: int | None = None
        self.lasting: LastingSession | None = None

    def run(self, before_conftests: Callable[[], None], *plugins: object) -> int:
        self._before_conftests = before_conftests
        code = pytest.main(self._boot.args, [*self._boot.plugins, *plugins, self])
        self._traces.record_stacks()  # pytest has switched faulthandler off
        if self.lasting and self.lasting.is_finishing:
            self.lasting.conclude(int(code))
            return 0
        return int(code if self._exit_code is None else self._exit_code)

    def _override(self, namespace: object) -> None:
        overrides = _OVERRIDES if self._collects_all else _OVERRIDES | _FOR_ONE_FILE
        for name, value in (overrides | self._boot.seeds).items():
            if hasattr(namespace, name):
                setattr(namespace, name, value)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        config.option.debug = None  # or it would empty the pytest process's log
        return config

    # Inside the capture plugin's wrapper, and before pytest-cov starts.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, object, object]:
        state.become_a_test_process(early_config, getattr(self._step, "imports_alone", False))
        self._override(early_config.known_args_namespace)
        capture_into(early_config, self._traces.stdout, self._traces.stderr)
        self._before_conftests()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._override(config.option)
        config.option.basetemp = os.path.join(self._traces.directory, "tmp")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        self._traces.record_stacks()  # pytest has pointed faulthandler at stderr
        manager = config.pluginmanager
        writers = _WRITERS
        is_shared = config.stash[state.OPTIONS].isolate == "shared"
        if is_shared and isinstance(self._step, CollectAll) and not self._step.has_ranks:
            config.stash[state.HAS_THE_PLUGINS] = True
            writers = _WRITERS - {"nfplugin"}  # which learns from the collection
        for hook in _MUTED:
            mute(config, hook, lambda plugin: manager.get_name(plugin) in writers)
        if isinstance(self._step, CollectAll):
            start_the_terminal_silently(session)
            if self._step.is_shown:
                self._point_output_at(config, self._terminal)
            with self._ending_on_an_error(config):
                result = yield
            self._begin(config)
            return result
        # We collect inside the test loop, whose handlers this would take off as it ends.
        mute(
            config, "pytest_collection", lambda plugin: manager.get_name(plugin) == "logging-plugin"
        )
        if manager.has_plugin("lfplugin-collwrapper"):  # it would hide the tests that passed
            manager.unregister(name="lfplugin-collwrapper")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        """Skip pytest's collection, unless this process is to collect the whole run."""
        return None if self._has_started else True

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection")
    def pytest_collection_of_all(self, session: pytest.Session) -> Generator[None, object, object]:
        with (
            self._ending_on_an_error(session.config)
            if self._collects_all
            else contextlib.nullcontext()
        ):
            return (yield)

    @contextlib.contextmanager
    def _ending_on_an_error(self, config: pytest.Config) -> Iterator[None]:
        """On an error, end the session without output. The pytest process reports the error."""
        try:
            yield
        except BaseException:
            self._end(config)
            raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = session.config
        if not self._has_started:
            self._begin(config)
        self._point_output_at(config, self._terminal)
        for path in (self._traces.stdout, self._traces.stderr):
            os.truncate(path, 0)  # pytest's header is not the test's output
        config.option.maxfail = 0  # the pytest process stops the run
        try:
            self._exit_code = self._go_on(session)
        finally:
            self._end(config)
        return True

    def _begin(self, config: pytest.Config) -> None:
        self._has_started = True
        if self._boot.workerinput is not None:
            # For the worker_id fixture. Any earlier, plugins would look for xdist's controller.
            vars(config).update(workerinput=self._boot.workerinput, workeroutput={})

    def _end(self, config: pytest.Config) -> None:
        if not (self.lasting and self.lasting.is_finishing):
            mute(config, "pytest_sessionfinish", _finishes_only_the_run)
        traces = self._traces
        try:
            with open(traces.stdout, "ab") as stdout, open(traces.stderr, "ab") as stderr:
                self._point_output_at(config, (stdout.fileno(), stderr.fileno()))
        except FileNotFoundError:  # pytest was killed, and the run's files are being removed
            os._exit(os.EX_IOERR)

    def _point_output_at(self, config: pytest.Config, targets: tuple[int, int]) -> None:
        """Choose where the output goes that pytest does not capture."""
        sys.stdout.flush()
        sys.stderr.flush()
        uncaptured = terminal_descriptors(config)
        for standard, target in enumerate(targets, start=1):
            os.dup2(target, uncaptured[standard], inheritable=uncaptured[standard] == standard)
            os.dup2(target, standard)
