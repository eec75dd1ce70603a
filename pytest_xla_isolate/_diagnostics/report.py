"""The pytest process: the text of a failure.

What happened and where; its likely cause; the stacks; the other ranks' fates; the output. The
whole is bounded, whatever the test printed and however many processes it had.
"""

import signal
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._model import events
from .._model.attempt import Attempt, Dump
from .._model.causes import (
    Agreed,
    Cause,
    Died,
    Failed,
    Hung,
    NeverRan,
    OutOfMemory,
    Refused,
    Skipped,
)
from .._model.history import Change
from .._model.outcome import Finding, Kind
from . import diagnosis, native, output, stacks
from .headlines import describe_exit, headline, name_processes, name_ranks

_MAX_LINES, _MAX_FOR_CAUSES = 200, 140


class Style(NamedTuple):
    """What pytest's own options say about a report."""

    root: Path = Path()  # paths are shown relative to it
    full_trace: bool = False


def failure_text(attempt: Attempt, style: Style) -> str:
    first = attempt.outcome.failures[0].cause
    return first.text if isinstance(first, Agreed) else _Writer(attempt, style).write()


def changes_text(attempt: Attempt) -> str:
    """The settings that earlier tests had left changed as this one began, by test. Or nothing."""
    processes: dict[Change, list[int]] = {}
    for process, change in attempt.before.changes:
        processes.setdefault(change, []).append(process)
    by_test: dict[str, list[str]] = {}
    for change, where in processes.items():
        line = f"  {change.setting}: {change.start} -> {change.now}"
        if len(where) < len(attempt.processes):
            line += f" ({name_processes(attempt, sorted(where))})"
        by_test.setdefault(change.nodeid, []).append(line)
    return "\n".join(line for nodeid, lines in by_test.items() for line in (nodeid, *lines))


class _Entry(NamedTuple):
    """The part of a report for one cause. Processes that failed alike share one."""

    heading: str
    details: list[str]


class _Writer:
    """Writes one report, and keeps track of whether it has left anything out."""

    def __init__(self, attempt: Attempt, style: Style) -> None:
        self._attempt = attempt
        self._style = style
        self._shortened = False

    def write(self) -> str:
        attempt = self._attempt
        entries = self._worker_crashes() + [
            self._explain(alike) for alike in diagnosis.groups(attempt)
        ]
        first, *others = entries
        lead = "\n".join([first.heading, *diagnosis.peaks(attempt), *diagnosis.hints(attempt)])
        blocks = [lead, *first.details]
        blocks += [block for entry in others for block in (entry.heading, *entry.details)]
        causes = self._cut("\n\n".join(filter(None, blocks)), _MAX_FOR_CAUSES)
        remarks = "\n".join(self._remarks())
        printed = "\n\n".join(
            f"{title}:\n{output.indent(self._excerpt(text))}"
            for title, text in output.by_stream(attempt)
        )
        printed = self._cut(printed, _MAX_LINES - (causes + remarks).count("\n") - 10)
        parts = [causes, remarks, printed]
        if self._shortened and attempt.kept:
            parts.append(f"The whole output and all stacks are in {attempt.kept}")
        return "\n\n".join(filter(None, parts))

    def _cut(self, text: str, most: int) -> str:
        shown = text if self._style.full_trace else output.cut(text, most)
        self._shortened |= shown != text
        return shown

    def _excerpt(self, text: str) -> str:
        shown = output.excerpt(text)
        self._shortened |= shown != text.rstrip("\n")
        return shown

    def _worker_crashes(self) -> list[_Entry]:
        entries: dict[Hashable, _Entry] = {}
        for index, dump in diagnosis.crashed_workers(self._attempt):
            what = describe_exit(-(dump.fault or 0))
            what += f" in a process that the test started (pid {dump.pid})"
            frames = native.of_a_crash(dump, self._attempt.evidence[index].stderr)
            heading = _named(name_processes(self._attempt, [index]), what)
            entry = _Entry(heading, [self._stacks(dump, frames)])
            entries.setdefault((stacks.distinct(dump), tuple(frames)), entry)
        return list(entries.values())

    def _explain(self, alike: list[Finding[Cause]]) -> _Entry:
        first, *others = alike
        cause, evidence = first.cause, self._attempt.evidence[first.participant]
        if isinstance(cause, Refused) or (isinstance(cause, OutOfMemory) and cause.limit):
            return _Entry(headline(first), [])  # no rank's doing in particular
        # The first to fail is named alone; in a hang none is first.
        together = isinstance(cause, Hung | Skipped | NeverRan)
        lines = [_named(self._name(alike if together else [first]), headline(first))]
        by_message: dict[str, list[Finding[Cause]]] = {}
        for other in [] if together else others:
            by_message.setdefault(headline(other), []).append(other)
        for message, same in by_message.items():
            said = "the same" if message == headline(first) else message
            lines.append(_named(self._name(same), said))
        details = []
        if isinstance(cause, Died) and first.kind is not Kind.SECONDARY:
            details = [self._stacks(evidence.own, native.of_a_crash(evidence.own, evidence.stderr))]
        elif isinstance(cause, Hung):
            hung = [self._attempt.evidence[finding.participant] for finding in alike]
            details = [self._hang_stacks([evidence.own for evidence in hung])]
            details += self._hung_workers([dump for evidence in hung for dump in evidence.workers])
        elif isinstance(cause, Failed) and first.kind is not Kind.SECONDARY:
            if diagnosis.follows_a_crash(cause, self._attempt):
                lines[0] += " (a knock-on of that crash)"
            else:
                details = [cause.report.text]
        return _Entry("\n".join(lines), details)

    def _name(self, findings: list[Finding[Cause]]) -> str:
        """Name the ranks of these findings. Of a process with several, name the one that failed."""
        raised = [finding.cause.raised for finding in findings if isinstance(finding.cause, Failed)]
        ranks = [error.rank for error in raised if error and error.rank is not None]
        if len(ranks) == len(findings):
            return name_ranks(ranks)
        return name_processes(self._attempt, [finding.participant for finding in findings])

    def _stacks(self, dump: Dump, frames: list[native.Frame]) -> str:
        full = self._style.full_trace
        self._shortened |= not full and stacks.is_long(dump)
        lines = stacks.show(dump, self._style.root, full)
        if frames:
            lines += ["Native frames (most recent call first):", *native.show(frames, full)]
        return "\n".join(lines)

    def _hang_stacks(self, alike: list[Dump]) -> str:
        # pystack looked at only one of them.
        return self._stacks(alike[0], max(map(native.of_a_hang, alike), key=len))

    def _hung_workers(self, workers: list[Dump]) -> Iterator[str]:
        alike: dict[Hashable, list[Dump]] = {}
        for dump in workers:
            if dump.command and not dump.fault:
                alike.setdefault(stacks.distinct(dump) or dump.command, []).append(dump)
        for same in sorted(alike.values(), key=len):
            count = "A process" if len(same) == 1 else f"{len(same)} processes"
            pids = ", ".join(str(dump.pid) for dump in same[:8])
            where = self._hang_stacks(same) or same[0].command[: output.LINE_WIDTH]
            yield f"{count} that it started, pid {pids}:\n{output.indent(where)}"

    def _remarks(self) -> Iterator[str]:
        attempt = self._attempt
        causes = [failure.cause for failure in attempt.outcome.failures]
        is_finished = events.of(events.Finished, attempt.log)
        if events.of(events.CheckingTheDevice, attempt.log) and not is_finished:
            yield (
                "The test left the device unable to compute: its process did not get through the"
                " tiny computation that follows a failure."
            )
        if attempt.facts.answers_for_earlier:
            yield (
                f"Earlier tests in the same process: {attempt.earlier}. Any of them may be the"
                " cause, so no xfail mark or rerun covers this."
            )
        if any(isinstance(cause, Hung) for cause in causes):
            dumps = [
                dump for evidence in attempt.evidence for dump in (evidence.own, *evidence.workers)
            ]
            yield from native.why_missing(dumps)
        if any(isinstance(cause, Died) and cause.code == -signal.SIGKILL for cause in causes):
            yield (
                "The kernel counted no kill for memory,"
                " so another process probably sent the SIGKILL."
            )
        if len(attempt.evidence) > 1 and not isinstance(causes[0], Refused):
            fates = diagnosis.fates(attempt).items()
            if said := [f"{fate}: {name_processes(attempt, who)}." for fate, who in fates if who]:
                yield " ".join(said)


def _named(name: str, line: str) -> str:
    return f"{name}: {line}" if name else line
