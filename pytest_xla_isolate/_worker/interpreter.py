"""A new interpreter: repeats the pytest process's start, does its work, and shuts down in full.

That work is to run a test, or to be the base of fork servers.

It gets the original arguments, so options and conftest files are the same, but collects only
the files that it is told to. Like an xdist worker it runs the session's start and finish hooks,
but not the finish hooks of installed plugins, which would act on a part of the run as on the whole.
"""

import os
import socket
import sys
from collections.abc import Generator

import pytest

from .. import _frameworks
from .._compat import capture_into, mute, terminal_descriptors
from .._config import state
from .._devices import discovery, hosts
from .._model.job import Boot, Command
from .._other_plugins.gathered import is_an_installed_plugin
from .._process import libc, line_coverage, tree, wire
from .._process.traces import Traces
from . import serving
from .finder import Finder
from .importer import Importer
from .preload import Preloaded
from .runner import Runner

# The options whose effect belongs to the pytest process alone, where they exist.
_OVERRIDES: dict[str, object] = {
    # Selection is done.
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "pyargs": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "maxfail": 0,
    "collectonly": False,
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


def main() -> None:
    directory, *numbers = sys.argv[1:]
    connection, stdin, stdout, stderr = map(int, numbers)
    libc.die_with_parent()
    tree.join_a_new_group()
    traces = Traces(directory)
    traces.record_stacks()
    os.dup2(stdin, 0)
    for descriptor in (stdin, stdout, stderr):
        os.set_inheritable(descriptor, False)
    [boot] = wire.Decoder(Boot).feed(traces.boot.read_bytes())
    sys.argv[:], sys.path[:] = boot.argv, boot.sys_path
    os.chdir(boot.directory)
    if boot.coverage:
        line_coverage.start(boot.coverage, directory)
    discovery.settle(hosts.from_plain(boot.host))
    channel = wire.Channel(socket.socket(fileno=connection), Command)
    start = _Start(boot, channel, traces, terminal=(stdout, stderr))
    code = pytest.main(boot.args, [*boot.plugins, start])
    channel.close()
    traces.record_stacks()  # pytest has switched faulthandler off
    sys.exit(code if start.exit_code is None else start.exit_code)


class _Start:
    """A plugin that steers this interpreter's pytest, and takes over its test loop."""

    def __init__(
        self, boot: Boot, channel: wire.Channel, traces: Traces, terminal: tuple[int, int]
    ) -> None:
        self._boot = boot
        self._channel = channel
        self._traces = traces
        self._terminal = terminal
        self._finder = Finder()
        self._has_started = False
        self.exit_code: int | None = None

    def _override(self, namespace: object) -> None:
        for name, value in (_OVERRIDES | self._boot.seeds).items():
            if hasattr(namespace, name):
                setattr(namespace, name, value)

    # Inside the capture plugin's wrapper, and before pytest-cov starts.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, object, object]:
        state.become_a_test_process(early_config, self._boot.imports_alone)
        self._override(early_config.known_args_namespace)
        capture_into(early_config, self._traces.stdout, self._traces.stderr)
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
        writers = {"terminalreporter", "lfplugin", "nfplugin", "_cov"}
        for hook in ("pytest_runtestloop", "pytest_sessionfinish"):
            mute(config, hook, lambda each: config.pluginmanager.get_name(each) in writers)
        mute(config, "pytest_sessionfinish", is_an_installed_plugin)
        if self._boot.imports_alone:
            self._finder = Importer(config)
            for hook in ("pytest_collection", "pytest_collectreport", "pytest_collection_finish"):
                mute(config, hook, lambda each: config.pluginmanager.get_name(each) in writers)
        return (yield)

    @pytest.hookimpl(tryfirst=True, specname="pytest_collection")
    def pytest_collection_put_off(self) -> bool | None:
        if not isinstance(self._finder, Importer) or self._has_started:
            return None
        if self._boot.framework:
            framework = _frameworks.by_module(self._boot.framework)
            self._finder.preloaded = Preloaded(framework, self._boot.early)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if not self._has_started:
            session.config.args = list(self._boot.files)
        if self._boot.workerinput is not None:
            # For the worker_id fixture. Any earlier, plugins would look for xdist's controller.
            vars(session.config).update(workerinput=self._boot.workerinput, workeroutput={})
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._finder.problems.append(
                f"Collecting {report.nodeid} {report.outcome}: {report.longrepr}"
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        # A plugin that shards or samples would choose differently from these few files.
        collected = list(items)
        result = yield
        self._finder.add(collected + items)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._has_started = True
        self._point_output_at(session.config, self._terminal)
        for path in (self._traces.stdout, self._traces.stderr):
            os.truncate(path, 0)  # pytest's header is not the test's output
        session.config.stash[state.FORK_SAFETY].finish()
        self.exit_code = 0
        if not self._boot.as_fork_server:
            runner = Runner(session, self._finder, forked=False)
            self.exit_code = runner.serve(self._channel, self._traces)
        else:
            for_ranks = self._boot.for_ranks or self._boot.imports_alone
            serving.be_a_base(
                session, self._channel.socket, self._finder, self._boot.files, for_ranks
            )
        with open(self._traces.stdout, "ab") as stdout, open(self._traces.stderr, "ab") as stderr:
            self._point_output_at(session.config, (stdout.fileno(), stderr.fileno()))
        return True

    def _point_output_at(self, config: pytest.Config, targets: tuple[int, int]) -> None:
        """Choose where the output goes that pytest does not capture."""
        sys.stdout.flush()
        sys.stderr.flush()
        uncaptured = terminal_descriptors(config)
        for standard, target in enumerate(targets, start=1):
            os.dup2(target, uncaptured[standard], inheritable=False)
            os.dup2(target, standard)
