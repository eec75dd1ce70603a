"""The pytest process: the text of a failure. What happened and where, the stack, the output."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import _events
from . import stacks
from .evidence import Evidence
from .verdict import Broken, Cause, Died, Failed, Hung, Survived, Verdict

_FIRST_LINES, _LAST_LINES, _LINE_WIDTH = 5, 35, 400


@dataclass(frozen=True)
class Context:
    root: Path
    full_trace: bool
    evidence: Sequence[Evidence]  # by process
    output: Sequence[tuple[str, str]]  # titles and texts
    text_of: Callable[[_events.Report], str]


def render(verdict: Verdict, context: Context) -> str:
    # The process's fate leads, also when an assertion failed before it.
    causes = sorted(verdict.causes, key=lambda entry: isinstance(entry[1], Failed))
    blocks = [block for index, cause in causes for block in _explain(index, cause, context)]
    blocks += [f"{title}:\n{_indent(excerpt(text))}" for title, text in context.output]
    return "\n\n".join(filter(None, blocks))


def _explain(index: int, cause: Cause, context: Context) -> list[str]:
    match cause:
        case Died() | Hung():
            threads = stacks.parse(context.evidence[index].stacks)
            shown = stacks.show(threads, context.root, context.full_trace)
            return [headline(cause), "\n".join(shown)]
        case Failed(report):
            return [headline(cause), context.text_of(report)]
        case Survived() | Broken():
            return [headline(cause)]


def headline(cause: Cause) -> str:
    match cause:
        case Died(phase, code, expected):
            line = f"{describe_exit(code)} {_when(phase)}: {_meaning(phase, code)}"
            return line if expected is None else f"{line}; {_wanted(expected, code)}"
        case Hung(phase, seconds):
            return f"timed out after {seconds:g} s {_when(phase)}"
        case Survived(expected):
            return f"the test returned normally, but must end with {describe_exit(expected)}"
        case Failed(report):
            return f"failed {_when(report.when)}:"
        case Broken(phase, reason):
            first, newline, rest = reason.partition("\n")
            return f"{first} ({_when(phase)}){newline}{rest}"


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
