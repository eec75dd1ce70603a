"""The pytest process: each cause of failure, and whose it is, in words. Users search for these."""

import itertools
import signal
from collections.abc import Iterable

from .._errors import NEVER_RAN
from .._model import causes
from .._model.attempt import Attempt
from .._model.events import Stage
from .._model.outcome import Finding, Kind


def headline(finding: Finding[causes.Cause]) -> str:
    """Describe a finding. The first line says what happened, and in which phase."""
    match finding.cause:
        case causes.Died(phase, code) if finding.kind is Kind.SECONDARY:
            return f"lost another rank {_when(phase)}: its runtime ended it ({describe_exit(code)})"
        case causes.Died("call", code, 0) if code > 0:
            return f"{describe_exit(code)} during call: expected exit code 0"
        case causes.Died(phase, code, expected):
            line = f"{describe_exit(code)} {_when(phase)}: {_meaning(phase, code)}"
            return line if expected is None else f"{line}; {_wanted(expected, code)}"
        case causes.Hung(phase, seconds):
            return f"timed out after {seconds:g} s {_when(phase)}"
        case causes.OutOfMemory(phase, None):
            return f"out of memory {_when(phase)}: the kernel killed the process (SIGKILL)"
        case causes.OutOfMemory(phase, limit):
            size = describe_size(limit or 0)
            return f"out of memory {_when(phase)}: over the memory_limit of {size}"
        case causes.Unfinished(phase):
            return f"the test's process was not seen to finish ({_when(phase)})"
        case causes.NeverRan():
            return NEVER_RAN
        case causes.Refused(text) | causes.Agreed(text):
            return text
        case causes.Survived(expected):
            return f"the test returned normally, but must end with {describe_exit(expected)}"
        case causes.Failed(report):
            how = "lost another rank" if finding.kind is Kind.SECONDARY else "failed"
            if report.subtest is not None:
                how += f" in the subtest ({report.subtest})" if report.subtest else " in a subtest"
            return f"{how} {_when(report.when)}: {report.message}"
        case causes.Skipped(reason):
            return f"skipped, while other ranks did not: {reason}"
        case causes.Broken(phase, reason):
            first, newline, rest = reason.partition("\n")
            return reason if phase == "start" else f"{first} ({_when(phase)}){newline}{rest}"


def name_processes(attempt: Attempt, processes: Iterable[int]) -> str:
    """Name processes by their ranks. A test without ranks gets an empty name."""
    return name_ranks(rank for index in processes if attempt.ranks for rank in attempt.ranks[index])


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks as in "rank 0, rank 1" or "ranks 0-5, 7". Users search for "rank N"."""
    ordered = sorted(set(ranks))
    if len(ordered) <= 3:
        return ", ".join(f"rank {rank}" for rank in ordered)
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return "ranks " + ", ".join(spans)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def describe_size(size: int) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _when(phase: Stage) -> str:
    return {"start": "at start-up", "exit": "at exit"}.get(phase, f"during {phase}")


def _meaning(phase: Stage, code: int) -> str:
    if code < 0:
        return f"the process was killed ({signal.strsignal(-code)})"
    if phase == "exit":
        return "the process did not end cleanly"
    return f"the process left before the {'import' if phase == 'import' else 'test'} finished"


def _wanted(expected: int, code: int) -> str:
    if code == expected:
        return "only the test's body may end it so"
    return f"expected {describe_exit(expected)}"
