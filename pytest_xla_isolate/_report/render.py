"""The pytest process: the text of a failure. What happened and where, the stack, the output."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _events
from .._errors import NEVER_RAN
from . import stacks
from .evidence import Evidence
from .ranks import Names, name_ranks
from .verdict import (
    Broken,
    Cause,
    Died,
    Failed,
    Hung,
    NeverRan,
    Refused,
    Skipped,
    Survived,
    Verdict,
)

_FIRST_LINES, _LAST_LINES, _LINE_WIDTH = 5, 35, 400


@dataclass(frozen=True)
class Context:
    root: Path
    full_trace: bool
    evidence: Sequence[Evidence]  # by process
    names: Names
    output: Sequence[tuple[str, str]]  # titles and texts
    text_of: Callable[[_events.Report], str]
    notes: Sequence[str] = ()


def render(verdict: Verdict, context: Context) -> str:
    blocks = [block for alike in _fold(verdict, context) for block in _explain(alike, context)]
    blocks += context.notes
    blocks += [f"{title}:\n{_indent(excerpt(text))}" for title, text in context.output]
    return "\n\n".join(filter(None, blocks))


def _fold(verdict: Verdict, context: Context) -> list[dict[int, Cause]]:
    """Group the processes that failed alike, in the order in which they are to be read."""
    groups: dict[object, dict[int, Cause]] = {}
    for index, cause in verdict.causes:
        key: object
        match cause:
            case Died() | Hung():
                key = cause, _stacks(index, context)
            case Failed(report) | Skipped(report):
                key = (
                    report.when,
                    report.outcome,
                    report.data.get("_subtest.context", ""),
                    _place(report),
                )
            case _:
                key = cause
        groups.setdefault(repr(key), {}).setdefault(index, cause)

    def rank(alike: dict[int, Cause]) -> tuple[int, int]:
        cause = next(iter(alike.values()))
        # A lone process's fate leads, also when an assertion failed before it.
        later = isinstance(cause, Failed) and (cause.knock_on or len(context.evidence) == 1)
        # Ranks that hang together are waiting for the odd one out.
        return later, len(alike) if isinstance(cause, Hung) else 0

    return sorted(groups.values(), key=rank)


def _stacks(index: int, context: Context) -> str:
    threads = stacks.parse(context.evidence[index].stacks)
    return "\n".join(stacks.show(threads, context.root, context.full_trace))


def _crash(report: _events.Report) -> dict[str, Any]:
    longrepr = report.data["longrepr"]
    if isinstance(longrepr, tuple):
        return dict(zip(("path", "lineno", "message"), longrepr, strict=False))
    crash = longrepr.get("reprcrash") if isinstance(longrepr, dict) else None
    return crash or {"path": str(longrepr), "lineno": 0, "message": str(longrepr)}


def _place(report: _events.Report) -> tuple[object, ...]:
    crash = _crash(report)
    return crash["path"], crash["lineno"]


def _message(report: _events.Report) -> str:
    return str(_crash(report)["message"]).strip().partition("\n")[0][:_LINE_WIDTH]


def _name(causes: dict[int, Cause], context: Context) -> str:
    raised = [cause.raised for cause in causes.values() if isinstance(cause, Failed)]
    ranks = [each.rank for each in raised if each and each.rank is not None]
    return name_ranks(ranks) if len(ranks) == len(causes) else context.names(causes)


def _explain(alike: dict[int, Cause], context: Context) -> list[str]:
    (first, cause), *others = alike.items()
    # The first to fail is named alone; in a hang none is first.
    together = isinstance(cause, Hung | Skipped | NeverRan)
    name = _name(alike if together else {first: cause}, context)
    lines = [
        f"{name}: {headline(cause)}" if name and not isinstance(cause, Refused) else headline(cause)
    ]
    by_message: dict[str, dict[int, Cause]] = {}
    for index, other in [] if together else others:
        by_message.setdefault(headline(other), {})[index] = other
    for message, indexes in by_message.items():
        lines.append(
            f"{_name(indexes, context)}: {'the same' if message == headline(cause) else message}"
        )
    match cause:
        case Died() | Hung():
            return ["\n".join(lines), _stacks(first, context)]
        case Failed(report, knock_on=False):
            return ["\n".join(lines), context.text_of(report)]
    return ["\n".join(lines)]


def headline(cause: Cause) -> str:
    match cause:
        case Died(phase, code, expected):
            line = f"{describe_exit(code)} {_when(phase)}: {_meaning(phase, code)}"
            return line if expected is None else f"{line}; {_wanted(expected, code)}"
        case Hung(phase, seconds):
            return f"timed out after {seconds:g} s {_when(phase)}"
        case NeverRan():
            return NEVER_RAN
        case Refused(reason):
            return reason
        case Survived(expected):
            return f"the test returned normally, but must end with {describe_exit(expected)}"
        case Failed(report, knock_on):
            how = "lost another rank" if knock_on else "failed"
            if context := report.data.get("_subtest.context"):
                labels = [context["msg"], *(f"{k}={v}" for k, v in context["kwargs"].items())]
                how += f" in the subtest ({', '.join(filter(None, labels))})"
            return f"{how} {_when(report.when)}: {_message(report)}"
        case Skipped(report):
            reason = _message(report).removeprefix("Skipped: ")
            return f"skipped, while other ranks did not: {reason}"
        case Broken(phase, reason):
            first, newline, rest = reason.partition("\n")
            return reason if phase == "start" else f"{first} ({_when(phase)}){newline}{rest}"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def _when(phase: str) -> str:
    return {"start": "at start-up", "exit": "at exit"}.get(phase, f"during {phase}")


def _meaning(phase: str, code: int) -> str:
    if code < 0:
        return f"the process was killed ({signal.strsignal(-code)})"
    if phase == "exit":
        return "the process did not end cleanly"
    return "the process left before the test finished"


def _wanted(expected: int, code: int) -> str:
    return (
        "only the test's body may end it so"
        if code == expected
        else f"expected {describe_exit(expected)}"
    )


def excerpt(text: str) -> str:
    """The first lines and the last, where a crash's last words are."""
    text = text.rstrip("\n")
    lines = text.split("\n", _FIRST_LINES)
    if len(lines) > _FIRST_LINES:
        lines[-1:] = lines[-1].rsplit("\n", _LAST_LINES + 1)
    if len(lines) > _FIRST_LINES + _LAST_LINES + 1:
        lines[_FIRST_LINES : _FIRST_LINES + 2] = ["... lines left out ..."]
    half = _LINE_WIDTH // 2
    return "\n".join(
        line if len(line) <= _LINE_WIDTH else f"{line[:half]} ... {line[-half:]}" for line in lines
    )


def _indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.split("\n"))
