"""The pytest process: pytest's setup, call and teardown reports, from an attempt.

A test keeps the reports that one of its processes made, where those hold for all. Otherwise it gets
new ones, of which one has the verdict. A failure that is not an ordinary one gets our own text.
"""

import functools
import sys
from typing import Any

import pytest

from .._compat import failure_repr, is_subtest, load_report
from .._diagnostics import diagnosis, output
from .._diagnostics.report import Style, changes_text, failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.causes import Failed, Skipped
from .._model.costs import Costs
from .._model.outcome import Verdict
from .._model.policy import usage
from .summary import as_our_own

_CHANGED = "changed by earlier tests"


def build(item: pytest.Item, attempt: Attempt, style: Style) -> list[pytest.TestReport]:
    is_ordinary = diagnosis.is_ordinary(attempt)
    keeps_them = is_ordinary or diagnosis.needs_its_own_reports(attempt)
    reports = _as_reported(item, attempt) if keeps_them else _as_one_verdict(item, attempt)
    if attempt.outcome.failures and not is_ordinary:
        first = min(reports, key=lambda report: (not report.failed, is_subtest(report)))
        first.outcome, first.longrepr = "failed", failure_repr(item, failure_text(attempt, style))
        vars(first).pop("wasxfail", None)  # with which pytest would not count it
        if not diagnosis.has_only_failed_reports(attempt):
            as_our_own(first)
        if first.when != "teardown":  # from which junit XML takes the output
            first.sections = []  # the text has it
    if attempt.before.changes:
        _add_the_changes(reports, changes_text(attempt))
    _add_the_rest_of_the_time(reports, attempt)
    ours = map(_shared, _our_properties(attempt))
    reports[-1].user_properties = [*reports[-1].user_properties, *ours]
    sent = (event.data for _, event in attempt.log if isinstance(event, events.Report))
    if counts := [entry for data in sent for entry in data.get("xla_predict", ())]:
        vars(reports[-1])["xla_predict"] = counts  # of all ranks, for the summary
    return reports


def late_error(item: pytest.Item, attempt: Attempt, style: Style) -> pytest.TestReport:
    """For a test whose reports were published before its processes ended badly."""
    report, text = _blank(item, attempt, "teardown"), failure_text(attempt, style)
    if attempt.job.builds:
        text = f"the prefork fixture {attempt.job.builds} ended badly: {text}"
    elif attempt.job.nodeid != item.nodeid:
        text = f"the process of {attempt.job.nodeid} ended badly: {text}"
    report.outcome, report.longrepr = "failed", failure_repr(item, text)
    return as_our_own(report)


def _add_the_changes(reports: list[pytest.TestReport], text: str) -> None:
    """To the failure's own text, since junit XML leaves out a report's sections."""
    for report in [report for report in reports if report.failed][:1]:
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section(_CHANGED, text)
        else:
            report.longrepr = f"{report.longrepr}\n{f' {_CHANGED} ':-^80}\n{text}"


def _add_the_rest_of_the_time(reports: list[pytest.TestReport], attempt: Attempt) -> None:
    """Setup gets the start of the processes, and teardown their exit, so the sum is the cost."""
    phases = {report.when: report for report in reports if not is_subtest(report)}
    measured = _measured(attempt)
    rest = max(attempt.ended - attempt.began - sum(r.duration for r in phases.values()), 0)
    start = measured["setup"]["start"] - attempt.began if "setup" in measured else rest
    start = min(max(start, 0), rest)  # a test may have moved its clock
    cut_short = "call" in phases and "call" not in measured
    phases["setup"].duration += start
    phases["call" if cut_short else "teardown"].duration += rest - start
    clock = attempt.began
    for report in phases.values():
        report.start, report.stop = clock, clock + report.duration
        clock = report.stop


def _measured(attempt: Attempt) -> dict[events.When, dict[str, Any]]:
    reports = attempt.reports(diagnosis.speaker(attempt))
    return {sent.when: sent.data for sent in reports if sent.subtest is None}


def _of_the_speaker(attempt: Attempt) -> list[events.Report]:
    """Its reports. But a subtest has not passed if another rank skipped it, or gave it up."""
    speaker = diagnosis.speaker(attempt)
    reports = attempt.reports(speaker)
    for process in (process for process in attempt.processes if process != speaker):
        for n, (own, other) in enumerate(zip(reports, attempt.reports(process), strict=False)):
            is_the_same = own.subtest is not None and own.subtest == other.subtest
            if is_the_same and own.status == "passed" and other.status in ("skipped", "xfailed"):
                reports[n] = other
    return reports


def _as_reported(item: pytest.Item, attempt: Attempt) -> list[pytest.TestReport]:
    reports = []
    for sent in _of_the_speaker(attempt):
        own = sent.subtest is None
        sections = output.by_phase(attempt, sent.when) if own else list(sent.sections)
        # A new interpreter may know the test by another id.
        data = {**sent.data, "nodeid": item.nodeid, "location": item.location, "sections": sections}
        # pytest keeps every report, so they should share their strings.
        data["keywords"] = {sys.intern(str(name)): n for name, n in data["keywords"].items()}
        reports.append(load_report(item.config, data))
    if len(attempt.processes) > 1:
        reports[-1].user_properties = _recorded_properties(item, attempt)
    return reports


def _as_one_verdict(item: pytest.Item, attempt: Attempt) -> list[pytest.TestReport]:
    setup, call = _blank(item, attempt, "setup"), _blank(item, attempt, "call")
    teardown = _blank(item, attempt, "teardown")
    # junit XML takes the output from this report, and the terminal does not repeat it.
    teardown.sections = [(title, output.excerpt(text)) for title, text in output.by_stream(attempt)]
    causes = [finding.cause for finding in attempt.outcome.causes]
    # A fixture's error stays an error, and a test that never began has no call.
    in_setup = all(isinstance(c, Failed) and c.report.when == "setup" for c in causes)
    ended = setup if in_setup else call
    match attempt.outcome.verdict, causes:
        case Verdict.SKIPPED, [Skipped(reason), *_]:
            setup.outcome = "skipped"
            setup.longrepr = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}"
        case Verdict.XFAILED, _:
            ended.outcome, ended.wasxfail = "skipped", attempt.outcome.causes[0].xfail or ""
        case Verdict.FAILED, _:
            ended.outcome = "failed"
    return [setup, call, teardown] if setup.passed else [setup, teardown]


def _blank(item: pytest.Item, attempt: Attempt, when: events.When) -> pytest.TestReport:
    return pytest.TestReport(
        item.nodeid,
        item.location,
        dict.fromkeys(item.keywords, 1),
        "passed",
        None,
        when,
        duration=_measured(attempt).get(when, {}).get("duration", 0),
        start=attempt.began,
        stop=attempt.ended,
        user_properties=_recorded_properties(item, attempt),
    )


def _recorded_properties(item: pytest.Item, attempt: Attempt) -> list[tuple[str, object]]:
    """Those that any process recorded, each once."""
    found = list(item.user_properties)
    for _, event in attempt.log:
        if isinstance(event, events.Recorded) and event.kind == "property":
            found.append((event.name, event.value))
        elif isinstance(event, events.Report):
            found += event.data["user_properties"]
    return list({repr(pair): pair for pair in found}.values())


def _our_properties(attempt: Attempt) -> list[tuple[str, object]]:
    codes = sorted((i, event.code) for i, event in attempt.log if isinstance(event, events.Exited))
    costs = zip(Costs._fields, attempt.facts.costs, strict=False)
    return [
        ("xla_host", attempt.facts.host),
        ("xla_backend", ",".join(usage(attempt.log).backends) or "none"),
        ("xla_ranks", attempt.rank_count if attempt.log else 0),
        ("xla_exit_codes", ",".join(str(code) for _, code in codes)),
        *((f"xla_{name}", n) for name, n in costs if n is not None),
    ]


@functools.lru_cache(256)
def _shared(pair: tuple[str, object]) -> tuple[str, object]:
    return pair
