"""The pytest process: a report's entries. Processes that failed alike share one."""

import re
from typing import NamedTuple

import pytest

from .attempt import Attempt
from .causes import Broken, Cause, Died, Failed, Hung, NeverRan, OutOfMemory, Refused, Skipped
from .diagnosis import follows_a_crash
from .headlines import describe_exit, headline, place
from .ranks import name_ranks
from .whereabouts import crash_stacks, hang_stacks, hung_workers, python_stacks


class Entry(NamedTuple):
    heading: str
    details: list[str]


def fold(attempt: Attempt) -> list[dict[int, Cause]]:
    """Group the processes that failed alike, in the order in which they are to be read."""
    groups: dict[str, dict[int, Cause]] = {}
    for index, cause in attempt.verdict.causes:
        key: object = cause
        if isinstance(cause, Died | Hung):
            evidence = attempt.evidence[index]
            dumps = (evidence.own, *evidence.workers) if isinstance(cause, Hung) else [evidence.own]
            key = cause, list(dict.fromkeys(python_stacks(dump, attempt) for dump in dumps))
        elif isinstance(cause, OutOfMemory):
            key = OutOfMemory, cause.limit
        elif isinstance(cause, Failed | Skipped):
            report = cause.report
            key = report.when, report.outcome, report.data.get("_subtest.context"), place(report)
        groups.setdefault(repr(key), {}).setdefault(index, cause)

    def order(alike: dict[int, Cause]) -> tuple[int, int]:
        cause = next(iter(alike.values()))
        # A lone process's fate leads, also when an assertion failed before it.
        later = isinstance(cause, Failed) and (cause.knock_on or len(attempt.evidence) == 1)
        # Ranks that hang together are waiting for the odd one out.
        return later, len(alike) if isinstance(cause, Hung) else 0

    return sorted(groups.values(), key=order)


def _name(causes: dict[int, Cause], attempt: Attempt) -> str:
    raised = [cause.raised for cause in causes.values() if isinstance(cause, Failed)]
    ranks = [each.rank for each in raised if each and each.rank is not None]
    return name_ranks(ranks) if len(ranks) == len(causes) else attempt.names(causes)


def _named(name: str, line: str) -> str:
    return f"{name}: {line}" if name else line


def explain(alike: dict[int, Cause], attempt: Attempt) -> Entry:
    (first, cause), *others = alike.items()
    if isinstance(cause, Refused) or (isinstance(cause, OutOfMemory) and cause.limit):
        return Entry(headline(cause), [])  # no rank's doing in particular
    # The first to fail is named alone; in a hang none is first.
    together = isinstance(cause, Hung | Skipped | NeverRan)
    lines = [_named(_name(alike if together else {first: cause}, attempt), headline(cause))]
    by_message: dict[str, dict[int, Cause]] = {}
    for index, other in [] if together else others:
        by_message.setdefault(headline(other), {})[index] = other
    for message, same in by_message.items():
        lines.append(
            _named(_name(same, attempt), "the same" if message == headline(cause) else message)
        )
    evidence, details = attempt.evidence[first], []
    if isinstance(cause, Died):
        details = [crash_stacks(evidence.own, evidence.stderr, attempt)]
    elif isinstance(cause, Hung):
        details = [hang_stacks([attempt.evidence[i].own for i in alike], attempt)]
        details += hung_workers([w for i in alike for w in attempt.evidence[i].workers], attempt)
    elif isinstance(cause, Failed) and not cause.knock_on and not follows_a_crash(cause, attempt):
        details = [_as_text(attempt.load(cause.report))]
    elif isinstance(cause, Failed) and not cause.knock_on:
        lines[0] = f"{lines[0]} (a knock-on of that crash)"
    return Entry("\n".join(lines), details)


def _as_text(report: pytest.TestReport) -> str:
    """``longreprtext``, which strips the indent of its first line."""
    text = report.longreprtext
    return f"    {text}" if re.match(r"@|def |async def ", text) else text


def worker_crashes(attempt: Attempt) -> list[Entry]:
    """They explain a failure, and never make one: a test may crash a worker on purpose."""
    entries: dict[str, Entry] = {}
    for index, cause in attempt.verdict.causes:
        evidence = attempt.evidence[index]
        for dump in evidence.workers if isinstance(cause, Failed | Hung | Broken) else ():
            if dump.fault:
                what = describe_exit(-dump.fault)
                what += f" in a process that the test started (pid {dump.pid})"
                shown = crash_stacks(dump, evidence.stderr, attempt)
                entries.setdefault(shown, Entry(_named(attempt.names([index]), what), [shown]))
    return list(entries.values())
