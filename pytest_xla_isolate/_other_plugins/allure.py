"""Any process: allure, which writes a test's result from the process that runs it.

That would be one result for each rank, and a pass for a process that then crashes at exit. So a
test's process holds its result back, and the pytest process writes one, with the final verdict.
"""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import pytest

from .._compat import mute
from .._model import events
from .._model.attempt import Attempt
from .._model.causes import Failed


def _listener(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("allure_listener")


def hold_back(config: pytest.Config) -> None:
    """In a test's process: leave each result open for ``take``."""
    mute(config, "pytest_runtest_logfinish", lambda plugin: plugin is _listener(config))


def take(item: pytest.Item) -> bytes:
    """Remove and return the test's open result, if any, so that allure does not write it."""
    if not (listener := _listener(item.config)) or not (uuid := listener._cache.pop(item.nodeid)):
        return b""
    result = listener.allure_logger.get_test(uuid)
    listener.allure_logger.drop_test(uuid)
    return pickle.dumps(result)


def write(item: pytest.Item, attempt: Attempt, reports: Sequence[pytest.TestReport]) -> None:
    """In the pytest process: write the test's one result, with its final verdict."""
    if not (listener := _listener(item.config)):
        return
    logger, model = listener.allure_logger, sys.modules["allure_commons.model2"]
    take(item)  # it has opened one here too
    held = [event.allure for event in events.of(events.Gathered, attempt.log)]
    results = [pickle.loads(result) for result in held if result] or [
        model.TestResult(
            name=item.name,
            fullName=sys.modules["allure_pytest.utils"].allure_full_name(item),
            uuid=sys.modules["allure_commons.utils"].uuid4(),
            start=int(1000 * reports[0].start),
            stop=int(1000 * reports[-1].stop),
        )
    ]
    result = min(results, key=lambda r: (r.status != "failed", r.status != "broken"))
    if failed := next((report for report in reports if report.failed), None):
        is_ordinary = all(isinstance(found.cause, Failed) for found in attempt.outcome.failures)
        if not is_ordinary or result.status not in ("failed", "broken"):
            text = failed.longreprtext
            result.status = "broken"
            result.statusDetails = model.StatusDetails(message=text.partition("\n")[0], trace=text)
    else:
        result.status = "skipped" if any(report.skipped for report in reports) else "passed"
    logger.schedule_test(result.uuid, result)
    logger.close_test(result.uuid)
