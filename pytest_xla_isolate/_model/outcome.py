"""How a test ended, and the one set of rules for a test that has several participants.

A participant is a thread, a process, a rank of the test's own launcher, or any of those on
another host. Each has findings: the ways in which it departed from a pass. A verdict is always
decided from all findings at once, and an outcome keeps them. So outcomes can be combined in any
order and any grouping, with the same result.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

C = TypeVar("C", covariant=True)  # what is known of a finding, for its report


class Verdict(enum.Enum):
    """The test's result, in pytest's words."""

    PASSED = "passed"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    FAILED = "failed"


class Kind(enum.Enum):
    """How a finding bears on the verdict."""

    FAILURE = "failure"  # always fails the test
    SKIP = "skip"  # fails it, unless every participant skipped
    XFAIL = "xfail"  # a failure that a mark expects. It accounts for the three below
    XPASS = "xpass"  # a pass that a strict mark forbids
    SECONDARY = "secondary"  # the error of a participant that has lost another
    UNFINISHED = "unfinished"  # it was stopped, or was not seen to end


@dataclass(frozen=True)
class Finding(Generic[C]):
    """One way in which one participant departed from a pass."""

    kind: Kind
    cause: C
    participant: int = 0
    order: int = 0  # when it began, among the test's findings
    host: int = 0
    xfail: str | None = None  # the reason of a mark that expects it


@dataclass(frozen=True)
class Outcome(Generic[C]):
    """A verdict, and why. Make one with ``decide`` or ``combine``."""

    verdict: Verdict
    causes: tuple[Finding[C], ...]  # the findings that explain the verdict, the first cause first
    findings: tuple[Finding[C], ...]
    size: int  # participants

    @property
    def failures(self) -> tuple[Finding[C], ...]:
        return self.causes if self.verdict is Verdict.FAILED else ()


def combine(outcomes: Iterable[Outcome[C]]) -> Outcome[C]:
    """The outcome of a test, from those of its participants or of sets of them."""
    parts = list(outcomes)
    findings = [finding for part in parts for finding in part.findings]
    return decide(findings, sum(part.size for part in parts))


def decide(findings: Iterable[Finding[C]], size: int = 1) -> Outcome[C]:
    """The outcome of ``size`` participants that have these findings, and otherwise passed."""
    ordered = tuple(
        sorted(findings, key=lambda finding: (finding.order, finding.host, finding.participant))
    )
    verdict, causes = _verdict(ordered, size) if ordered else (Verdict.PASSED, [])
    return Outcome(verdict, tuple(causes), ordered, size)


def _verdict(findings: tuple[Finding[C], ...], size: int) -> tuple[Verdict, list[Finding[C]]]:
    def of(*kinds: Kind) -> list[Finding[C]]:
        return [finding for finding in findings if finding.kind in kinds]

    all_skipped = len({(finding.host, finding.participant) for finding in of(Kind.SKIP)}) == size
    failing = [Kind.FAILURE] if all_skipped else [Kind.FAILURE, Kind.SKIP]
    # A lone participant has nobody to lose, and nobody for whose sake it could be stopped.
    alone = size == 1
    if of(Kind.XFAIL) and not of(*failing) and not (alone and of(Kind.SECONDARY, Kind.UNFINISHED)):
        return Verdict.XFAILED, of(Kind.XFAIL)
    if first := of(*failing, Kind.XPASS):
        causes = first + of(Kind.SECONDARY)
    else:  # with nothing to follow from, a secondary failure is the cause
        causes = [replace(finding, kind=Kind.FAILURE) for finding in of(Kind.SECONDARY)]
    if alone or not causes:
        causes += of(Kind.UNFINISHED)
    return (Verdict.FAILED, causes) if causes else (Verdict.SKIPPED, of(Kind.SKIP))
