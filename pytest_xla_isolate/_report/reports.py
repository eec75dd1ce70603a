"""The pytest process: the setup, call and teardown reports of one attempt.

A test that ended in an ordinary way keeps the reports that its process made. Any other gets
one failed call report, between a setup and a teardown that pass: one test, one verdict.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from .. import _compat, _events
from .evidence import Evidence
from .render import Context, excerpt, headline, render
from .verdict import Failed, Verdict


@dataclass(frozen=True)
class Attempt:
    item: pytest.Item
    log: _events.Log
    verdict: Verdict
    evidence: Sequence[Evidence]
    began: float  # by the wall clock


def build(attempt: Attempt) -> list[pytest.TestReport]:
    item = attempt.item
    sent = [event for _, event in attempt.log if isinstance(event, _events.Report)]
    ordinary = all(isinstance(cause, Failed) for _, cause in attempt.verdict.causes)
    if ordinary and any(report.when == "teardown" for report in sent):
        reports = [_load(item, report) for report in sent]
        reports[-1].sections += _unreported(attempt.evidence[0], "teardown")
        return reports

    output = _output(sent, attempt.evidence[0])
    setup, call, teardown = (_blank(attempt, when, sent) for when in ("setup", "call", "teardown"))
    call.duration = max(call.stop - attempt.began - setup.duration - teardown.duration, 0)
    # junit XML takes the output from this report, and the terminal does not repeat it.
    teardown.sections = [(f"{title} call", excerpt(text)) for title, text in output]
    if attempt.verdict.xfail is not None:
        call.outcome, call.wasxfail = "skipped", attempt.verdict.xfail
        call.longrepr = _compat.failure_text(item, headline(attempt.verdict.causes[-1][1]))
    elif attempt.verdict.causes:
        context = Context(
            item.config.invocation_params.dir,
            item.config.getoption("fulltrace", False),
            attempt.evidence,
            output,
            lambda report: _load(item, report).longreprtext,
        )
        call.outcome = "failed"
        call.longrepr = _compat.failure_text(item, render(attempt.verdict, context))
    return [setup, call, teardown]


def _load(item: pytest.Item, sent: _events.Report) -> pytest.TestReport:
    # A new interpreter may know the test by another id, as it is given other paths.
    return _compat.load_report(item.config, sent.data | {"nodeid": item.nodeid})


def _blank(
    attempt: Attempt, when: Literal["setup", "call", "teardown"], sent: list[_events.Report]
) -> pytest.TestReport:
    item = attempt.item
    properties: list[tuple[str, Any]] = list(item.user_properties)
    for _, event in attempt.log:
        if isinstance(event, _events.Recorded) and event.kind == "property":
            properties.append((event.name, event.value))
        elif isinstance(event, _events.Report):
            properties = list(event.data["user_properties"])
    return pytest.TestReport(
        item.nodeid,
        item.location,
        dict.fromkeys(item.keywords, 1),
        "passed",
        None,
        when,
        duration=next((report.data["duration"] for report in sent if report.when == when), 0),
        start=attempt.began,
        stop=time.time(),
        user_properties=properties,
    )


def _unreported(evidence: Evidence, phase: str) -> list[tuple[str, str]]:
    streams = {"stdout": evidence.stdout, "stderr": evidence.stderr}
    return [(f"Captured {name} {phase}", text) for name, text in streams.items() if text]


def _output(sent: list[_events.Report], evidence: Evidence) -> list[tuple[str, str]]:
    """All of a process's output, stream by stream. Each report repeats its predecessors'."""
    whole = [report for report in sent if not report.subtest]
    sections = [*(whole[-1].data["sections"] if whole else []), *_unreported(evidence, "last")]
    streams: dict[str, str] = {}
    for title, text in sections:
        stream = title.rpartition(" ")[0] or title
        streams[stream] = streams.get(stream, "") + (text if text.endswith("\n") else text + "\n")
    return list(streams.items())
