"""A test's process: collects one file, alone.

Where the pytest process has only stand-ins, the conftests' hooks that change the list of items run
there, since it has the whole list. What they did to an item is sent along, and repeated here.
"""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

import pytest

from .. import _frameworks
from .._compat import mute
from .._config import state
from .._config.fingerprints import as_drawn
from .._config.markers import merged_keywords, names_in_file, original_names
from .._config.values import SettingsError, each
from .._model import events
from .._model.cases import Drawn
from .._model.settings import Environment
from .._model.steps import Collect
from .._process import wire
from .finder import Finder, NotFound
from .preload import installed_modules
from .script import parse_absl_flags, start_as_a_program


class FileCollection:
    """A plugin that confines pytest's collection to one file, and keeps all that it finds."""

    def __init__(self, session: pytest.Session) -> None:
        self.finder = Finder()
        self.reports: dict[pytest.Collector, pytest.CollectReport] = {}
        self.roots: list[pytest.Collector] = []  # the file's own collectors
        self.warnings: list[warnings.WarningMessage] = []
        self.libraries: tuple[str, ...] = ()  # that the import has loaded
        self._session = session
        self.config = session.config
        self.file = Path()
        self.drawn: dict[pytest.Item, Drawn] = {}

    def collect(self, step: Collect) -> None:
        """Collect the step's file. Raises NotFound if its import exits."""
        config, file, self.file = self.config, step.file, Path(step.file)
        if state.imports_alone(config):
            sys.argv[:] = [os.path.relpath(file)]
        if step.args is not None:
            start_as_a_program(file, step.args)
        config.pluginmanager.register(self, "xla-isolate-collection")
        # pytest takes a bracket in an argument for the start of parameters, so let it search.
        given, config.args = (
            config.args,
            [os.path.dirname(file.partition("[")[0]) if "[" in file else file],
        )
        known = set(sys.modules)
        try:
            config.hook.pytest_collection(session=self._session)
        except SystemExit as error:
            raise NotFound(why_it_left(error)) from None
        config.args = given
        config.pluginmanager.unregister(self)
        ahead = {package for framework in _frameworks.ALL for package in framework.packages}
        if state.imports_alone(config):
            new = (name for name in installed_modules() if name not in known)
            self.libraries = tuple(name for name in new if name.partition(".")[0] not in ahead)
        if step.args is not None:
            parse_absl_flags()

    def found_under(self, env: Environment, devices: int | None) -> events.Collected:
        failed = {node: report for node, report in self.reports.items() if report.failed}
        return found_under(env, devices, str(self.file), self._session.items, failed, self.finder)

    def pytest_plugin_registered(self, plugin: object) -> None:
        file = getattr(plugin, "__dict__", {}).get("__file__") or ""
        if state.imports_alone(self.config) and os.path.basename(file) == "conftest.py":
            mute(self.config, "pytest_collection_modifyitems", lambda other: other is plugin)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        return not self.file.is_relative_to(collection_path)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        nodes = yield
        for node in nodes:
            if node.path == parent.path:  # it was given none, so pytest would not find it
                node.path = file_path
        self.roots += nodes
        return nodes

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = self.reports[collector] = yield
        self.finder.note(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        # A plugin that shards or samples would choose differently from this one file.
        collected = list(items)
        try:
            result = yield
        except Exception as error:  # what else the hook would have done to the test is unknown
            raise NotFound(
                f"pytest_collection_modifyitems raised {error!r} in a new interpreter\n\nThere it"
                f" gets only the tests of {self.file.name}, so it must not count on others.\n\n"
                + "".join(traceback.format_tb(error.__traceback__)[-1:])
            ) from None
        self.finder.add(collected + items)
        self.drawn = as_drawn(collected)
        return result

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "collect":
            self.warnings.append(warning_message)


def why_it_left(error: SystemExit) -> str:
    code = error.code if isinstance(error.code, int) else int(error.code is not None)
    said = "" if isinstance(error.code, int | None) else f"\n\n{error.code}"
    return f"exit code {code}: the module called sys.exit{said}"


def found_under(
    env: Environment,
    devices: int | None,
    file: str,
    selected: Iterable[pytest.Item],
    failed: Mapping[pytest.Collector, pytest.CollectReport],
    finder: Finder,
) -> events.Collected:
    """A file's tests that ask for those devices or else that env, and errors that may hide more."""
    found = []
    for item in selected:
        with contextlib.suppress(SettingsError):
            given = merged_keywords(item)
            if given.get("devices") == devices if devices else env in each(given.get("env", ())):
                found.append(original_names(item))
    errors = {
        names: wire.text(report.longreprtext)
        for node, report in failed.items()
        if (names := names_in_file(node))
    }
    return events.Collected(file, tuple(found), finder.cases.get(file, {}), errors)
