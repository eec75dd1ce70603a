"""A lasting process under ``--xla-isolate=shared``: plugins work in it as in plain pytest.

They finish their session once, in one such process. Every other hands over what they have gathered
in it. So the one that finishes is first told of the tests that ran elsewhere, which in a run
without crashes or processes of their own are none.
"""

import functools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .._compat import load_report, mute, resize_the_terminal, set_the_terminals_warnings
from .._config import state
from .._model import events
from .._model.job import Finish
from .._other_plugins import gathered, homes, snapshots
from .._process import wire

_SUMMARIZED = (0, 1, 2, 4, 5)  # the exit codes for which pytest writes a summary
_MISSING = (
    "{} would act at the session's end, but only some of the run's processes have loaded it."
    " Load it with -p, or from the top conftest.py."
)
_IN_PARTS = (
    "unused snapshots were not looked for, because rules have some files collected apart."
    " Run with --xla-isolate=all to find them."
)


class _OfAnotherPart(pytest.Item):
    """A placeholder for a test that this process did not collect, which plugins' data may name."""

    def runtest(self) -> NoReturn:
        pytest.fail(f"{self.nodeid} was not collected here", pytrace=False)


class LastingSession:
    """A plugin that lets the other plugins finish, or hands over what they have."""

    def __init__(self, session: pytest.Session, send: Callable[[events.Sent], None]) -> None:
        """Call this after the collection."""
        self.is_finishing = False
        self._session = session
        self._config = config = session.config
        self._send = send
        self._items = {item.nodeid: item for item in config.stash.get(state.COLLECTED, ())}
        self._items |= {item.nodeid: item for item in session.items}
        self._terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        self._snapshot = gathered.Snapshot(gathered.Roots(session), session, self._items)
        self._reported: set[str] = set()
        config.pluginmanager.register(self, "xla-isolate-lasting")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Add the report to the terminal's lists, which summary hooks read."""
        self._reported.add(report.nodeid)
        if self._terminal:
            config = self._config
            category = config.hook.pytest_report_teststatus(report=report, config=config)[0]
            self._terminal.stats.setdefault(category, []).append(report)

    def hand_over(self) -> None:
        if self._reported:
            self._send(
                events.HandedOver(self._snapshot.changes(), homes.with_end_hooks(self._config))
            )

    def finish(self, command: Finish) -> None:
        """Set the session up for its end. Raises Interrupted if the run was."""
        session, config = self._session, self._config
        if missing := {*command.finishers} - {*homes.finishers(config)}:
            raise pytest.UsageError(_MISSING.format(", ".join(sorted(missing))))
        reports = [(load_report(config, data), was_seen) for data, was_seen in command.reports]
        for report, _ in reports:
            if (nodeid := report.nodeid) not in self._items:
                file, _, names = nodeid.partition("::")
                self._items[nodeid] = _OfAnotherPart.from_parent(
                    session, name=names, nodeid=nodeid, path=config.rootpath / file
                )
        roots, newer = gathered.Roots(session), self._snapshot.assigned()
        for nodeid, changes in command.changes:
            gathered.apply(roots, self._items.get(nodeid, session), changes, self._items, newer)
        hook_for = functools.cache(self._report_hook)
        for report, was_seen in reports:
            self.pytest_runtest_logreport(report)
            if not was_seen:
                hook_for(self._items[report.nodeid].path)(report=report)
        for note in snapshots.missing_extensions(config):
            raise pytest.UsageError(note)
        for note in self._keep_unused_snapshots(command):
            self._send(events.Noted(note))
        if self._terminal:
            resize_the_terminal(config, *command.terminal)
            set_the_terminals_warnings(self._terminal, command.warnings)
            for data in command.uncollected:
                report = load_report(config, data)
                category = "error" if report.failed else "skipped"
                self._terminal.stats.setdefault(category, []).append(report)
        mute(config, "pytest_runtest_logreport", lambda plugin: plugin is self)
        self.is_finishing = True
        session.testscollected, session.testsfailed = command.tests, command.failures
        if command.is_interrupted:
            raise session.Interrupted

    def _report_hook(self, file: Path) -> Callable[..., object]:
        """The report hook of the plugins that work here, and of the conftests above that file."""
        manager, name = self._config.pluginmanager, "pytest_runtest_logreport"
        impls = getattr(self._session.gethookproxy(file), name).get_hookimpls()
        others = manager.get_plugins() - {impl.plugin for impl in impls}
        return manager.subset_hook_caller(name, [*others, *homes.those_that_stay(self._config)])

    def _keep_unused_snapshots(self, command: Finish) -> list[str]:
        """Keep syrupy from deleting snapshots, unless all tests told theirs. Return notes."""
        config = self._config
        if command.has_parts:
            snapshots.keep_unused(config)
            return [_IN_PARTS] * snapshots.are_used(config)
        all_ran = self._reported >= {item.nodeid for item in self._session.items}
        if command.is_complete and (all_ran or state.is_an_xdist_worker(config)):
            return []
        return snapshots.keep_unused(config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, object, object]:
        result = yield
        config = self._config
        if self.is_finishing and self._terminal and exitstatus in _SUMMARIZED:
            hook = config.pluginmanager.subset_hook_caller(
                "pytest_terminal_summary", homes.those_that_stay(config)
            )
            hook(terminalreporter=self._terminal, exitstatus=exitstatus, config=config)
        return result

    def conclude(self, exit_status: int) -> None:
        """Call this once pytest has returned."""
        if self.is_finishing:
            output = wire.plain(getattr(self._config, "workeroutput", {}))
            self._send(events.Concluded(exit_status, output))
            self._send(events.Finished())
