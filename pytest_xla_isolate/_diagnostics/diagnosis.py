"""The pytest process: what can be worked out of a failure, beyond its causes.

Which processes failed alike, what likely lies behind it, and what became of the other ranks.
"""

import signal
from collections.abc import Hashable, Iterator

from .._model import events
from .._model.attempt import Attempt, Dump
from .._model.causes import Broken, Cause, Died, Failed, Hung, OutOfMemory, Skipped
from .._model.outcome import Finding, Kind, Verdict
from . import known_errors, native, stacks
from .headlines import describe_size, name_processes
from .output import without_noise

_LAST_WORDS = 8000  # an abort prints its native stack after its message


def speaker(attempt: Attempt) -> int:
    """The process whose reports stand for the test: the lowest one that caused the verdict."""
    causes = (finding for finding in attempt.outcome.causes if finding.kind is not Kind.SECONDARY)
    return min((finding.participant for finding in causes), default=0)


def is_ordinary(attempt: Attempt) -> bool:
    """Whether pytest's own reports, as the speaker made them, say all there is to say."""
    outcome, process = attempt.outcome, speaker(attempt)
    if not any(report.when == "teardown" for report in attempt.reports(process)):
        return False
    if outcome.verdict in (Verdict.PASSED, Verdict.SKIPPED):
        return True
    if not all(isinstance(finding.cause, Failed) for finding in outcome.causes):
        return False
    if outcome.verdict is Verdict.XFAILED:  # which excuses these errors, as pytest would not
        return all(report.status != "stopped" for report in attempt.reports(process)) and all(
            f.kind is not Kind.SECONDARY for f in outcome.findings if f.participant == process
        )
    return not (
        attempt.rank_count > 1 or any(crashed_workers(attempt)) or hints(attempt) or peaks(attempt)
    )


def has_only_failed_reports(attempt: Attempt) -> bool:
    """Whether the test failed, and pytest made a report of each cause, as it does of no crash."""
    causes = [f.cause for f in attempt.outcome.failures if f.kind is not Kind.SECONDARY]
    return bool(causes) and all(isinstance(cause, Failed) for cause in causes)


def needs_its_own_reports(attempt: Attempt) -> bool:
    """Whether a failed test has subtests or a failed teardown, and all ranks reported alike before.

    A rank that was stopped or killed earlier lacks a report, and so is unlike the speaker.
    """
    reports = attempt.reports(speaker(attempt))
    has_subtests = any(report.subtest is not None for report in reports)
    in_teardown = {report.status for report in reports if report.when == "teardown"}
    courses = {
        tuple((r.when, r.subtest, r.status) for r in attempt.reports(i) if r.when != "teardown")
        for i in attempt.processes
    }
    return (
        has_only_failed_reports(attempt)
        and bool(in_teardown)
        and (has_subtests or not in_teardown.isdisjoint({"failed", "xfailed"}))
        and len(courses) == 1
        and all(status != "stopped" for _, _, status in courses.pop())
    )


def was_busy(attempt: Attempt) -> bool:
    """Whether the runtime said that the chip is busy, and a retry could hide nothing else."""
    said = []
    for finding in attempt.outcome.causes:
        match finding.cause:
            case _ if finding.kind is Kind.SECONDARY:
                continue
            case Failed(report, events.Raised(when, classes, message)) if (
                when != "teardown" and report.status == "failed"
            ):
                said.append(message if known_errors.is_from_a_runtime(classes) else "")
            case Broken("start" | "import", reason):
                said.append(reason)
            case Died("start" | "import" | "setup" | "call", code) if (
                code > 0 or code == -signal.SIGABRT
            ):
                said.append(attempt.evidence[finding.participant].stderr[-_LAST_WORDS:])
            case _:
                return False
    return bool(said) and all(map(known_errors.is_busy, said))


def likeness(finding: Finding[Cause], attempt: Attempt) -> Hashable:
    """Return a key that is equal for processes that failed in the same way, at the same place."""
    match cause := finding.cause:
        case Died() | Hung():
            evidence = attempt.evidence[finding.participant]
            dumps = (evidence.own, *evidence.workers) if isinstance(cause, Hung) else [evidence.own]
            return cause, tuple(sorted({tuple(sorted(stacks.distinct(dump))) for dump in dumps}))
        case OutOfMemory(_, limit):
            return "memory", limit
        case Failed(report):
            return report.when, report.status, report.subtest, report.location
        case Skipped(_, location):
            return "skipped", location
    return cause


def groups(attempt: Attempt) -> list[list[Finding[Cause]]]:
    """The failures, with those alike together, in the order in which they are to be read."""
    found: dict[Hashable, dict[int, Finding[Cause]]] = {}
    for finding in attempt.outcome.failures:
        found.setdefault(likeness(finding, attempt), {}).setdefault(finding.participant, finding)

    def order(alike: list[Finding[Cause]]) -> tuple[bool, int]:
        first = alike[0]
        # A lone process's fate leads, also when an assertion failed before it.
        later = first.kind is Kind.SECONDARY or (
            isinstance(first.cause, Failed) and len(attempt.evidence) == 1
        )
        # Ranks that hang together are waiting for the odd one out.
        return later, len(alike) - 1 if isinstance(first.cause, Hung) else 0

    return sorted((list(alike.values()) for alike in found.values()), key=order)


def crashed_workers(attempt: Attempt) -> Iterator[tuple[int, Dump]]:
    """Yield the crashed children of the processes that failed.

    Such a crash explains a failure but never makes one: a test may crash a worker on purpose.
    """
    for finding in attempt.outcome.failures:
        if isinstance(finding.cause, Failed | Hung | Broken):
            workers = attempt.evidence[finding.participant].workers
            yield from ((finding.participant, dump) for dump in workers if dump.fault)


def follows_a_crash(cause: Failed, attempt: Attempt) -> bool:
    crashed = any(dump.fault for evidence in attempt.evidence for dump in evidence.workers)
    return (
        crashed and cause.raised is not None and cause.raised.classes[0][1] == "BrokenProcessPool"
    )


def hints(attempt: Attempt) -> list[str]:
    """Return the likely causes. Output beside a failed assert is ignored: it may quote anything."""
    texts = []
    for finding in attempt.outcome.failures:
        cause, evidence = finding.cause, attempt.evidence[finding.participant]
        crashed = [dump for dump in evidence.workers if dump.fault]
        if isinstance(cause, Failed) and cause.raised and finding.kind is not Kind.SECONDARY:
            classes = cause.raised.classes
            if known_errors.may_be_known(classes) and not follows_a_crash(cause, attempt):
                texts.append(known_errors.describe(classes, cause.raised.message))
        elif isinstance(cause, Broken):
            texts.append(cause.reason)
        elif isinstance(cause, Died):
            crashed.append(evidence.own)
        elif isinstance(cause, Hung):
            # The test's own process may merely be busy in OpenMP. A fork of it is stuck there.
            for dump in evidence.workers:
                texts += native.show(native.of_a_hang(dump), full=False)
        for dump in crashed:
            texts += native.show(native.of_a_crash(dump, evidence.stderr), full=True)
        if crashed or isinstance(cause, Hung):
            texts.append(without_noise(evidence.stderr))
    return known_errors.hints(texts)


def peaks(attempt: Attempt) -> list[str]:
    causes = [failure.cause for failure in attempt.outcome.failures]
    over_the_limit = any(isinstance(cause, OutOfMemory) and cause.limit for cause in causes)
    if over_the_limit:
        title = "Peak memory added"
        sizes = {i: event.added for i, event in attempt.log if isinstance(event, events.OverLimit)}
    elif any(isinstance(event, events.KernelKilled) for _, event in attempt.log):
        title = "Peak resident memory, with shared pages"
        if not any(isinstance(cause, OutOfMemory) for cause in causes):
            title = f"The kernel killed a process for memory during this test.\n{title}"
        sizes = {i: event.peak for i, event in attempt.log if isinstance(event, events.Exited)}
    else:
        return []
    shares = [
        f"{name_processes(attempt, [i])} {describe_size(size)}".strip()
        for i, size in sorted(sizes.items())
    ]
    if over_the_limit and len(sizes) > 1:
        shares.append(f"together {describe_size(sum(sizes.values()))}")
    return [f"{title}: {'; '.join(shares)}."]


def fates(attempt: Attempt) -> dict[str, set[int]]:
    """What became of the processes that are no cause of the failure."""

    def reported(when: events.When, *statuses: events.Status) -> set[int]:
        return {
            index
            for index, event in attempt.log
            if isinstance(event, events.Report)
            and event.when == when
            and event.subtest is None
            and (not statuses or event.status in statuses)
        }

    def having(event: events.Event) -> set[int]:
        return {index for index, logged in attempt.log if logged == event}

    failures = attempt.outcome.failures
    explained = {failure.participant for failure in failures}
    ended = {failure.participant for failure in failures if isinstance(failure.cause, Died | Hung)}
    passed, stopped = reported("call", "passed"), having(events.Stopped())
    return {
        "Passed": passed - explained,
        "Stopped": stopped - passed - explained,
        "Teardown cut short": (stopped & having(events.Phase("teardown")))
        - reported("teardown")
        - ended,
    }
