"""A lasting process: watches pytest collect the run, with its own arguments, hooks and order.

It only leaves out the files of other parts, and the collectors that have crashed or hung before.
"""

import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from .._compat import failure_repr, is_pytests_own, path_of_an_argument
from .._config import state
from .._config.markers import parts_of, settings_for_the_collection
from .._model import events
from .._model.settings import Environment, Part, Settings
from .._model.steps import CollectAll
from .._other_plugins import homes
from .._process import wire
from .collection import found_under, why_it_left
from .finder import Finder
from .script import parse_absl_flags

_BETWEEN_SIGNS_OF_LIFE = 0.25


class WholeCollection:
    """A plugin that keeps all that the collection finds, and says how far it has got."""

    def __init__(self, step: CollectAll, send: Callable[[events.Sent], None]) -> None:
        self.finder = Finder()
        self.items: list[pytest.Item] = []  # before any hook left some out
        self.reports: list[pytest.CollectReport] = []
        self.warnings: list[warnings.WarningMessage] = []
        self.deselected = 0
        self.unwanted: set[pytest.Item] = set()  # by pytest's options, whatever the device
        self.was_cut_short = False
        self.other_parts: dict[Part, None] = {}
        self.step = step
        self._failed: dict[pytest.Collector, pytest.CollectReport] = {}
        self._send = send
        self._broken = dict(step.broken)
        self._progress = _Progress(send)

    @contextlib.contextmanager
    def _telling_why_it_ends(self) -> Iterator[None]:
        """What would end plain pytest ends the whole run, in the same words."""
        try:
            yield
            return
        except pytest.UsageError as error:
            # "Not found" is all that pytest says of a test in a module that has an error.
            reason = "\n\n".join([*map(str, error.args), *self.finder.problems])
            code = int(pytest.ExitCode.USAGE_ERROR)
        except pytest.exit.Exception as error:
            given = pytest.ExitCode.INTERRUPTED if error.returncode is None else error.returncode
            reason, code = error.msg, int(given)
        except Exception:
            reason, code = traceback.format_exc(), int(pytest.ExitCode.INTERNAL_ERROR)
        self._send(events.EndsRun("exit", wire.text(reason), code))
        raise pytest.exit.Exception("", code)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        with self._telling_why_it_ends():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config, given = session.config, session.config.args
        self._send(events.Phase("import"))
        if state.RULES in config.stash:
            files = {argument: path_of_an_argument(config, argument) for argument in given}
            config.args = [name for name in given if self._is_ours(config, files[name])]
        if (part := self.step.part) and part[1] is not None:
            sys.argv[1:] = part[1]
        with self._telling_why_it_ends(), self._progress.watching():
            try:
                yield
                homes.call_the_other_loops(session)
            except session.Failed:
                self.was_cut_short = True
                if not self.items:  # pytest_collection_modifyitems was never called
                    self.items = list(session.items)
                    self.finder.add(self.items)
            if part and part[1] is not None:
                parse_absl_flags()
        config.args = given
        return True

    def _is_ours(self, config: pytest.Config, file: Path | None) -> bool:
        if self.step.part is None or file is None or not file.is_file():
            return True
        parts = parts_of(state.ruled_for(config, file))
        self.other_parts |= {part: None for part in parts if part != self.step.part}
        return self.step.part in parts

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[Any], list[Any]]:
        nodes = yield
        return nodes if nodes and self._is_ours(parent.config, file_path) else []

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_make_collect_report_if_broken(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        how = self._broken.get(collector.nodeid)
        return None if how is None else _error(collector, how)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        outer, given = self._progress.place, state.ruled_for(collector.config, collector.path)
        self._progress.enter(events.Collecting(wire.text(collector.nodeid), given.get("timeout")))
        try:
            report = yield
        except SystemExit as error:  # which would end plain pytest
            report = _error(collector, why_it_left(error))
        self._progress.enter(outer)
        if report.failed:
            self._failed[collector] = report
        self.finder.note(report)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.reports.append(report)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += len(items)
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        hooks = (frame for frame in stack if frame.f_code.co_name.endswith("_modifyitems"))
        if (hook := next(hooks, None)) and is_pytests_own(hook):
            self.unwanted.update(items)

    def usual_settings(self, session: pytest.Session) -> Settings:
        """The settings with which the run first collects this part."""
        return settings_for_the_collection(session, self.step.part or ((), None, False))

    def found_under(
        self, env: Environment, devices: int | None, session: pytest.Session
    ) -> Iterator[events.Collected]:
        """The tests of each file, if this process's env or devices are not the usual ones."""
        usual = self.usual_settings(session)
        if env and env != usual.env:
            devices = None
        elif devices in (None, usual.devices):
            return
        files: dict[Path, list[pytest.Item]] = {node.path: [] for node in self._failed}
        for item in session.items:
            files.setdefault(item.path, []).append(item)
        for path, items in files.items():
            failed = {node: report for node, report in self._failed.items() if node.path == path}
            found = found_under(env, devices, str(path), items, failed, self.finder)
            if found.tests or found.errors:
                yield found

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        self.items = list(items)
        try:
            return (yield)
        finally:
            self.finder.add(self.items + items)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "collect":
            self.warnings.append(warning_message)


def _error(collector: pytest.Collector, text: str) -> pytest.CollectReport:
    return pytest.CollectReport(collector.nodeid, "failed", failure_repr(collector, text), [])


class _Progress:
    """Tells the pytest process that an import is still loading modules, and so does not hang.

    To learn of each import, it sits in ``sys.meta_path`` as a finder that finds nothing.
    """

    def __init__(self, send: Callable[[events.Sent], None]) -> None:
        self.place = events.Collecting("")
        self._send = send
        self._modules, self._when = 0, 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)

    def enter(self, place: events.Collecting) -> None:
        self.place, self._modules, self._when = place, len(sys.modules), time.monotonic()
        self._send(place)

    def find_spec(self, *_: object) -> None:
        is_due = time.monotonic() > self._when + _BETWEEN_SIGNS_OF_LIFE
        if is_due and len(sys.modules) > self._modules:
            self.enter(self.place)
