"""Any process: building and reading test reports."""

import contextlib
import copy
from typing import Any, cast

import pytest
from _pytest._code import code


def failure_repr(item: pytest.Item, text: str) -> code.ExceptionChainRepr:
    """Unlike a str, this gives the short summary and junit XML its first line alone."""
    path, line, _ = item.location
    crash = code.ReprFileLocation(path, (line or 0) + 1, text.partition("\n")[0])
    traceback = code.ReprTraceback([code.ReprEntryNative([text + "\n"])], None, "native")
    return code.ExceptionChainRepr([(traceback, crash, None)])


def load_report(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """The public hook rebuilds ``longrepr`` in place, and quotes a subtest's parameters twice."""
    own = data | {"longrepr": copy.deepcopy(data["longrepr"]), "sections": [*data["sections"]]}
    report: Any = config.hook.pytest_report_from_serializable(config=config, data=own)
    vars(report).pop("$report_type", None)
    if isinstance(context := data.get("_subtest.context"), dict):
        with contextlib.suppress(AttributeError):
            report.context.kwargs.update(context["kwargs"])
    return cast(pytest.TestReport, report)


def is_subtest(report: pytest.TestReport) -> bool:
    """pytest 9 has one class for these, and the pytest-subtests plugin had another."""
    return type(report).__name__.lower() == "subtestreport"
