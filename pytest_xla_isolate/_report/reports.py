"""The pytest process: the setup, call and teardown reports of one attempt.

A test that ended in an ordinary way keeps the reports that its process made. Any other gets
one failed report, between others that pass: one test, one verdict.
"""

import time
from typing import Literal

import pytest

from .. import _events
from .._compat import failure_repr, is_subtest
from .attempt import Attempt, Section
from .causes import Failed
from .excerpts import excerpt
from .render import has_more_to_say, render


def is_ordinary(attempt: Attempt) -> bool:
    alone, verdict = attempt.names.count == 1, attempt.verdict
    return (
        all(alone and isinstance(cause, Failed) for _, cause in verdict.causes)
        and verdict.xfail is None
        and verdict.text is None
        and any(report.when == "teardown" for report in attempt.sent(0))
        and not has_more_to_say(attempt)
    )


def build(attempt: Attempt) -> list[pytest.TestReport]:
    return _as_reported(attempt) if is_ordinary(attempt) else _as_one_verdict(attempt)


def failure_text(attempt: Attempt) -> str:
    return attempt.verdict.text or render(attempt, _output(attempt))


def _output(attempt: Attempt) -> list[Section]:
    return attempt.by_rank([attempt.streams(index) for index in attempt.processes])


def late_error(attempt: Attempt) -> pytest.TestReport:
    """For a test whose reports were published before its processes ended badly."""
    report = _blank(attempt, "teardown")
    report.outcome, report.longrepr = (
        "failed",
        failure_repr(attempt.item, failure_text(attempt)),
    )
    return report


def _as_reported(attempt: Attempt) -> list[pytest.TestReport]:
    reports = [attempt.load(report) for report in attempt.sent(0)]
    for report in reports:
        if not is_subtest(report):
            report.sections = attempt.by_rank(
                [attempt.sections(i, report.when) for i in attempt.processes]
            )
    if len(attempt.processes) > 1:
        reports[-1].user_properties = _properties(attempt)
    return reports


def _as_one_verdict(attempt: Attempt) -> list[pytest.TestReport]:
    item, verdict = attempt.item, attempt.verdict
    setup, call, teardown = (_blank(attempt, when) for when in ("setup", "call", "teardown"))
    call.duration = max(call.stop - attempt.began - setup.duration - teardown.duration, 0)
    # junit XML takes the output from this report, and the terminal does not repeat it.
    teardown.sections = [(title, excerpt(text)) for title, text in _output(attempt)]
    if verdict.skip is not None:
        line = (item.location[1] or 0) + 1
        setup.outcome, setup.longrepr = (
            "skipped",
            (str(item.path), line, f"Skipped: {verdict.skip}"),
        )
    elif verdict.xfail is not None:
        call.outcome, call.wasxfail = "skipped", verdict.xfail
    elif verdict.causes or verdict.text is not None:
        # A fixture's error stays an error.
        in_setup = verdict.text is None and all(
            isinstance(c, Failed) and c.report.when == "setup" for _, c in verdict.causes
        )
        failed = setup if in_setup else call
        failed.outcome, failed.longrepr = (
            "failed",
            failure_repr(item, failure_text(attempt)),
        )
    return [setup, call, teardown] if setup.passed else [setup, teardown]


def _blank(attempt: Attempt, when: Literal["setup", "call", "teardown"]) -> pytest.TestReport:
    item = attempt.item
    return pytest.TestReport(
        item.nodeid,
        item.location,
        dict.fromkeys(item.keywords, 1),
        "passed",
        None,
        when,
        duration=next((each.data["duration"] for each in attempt.sent(0) if each.when == when), 0),
        start=attempt.began,
        stop=time.time(),
        user_properties=_properties(attempt),
    )


def _properties(attempt: Attempt) -> list[tuple[str, object]]:
    """Those that any process recorded, each once."""
    found = list(attempt.item.user_properties)
    for _, event in attempt.log:
        if isinstance(event, _events.Recorded) and event.kind == "property":
            found.append((event.name, event.value))
        elif isinstance(event, _events.Report):
            found += event.data["user_properties"]
    return list({repr(pair): pair for pair in found}.values())
