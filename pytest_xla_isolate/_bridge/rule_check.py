"""The pytest process: stops a run in which a misspelt rule would leave a test without settings."""

from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .._config import state
from .._config.markers import known_marks, names_for_rules
from .._config.rules import Names

_ERROR = "xla_isolate_rules"  # in what an xdist worker hands to its controller


class RuleCheck:
    """A plugin that holds the rules' names against the files that were collected whole."""

    def __init__(self) -> None:
        self._tests: dict[Path, set[Names]] = defaultdict(set)
        self._files: dict[str, Path] = {}  # by id
        self._reported: set[Path] = set()
        self._incomplete: set[Path] = set()
        self._has_errors = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.File):
            self._files[collector.nodeid] = collector.path
        if not report.passed:
            self._incomplete.add(collector.path)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note the files that were collected whole. A search for a node id has no report."""
        self._has_errors |= report.failed
        if path := self._files.get(report.nodeid):
            self._reported.add(path)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._tests[item.path] |= names_for_rules(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        collected = list(items)
        result = yield
        if config.getoption("lf", False):  # it collects less
            return result
        whole = {path: self._tests[path] for path in self._reported - self._incomplete}
        rules = config.stash[state.RULES]
        error = rules.misspelt(whole, config.getini("python_files"))
        # A lasting process has only a part of the run, and a broken module may have had the mark.
        if not (error or state.is_a_test_process(config) or self._has_errors):
            elsewhere = config.stash.get(state.MARKS_ELSEWHERE, set())
            error = rules.unknown_marks(known_marks(config, collected) | elsewhere)
        if error:
            items.clear()
            if state.is_a_test_process(config) or not state.is_an_xdist_worker(config):
                raise pytest.UsageError(error)
            vars(config)["workeroutput"][_ERROR] = error  # xdist would take it for a crash
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if error := getattr(node, "workeroutput", {}).get(_ERROR):
            raise pytest.UsageError(error)
