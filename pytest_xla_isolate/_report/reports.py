"""The pytest process: the setup, call and teardown reports of one attempt.

A test that ended in an ordinary way keeps the reports that its process made. Any other gets
one failed call report, between a setup and a teardown that pass: one test, one verdict.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pytest

from .. import _compat, _events
from .._errors import NO_PDB
from .evidence import Evidence
from .ranks import Names
from .render import Context, excerpt, render
from .verdict import Died, Failed, Hung, Refused, Verdict


@dataclass(frozen=True)
class Attempt:
    item: pytest.Item
    log: _events.Log
    verdict: Verdict
    evidence: Sequence[Evidence]
    names: Names
    began: float  # by the wall clock
    notes: Sequence[str] = ()  # for the summary

    def sent(self, process: int) -> list[_events.Report]:
        return [e for index, e in self.log if index == process and isinstance(e, _events.Report)]


def build(attempt: Attempt) -> list[pytest.TestReport]:
    verdict, alone = attempt.verdict, attempt.names.count == 1
    sent = attempt.sent(0)
    ordinary = all(alone and isinstance(cause, Failed) for _, cause in verdict.causes)
    if ordinary and verdict.xfail is None and any(report.when == "teardown" for report in sent):
        return _as_reported(attempt, sent)
    return _as_one_verdict(attempt, sent)


def _as_reported(attempt: Attempt, sent: list[_events.Report]) -> list[pytest.TestReport]:
    reports = [_load(attempt.item, report) for report in sent]
    processes = range(len(attempt.evidence))
    for report in reports:
        if not _compat.is_subtest(report):
            report.sections = _by_rank(
                attempt, [_sections(attempt, i, report.when) for i in processes]
            )
    if len(processes) > 1:
        reports[-1].user_properties = _properties(attempt)
    return reports


def _as_one_verdict(attempt: Attempt, sent: list[_events.Report]) -> list[pytest.TestReport]:
    item, verdict = attempt.item, attempt.verdict
    output = _by_rank(attempt, [_streams(attempt, i) for i in range(len(attempt.evidence))])
    setup, call, teardown = (_blank(attempt, when, sent) for when in ("setup", "call", "teardown"))
    call.duration = max(call.stop - attempt.began - setup.duration - teardown.duration, 0)
    # junit XML takes the output from this report, and the terminal does not repeat it.
    teardown.sections = [(title, excerpt(text)) for title, text in output]
    if verdict.skip is not None:
        line = (item.location[1] or 0) + 1
        setup.outcome, setup.longrepr = (
            "skipped",
            (str(item.path), line, f"Skipped: {verdict.skip}"),
        )
        return [setup, teardown]
    if verdict.xfail is not None:
        call.outcome, call.wasxfail = "skipped", verdict.xfail
    elif verdict.causes:
        context = Context(
            item.config.invocation_params.dir,
            item.config.getoption("fulltrace", False),
            attempt.evidence,
            attempt.names,
            output,
            lambda report: _load(item, report).longreprtext,
            _notes(attempt),
        )
        # A fixture's error stays an error.
        in_setup = all(
            isinstance(c, Failed) and c.report.when == "setup" for _, c in verdict.causes
        )
        failed = setup if in_setup else call
        failed.outcome = "failed"
        failed.longrepr = _compat.failure_text(item, render(verdict, context))
        if in_setup:
            return [setup, teardown]
    return [setup, call, teardown]


def _notes(attempt: Attempt) -> list[str]:
    if len(attempt.evidence) == 1 or isinstance(attempt.verdict.causes[0][1], Refused):
        return []
    explained = {index for index, _ in attempt.verdict.causes}
    passed = {
        i
        for i in range(len(attempt.evidence))
        if any(
            r.when == "call" and r.outcome == "passed" and not r.subtest for r in attempt.sent(i)
        )
    }
    stopped = {index for index, event in attempt.log if isinstance(event, _events.Stopped)}
    fates = {"Passed": passed - explained, "Stopped": stopped - passed - explained}
    fates["Teardown cut short"] = {
        index
        for index in stopped
        if (index, _events.Phase("teardown")) in attempt.log
        and not any(report.when == "teardown" for report in attempt.sent(index))
        and not any(i == index and isinstance(c, Died | Hung) for i, c in attempt.verdict.causes)
    }
    notes = [f"{fate}: {attempt.names(indexes)}." for fate, indexes in fates.items() if indexes]
    if attempt.item.config.getoption("usepdb", False):
        notes.append(f"--pdb was given, but {NO_PDB}")
    return [" ".join(notes)]


def _load(item: pytest.Item, sent: _events.Report) -> pytest.TestReport:
    # A new interpreter may know the test by another id, as it is given other paths.
    return _compat.load_report(item.config, sent.data | {"nodeid": item.nodeid})


def _blank(
    attempt: Attempt, when: Literal["setup", "call", "teardown"], sent: list[_events.Report]
) -> pytest.TestReport:
    item = attempt.item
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


def _sections(attempt: Attempt, process: int, when: str | None) -> list[tuple[str, str]]:
    """A process's output up to the end of a phase. Each report repeats its predecessors'."""
    sections = []
    for report in attempt.sent(process):
        if not report.subtest:
            sections = report.data["sections"]
            if report.when == when != "teardown":
                return list(sections)
    evidence = attempt.evidence[process]
    rest = {"stdout": evidence.stdout, "stderr": evidence.stderr}
    return [
        *sections,
        *((f"Captured {name} teardown", text) for name, text in rest.items() if text),
    ]


def _streams(attempt: Attempt, process: int) -> list[tuple[str, str]]:
    """All of a process's output, stream by stream."""
    streams: dict[str, str] = {}
    for title, text in _sections(attempt, process, "teardown"):
        stream = title.rpartition(" ")[0] or title
        streams[stream] = streams.get(stream, "") + (text if text.endswith("\n") else text + "\n")
    return list(streams.items())


def _by_rank(attempt: Attempt, sections: list[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """Label each process's sections, the first cause's first. Equal ones are given once."""
    if len(sections) == 1:
        return sections[0]
    order = [*(index for index, _ in attempt.verdict.causes), *range(len(sections))]
    writers: dict[tuple[str, str], list[int]] = {}
    for index in dict.fromkeys(order):
        for section in sections[index]:
            writers.setdefault(section, []).append(index)
    return [(title + attempt.names.suffix(who), text) for (title, text), who in writers.items()]
