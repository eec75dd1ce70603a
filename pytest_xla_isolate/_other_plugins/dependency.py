"""Any process: pytest-dependency, which needs the results of earlier tests as a test starts.

The pytest process keeps its record, from the final verdicts, and each test's process gets a copy.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import pytest

# By scope, then by a test's name: the outcome of each phase.
Results: TypeAlias = dict[str, dict[str, dict[str, str | None]]]


def _managers(item: pytest.Item) -> dict[str, Any]:
    plugin: Any = sys.modules.get("pytest_dependency")
    if plugin is None or not item.config.pluginmanager.is_registered(plugin):
        return {}
    kind = plugin.DependencyManager
    return {scope: found for scope in kind.ScopeCls if (found := kind.getManager(item, scope))}


def is_recorded(item: pytest.Item) -> bool:
    if not _managers(item):
        return False
    return bool(item.get_closest_marker("dependency") or item.config.getini("automark_dependency"))


def record(item: pytest.Item, reports: Sequence[pytest.TestReport]) -> None:
    if is_recorded(item):
        marker = item.get_closest_marker("dependency")
        for manager in _managers(item).values():
            for report in reports:
                manager.addResult(item, marker and marker.kwargs.get("name"), report)


def results_before(item: pytest.Item) -> Results:
    return {
        scope: {name: dict(status.results) for name, status in manager.results.items()}
        for scope, manager in _managers(item).items()
    }


def restore(item: pytest.Item, results: Results) -> None:
    for scope, manager in _managers(item).items():
        for name, outcomes in results.get(scope, {}).items():
            status = manager.results[name] = sys.modules["pytest_dependency"].DependencyItemStatus()
            status.results = outcomes
