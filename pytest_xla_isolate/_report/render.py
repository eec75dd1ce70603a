"""The pytest process: the text of a failure.

What happened and where; its likely cause; the stacks; the other ranks' fates; the output. The
whole is bounded, whatever the test printed and however many processes it had.
"""

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from .. import _events
from .._errors import NO_PDB
from . import known_errors, native, stacks
from .attempt import Attempt, Section
from .evidence import Dump
from .headlines import describe_exit, describe_size, headline, place
from .ranks import name_ranks
from .verdict import Broken, Cause, Died, Failed, Hung, NeverRan, OutOfMemory, Refused, Skipped

_MAX_LINES, _MAX_FOR_CAUSES = 200, 140
_FIRST_LINES, _LAST_LINES, _LINE_WIDTH = 5, 35, 400


class _Entry(NamedTuple):
    heading: str
    details: list[str]


def has_more_to_say(attempt: Attempt) -> bool:
    """Whether pytest's own report of an ordinary failure would leave out its cause."""
    return bool(
        attempt.verdict.causes and (_worker_crashes(attempt) or _hints(attempt) or _peaks(attempt))
    )


def render(attempt: Attempt, output: list[Section]) -> str:
    entries = _worker_crashes(attempt) + [_explain(alike, attempt) for alike in _fold(attempt)]
    first, *others = entries
    blocks = ["\n".join([first.heading, *_peaks(attempt), *_hints(attempt)]), *first.details]
    blocks += [block for entry in others for block in (entry.heading, *entry.details)]
    causes = "\n\n".join(filter(None, blocks))
    written = "\n\n".join(f"{title}:\n{_indent(excerpt(text))}" for title, text in output)
    notes = "\n".join(_notes(attempt))
    if not _is_full(attempt):
        causes = _cut(causes, _MAX_FOR_CAUSES)
        written = _cut(written, _MAX_LINES - (causes + notes).count("\n") - 10)
    text = "\n\n".join(filter(None, [causes, notes, written]))
    if attempt.kept and "left out" in text:
        text += f"\n\nThe whole output and all stacks are in {attempt.kept}"
    return text


def _is_full(attempt: Attempt) -> bool:
    return bool(attempt.item.config.getoption("fulltrace", False))


def _fold(attempt: Attempt) -> list[dict[int, Cause]]:
    """Group the processes that failed alike, in the order in which they are to be read."""
    groups: dict[str, dict[int, Cause]] = {}
    for index, cause in attempt.verdict.causes:
        key: object = cause
        if isinstance(cause, Died | Hung):
            evidence = attempt.evidence[index]
            dumps = (evidence.own, *evidence.workers) if isinstance(cause, Hung) else [evidence.own]
            key = cause, list(dict.fromkeys(_python_stacks(dump, attempt) for dump in dumps))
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


def _explain(alike: dict[int, Cause], attempt: Attempt) -> _Entry:
    (first, cause), *others = alike.items()
    if isinstance(cause, Refused) or (isinstance(cause, OutOfMemory) and cause.limit):
        return _Entry(headline(cause), [])  # no rank's doing in particular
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
        details = [_crash_stacks(evidence.own, evidence.stderr, attempt)]
    elif isinstance(cause, Hung):
        details = [_hang_stacks([attempt.evidence[i].own for i in alike], attempt)]
        details += _hung_workers([w for i in alike for w in attempt.evidence[i].workers], attempt)
    elif isinstance(cause, Failed) and not cause.knock_on and not _follows_a_crash(cause, attempt):
        details = [_as_text(attempt.load(cause.report))]
    elif isinstance(cause, Failed) and not cause.knock_on:
        lines[0] = f"{lines[0]} (a knock-on of that crash)"
    return _Entry("\n".join(lines), details)


def _as_text(report: pytest.TestReport) -> str:
    """``longreprtext``, which strips the indent of its first line."""
    text = report.longreprtext
    return f"    {text}" if re.match(r"@|def |async def ", text) else text


def _python_stacks(dump: Dump, attempt: Attempt) -> str:
    threads = stacks.parse(dump.stacks) or [
        stacks.Thread(False, tuple(map(stacks.Frame._make, frames)))
        for frames in native.python_frames(dump)
    ]
    return "\n".join(
        stacks.show(threads, attempt.item.config.invocation_params.dir, _is_full(attempt))
    )


def _with_native(python: str, frames: list[native.Frame], attempt: Attempt) -> str:
    shown = native.show(frames, _is_full(attempt))
    return "\n".join(
        filter(
            None, [python, *(["Native frames (most recent call first):", *shown] if shown else [])]
        )
    )


def _crash_stacks(dump: Dump, stderr: str, attempt: Attempt) -> str:
    return _with_native(_python_stacks(dump, attempt), native.of_a_crash(dump, stderr), attempt)


def _hang_stacks(alike: list[Dump], attempt: Attempt) -> str:
    frames = max(map(native.of_a_hang, alike), key=len)  # pystack looked at one of them
    return _with_native(_python_stacks(alike[0], attempt), frames, attempt)


def _hung_workers(workers: list[Dump], attempt: Attempt) -> Iterator[str]:
    alike: dict[str, list[Dump]] = {}
    for dump in workers:
        if dump.command and not dump.fault:
            alike.setdefault(_python_stacks(dump, attempt) or dump.command, []).append(dump)
    for same in sorted(alike.values(), key=len):
        count = "A process" if len(same) == 1 else f"{len(same)} processes"
        heading = f"{count} that it started, pid {', '.join(str(dump.pid) for dump in same[:8])}:"
        yield f"{heading}\n{_indent(_hang_stacks(same, attempt) or same[0].command[:_LINE_WIDTH])}"


def _worker_crashes(attempt: Attempt) -> list[_Entry]:
    """They explain a failure, and never make one: a test may crash a worker on purpose."""
    entries: dict[str, _Entry] = {}
    for index, cause in attempt.verdict.causes:
        evidence = attempt.evidence[index]
        for dump in evidence.workers if isinstance(cause, Failed | Hung | Broken) else ():
            if dump.fault:
                what = describe_exit(-dump.fault)
                what += f" in a process that the test started (pid {dump.pid})"
                shown = _crash_stacks(dump, evidence.stderr, attempt)
                entries.setdefault(shown, _Entry(_named(attempt.names([index]), what), [shown]))
    return list(entries.values())


def _follows_a_crash(cause: Failed, attempt: Attempt) -> bool:
    crashed = any(dump.fault for evidence in attempt.evidence for dump in evidence.workers)
    return (
        crashed and cause.raised is not None and cause.raised.classes[0][1] == "BrokenProcessPool"
    )


def _hints(attempt: Attempt) -> list[str]:
    """Never from the output of a test that only failed an assertion: it may quote anything."""
    texts = []
    for index, cause in attempt.verdict.causes:
        evidence = attempt.evidence[index]
        crashed = [dump for dump in evidence.workers if dump.fault]
        if isinstance(cause, Failed) and cause.raised and not cause.knock_on:
            if known_errors.is_from_a_runtime(cause.raised) and not _follows_a_crash(
                cause, attempt
            ):
                texts.append(known_errors.describe(cause.raised))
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
            texts.append(known_errors.without_noise(evidence.stderr))
    return known_errors.hints(texts)


def _peaks(attempt: Attempt) -> list[str]:
    causes = [cause for _, cause in attempt.verdict.causes]
    if any(isinstance(cause, OutOfMemory) and cause.limit for cause in causes):
        title = "Peak memory added"
        sizes = {i: event.added for i, event in attempt.log if isinstance(event, _events.OverLimit)}
    elif any(isinstance(event, _events.KernelKilled) for _, event in attempt.log):
        title = "Peak resident memory, with shared pages"
        if not any(isinstance(cause, OutOfMemory) for cause in causes):
            title = f"The kernel killed a process for memory during this test.\n{title}"
        sizes = {i: event.peak for i, event in attempt.log if isinstance(event, _events.Exited)}
    else:
        return []
    each = [
        f"{attempt.names([i])} {describe_size(size)}".strip() for i, size in sorted(sizes.items())
    ]
    together = (
        f"; together {describe_size(sum(sizes.values()))}"
        if len(sizes) > 1 and "added" in title
        else ""
    )
    return [f"{title}: {'; '.join(each)}{together}."]


def _notes(attempt: Attempt) -> Iterator[str]:
    causes = attempt.verdict.causes
    if attempt.may_be_an_earlier_tests_doing:
        yield f"Earlier tests in the same process: {attempt.earlier}. Any of them may be the cause."
    if any(isinstance(cause, Hung) for _, cause in causes):
        dumps = [dump for each in attempt.evidence for dump in (each.own, *each.workers)]
        yield from filter(None, [native.how_to_get_more(dumps)])
    if any(isinstance(cause, Died) and cause.code == -signal.SIGKILL for _, cause in causes):
        yield "The kernel counted no kill for memory, so another process probably sent the SIGKILL."
    if len(attempt.evidence) > 1 and not isinstance(causes[0][1], Refused):
        if fates := [
            f"{fate}: {attempt.names(who)}." for fate, who in _fates(attempt).items() if who
        ]:
            yield " ".join(fates)
        if attempt.item.config.getoption("usepdb", False):
            yield f"--pdb was given, but {NO_PDB}"


def _fates(attempt: Attempt) -> dict[str, set[int]]:
    def reported(when: str, *outcomes: str) -> set[int]:
        return {
            index
            for index, event in attempt.log
            if isinstance(event, _events.Report)
            and event.when == when
            and not event.subtest
            and (not outcomes or event.outcome in outcomes)
        }

    def having(event: _events.Event) -> set[int]:
        return {index for index, each in attempt.log if each == event}

    explained = {index for index, _ in attempt.verdict.causes}
    ended = {index for index, cause in attempt.verdict.causes if isinstance(cause, Died | Hung)}
    passed, stopped = reported("call", "passed"), having(_events.Stopped())
    return {
        "Passed": passed - explained,
        "Stopped": stopped - passed - explained,
        "Teardown cut short": (stopped & having(_events.Phase("teardown")))
        - reported("teardown")
        - ended,
    }


def excerpt(text: str) -> str:
    """The first lines and the last, where a crash's last words are."""
    head = text.rstrip("\n").split("\n", _FIRST_LINES)
    tail = head.pop().rsplit("\n", 10 * _LAST_LINES) if len(head) > _FIRST_LINES else []
    half = _LINE_WIDTH // 2
    lines = [
        line if len(line) <= _LINE_WIDTH else f"{line[:half]} ... left out ... {line[-half:]}"
        for line in head + tail
    ]
    lines = known_errors.without_noise("\n".join(lines)).split("\n")
    if len(lines) > _FIRST_LINES + _LAST_LINES + 1:
        lines[_FIRST_LINES:-_LAST_LINES] = ["... lines left out ..."]
    return "\n".join(lines)


def _cut(text: str, most: int) -> str:
    lines = [line[: 4 * _LINE_WIDTH] for line in text.split("\n")]
    if len(lines) > most:
        lines[most:] = [f"... {len(lines) - most} lines left out; --full-trace shows them"]
    return "\n".join(lines)


def _indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.split("\n"))
