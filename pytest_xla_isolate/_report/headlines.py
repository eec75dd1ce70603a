"""The pytest process: each cause of failure, in words. Users search for these."""

import re
import signal
from typing import Any

from .. import _events
from .._errors import NEVER_RAN
from .causes import (
    Broken,
    Cause,
    Died,
    Failed,
    Hung,
    NeverRan,
    OutOfMemory,
    Refused,
    Skipped,
    Survived,
    Unfinished,
)

_WIDTH = 400


def headline(cause: Cause) -> str:
    """Its first line says what happened, and in which phase."""
    match cause:
        case Died(phase, code, expected):
            line = f"{describe_exit(code)} {_when(phase)}: {_meaning(phase, code)}"
            return line if expected is None else f"{line}; {_wanted(expected, code)}"
        case Hung(phase, seconds):
            return f"timed out after {seconds:g} s {_when(phase)}"
        case OutOfMemory(phase, None):
            return f"out of memory {_when(phase)}: the kernel killed the process (SIGKILL)"
        case OutOfMemory(phase, limit):
            size = describe_size(limit or 0)
            return f"out of memory {_when(phase)}: over the memory_limit of {size}"
        case Unfinished(phase):
            return f"the test's process was not seen to finish ({_when(phase)})"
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
                label = ", ".join(filter(None, labels))
                how += f" in the subtest ({label})" if label else " in a subtest"
            return f"{how} {_when(report.when)}: {_message(report)}"
        case Skipped(report):
            return (
                f"skipped, while other ranks did not: {_message(report).removeprefix('Skipped: ')}"
            )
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


def describe_size(size: int) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def place(report: _events.Report) -> tuple[object, ...]:
    """Where a failure or a skip was raised."""
    crash = _crash(report)
    return crash["path"], crash["lineno"]


def _crash(report: _events.Report) -> dict[str, Any]:
    longrepr = report.data["longrepr"]
    if isinstance(longrepr, tuple):
        return dict(zip(("path", "lineno", "message"), longrepr, strict=False))
    crash = longrepr.get("reprcrash") if isinstance(longrepr, dict) else None
    return crash or {"path": str(longrepr), "lineno": 0, "message": str(longrepr)}


def _message(report: _events.Report) -> str:
    text = str(_crash(report)["message"]).strip()
    # Some reports, such as that of a missing fixture, are only text, with the error marked.
    marked = re.search(r"(?m)^E +(.*)", text) if isinstance(report.data["longrepr"], str) else None
    line = marked[1] if marked else text.partition("\n")[0]
    # Without its module, the exception leaves room for its message in the short summary.
    return re.sub(r"^(\w+\.)+(?=\w+: )", "", line)[:_WIDTH]


def _when(phase: str) -> str:
    return {"start": "at start-up", "exit": "at exit"}.get(phase, f"during {phase}")


def _meaning(phase: str, code: int) -> str:
    if code < 0:
        return f"the process was killed ({signal.strsignal(-code)})"
    if phase == "exit":
        return "the process did not end cleanly"
    return "the process left before the test finished"


def _wanted(expected: int, code: int) -> str:
    if code == expected:
        return "only the test's body may end it so"
    return f"expected {describe_exit(expected)}"
