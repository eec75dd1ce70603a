"""The pytest process: pytest-rerunfailures, with a new process for each attempt.

That plugin keeps all of its policy. We put our attempt in the place of the ``runtestprotocol``
that its loop calls, and show its report hook a stand-in for each exception, for ``only_rerun``
and the like.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal

import pytest

from .._compat import is_subtest
from .._errors import ProcessCrashed, ProcessHung
from .._model import events
from .._model.attempt import Attempt
from .._model.causes import Agreed, Failed, Hung
from .._other_plugins import errors

Run = Callable[[], tuple[Attempt, list[pytest.TestReport]]]


def _plugin(item: pytest.Item) -> Any:
    plugin = sys.modules.get("pytest_rerunfailures")
    return plugin if plugin and item.config.pluginmanager.is_registered(plugin) else None


def first_try(item: pytest.Item) -> int | None:
    """The ``execution_count`` that the test will begin with."""
    plugin = _plugin(item)
    return 1 if plugin and plugin.get_reruns_count(item) is not None else None


def run_with_reruns(item: pytest.Item, nextitem: pytest.Item | None, run: Run) -> bool:
    """Run the test under pytest-rerunfailures. Return False if that plugin is not to run it."""
    if (plugin := _plugin(item)) is None:
        return False

    def attempt(*_: object, **__: object) -> list[pytest.TestReport]:
        result, reports = run()
        manager = item.config.pluginmanager
        others = manager.get_plugins() - {plugin, manager.get_plugin("runner")}
        hook = manager.subset_hook_caller("pytest_runtest_makereport", others)
        for report in reports:
            when: Literal["setup", "call", "teardown"] = report.when
            replay = functools.partial(_replay, result, report)
            hook(item=item, call=pytest.CallInfo.from_call(replay, when))
        if result.facts.answers_for_earlier:  # alone, this test would pass, and hide that
            vars(item)["execution_count"] = plugin.get_reruns_count(item) + 1
        # As in pytest, subtests are logged at once, and do not pass through the loop.
        for report in filter(is_subtest, reports):
            item.ihook.pytest_runtest_logreport(report=report)
        return [report for report in reports if not is_subtest(report)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugin, "runtestprotocol", attempt)
        return bool(plugin.pytest_runtest_protocol(item, nextitem))


def _replay(attempt: Attempt, report: pytest.TestReport) -> None:
    if not report.failed:
        return
    for cause in (finding.cause for finding in attempt.outcome.failures):
        if not isinstance(cause, Failed | Agreed):
            raise (ProcessHung if isinstance(cause, Hung) else ProcessCrashed)(report.longreprtext)
    for _, event in attempt.log:
        if isinstance(event, events.Raised) and event.when == report.when:
            raise (
                errors.load(event.whole)
                if event.whole
                else errors.stand_in(event.classes, event.message)
            )
    pytest.fail(report.longreprtext)
