"""The outcome of one process, as a pure function of its events.

A process passes only on positive proof: the body entered, each phase reported, the protocol
finished, and the expected exit code. Whatever is missing or unknown is a finding.
"""

import signal
from typing import NamedTuple

from . import events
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
from .outcome import Finding, Kind, Outcome, decide

# A process that dies of one of these has crashed, even if we were already stopping it.
_FAULTS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}
_SET_EARLY = (
    "the framework had been imported ahead, with other variables: {}\n\n"
    "Import it at the top of the file."
)


class Expected(NamedTuple):
    """What a process must do to pass."""

    exitcode: int | None = None  # that the body must end it with
    setup_only: bool = False
    prepares: bool = False  # it has another goal than a test's phases
    exits: bool = True  # or it stays for another test, which will answer for its exit


def judge(log: events.Log, process: int, expected: Expected) -> Outcome[Cause]:
    """Decide one process's outcome. The others' events serve only to order the findings."""
    story = _Story(process, expected)
    for order, (index, event) in enumerate(log):
        if index == process:
            story.read(order, event)
    return decide(story.findings(len(log)))


class _Story:
    """What one process has done so far, and the findings that follow from it."""

    def __init__(self, process: int, expected: Expected) -> None:
        self._process = process
        self._expected = expected
        self._found: list[tuple[Kind, Cause, int]] = []
        self._phase: events.Stage = "start"
        self._reported: dict[events.When, events.Status] = {}
        self._raised: tuple[int, events.Raised] | None = None  # in this phase, with its order
        self._xfail: events.Expects | None = None
        self._leaving: int | None = None  # the code that the body gave sys.exit
        self._entered = self._finished = self._exited = self._kernel_killed = False
        self._prepared = self._lost_a_peer = self._was_told_of_a_peer = False
        self._excused = False  # its end is our doing, or is already explained

    def read(self, order: int, event: events.Event) -> None:
        if isinstance(event, events.Raised):
            self._raised = order, event
            self._was_told_of_a_peer |= event.secondary
        elif isinstance(event, events.Report):
            self._read_report(order, event)
        elif cause := self._follow(event):
            self._found.append(
                (Kind.SECONDARY if self._lost_a_peer else Kind.FAILURE, cause, order)
            )

    def findings(self, end: int) -> list[Finding[Cause]]:
        found = list(self._found)
        seen_through = self._exited if self._expected.exits else self._is_complete()
        explained = any(not isinstance(cause, Failed | Skipped) for _, cause, _ in found)
        if (self._excused or not seen_through) and not explained:
            found.append((Kind.UNFINISHED, Unfinished(self._phase), end))
        return [
            Finding(kind, cause, self._process, order, xfail=self._xfail_reason(cause))
            for kind, cause, order in found
        ]

    def _read_report(self, order: int, report: events.Report) -> None:
        own = report.subtest is None
        if own:
            self._reported[report.when] = report.status
        # A failure counts from when it was raised, not from when its report was ready.
        began, raised = self._raised or (order, None)
        match report.status:
            case "passed" | "xpassed" if report.when == "call" and own and not self._entered:
                self._found.append((Kind.FAILURE, NeverRan(), order))
            case "stopped" if not self._excused:
                self._excused = True
                cause = Broken(report.when, "the test was interrupted by a signal meant for us")
                self._found.append((Kind.FAILURE, cause, order))
            case "skipped" if own:
                self._found.append((Kind.SKIP, Skipped(report.message, report.location), began))
            case "xfailed" if own:
                self._found.append((Kind.XFAIL, Failed(report, raised), began))
            case "passed" | "stopped" | "skipped" | "xfailed":
                pass
            case "xpassed":
                self._found.append((Kind.XPASS, Failed(report), order))
            case _:
                kind = Kind.SECONDARY if raised and raised.secondary else Kind.FAILURE
                self._found.append((kind, Failed(report, raised), began))

    def _follow(self, event: events.Event) -> Cause | None:
        match event:
            case events.Phase(name):
                self._phase, self._raised, self._finished = name, None, False
            case events.Expects():
                self._xfail = event
            case events.Entered():
                self._entered = True
            case events.Listed() | events.Stayed() | events.Concluded():
                self._prepared = True
            case events.Leaving(code):
                self._leaving = code
            case events.Finished():
                self._phase, self._finished = "exit", True
            case events.Stopped():
                self._excused = True
            case events.LostAPeer():
                self._lost_a_peer = True
            case events.KernelKilled():
                self._kernel_killed = True
            case events.OverLimit(limit):
                self._excused = True
                return OutOfMemory(self._phase, limit)
            case events.Overdue(seconds):
                self._excused = True
                return Hung(self._phase, seconds)
            case events.SetEarly(variables):
                self._excused = True
                return Broken(self._phase, _SET_EARLY.format(", ".join(dict(variables))))
            # A process that we stopped still answers for the fixtures that it tears down.
            case events.Trouble(reason) if not self._excused or self._phase == "teardown":
                self._excused = True
                return Broken(self._phase, reason)
            case events.Exited(code):
                self._exited = True
                # What its runtime said as it aborted is lost if pytest was between two phases.
                self._lost_a_peer |= self._was_told_of_a_peer and code == -signal.SIGABRT
                return self._judge_exit(code)
        return None

    def _is_complete(self) -> bool:
        if self._expected.prepares:
            return self._finished and self._prepared
        reported = self._reported
        no_call_was_due = reported.get("setup") != "passed" or self._expected.setup_only
        called = "call" in reported or no_call_was_due
        return self._finished and called and {"setup", "teardown"} <= reported.keys()

    def _judge_exit(self, code: int) -> Cause | None:
        expected = self._expected.exitcode
        if self._excused:
            crashed = code in _FAULTS or (code > 0 and self._finished)
            return Died(self._phase, code, None) if crashed else None
        if self._kernel_killed and code == -signal.SIGKILL:
            return OutOfMemory(self._phase, None)
        if self._finished and code == 0 and self._leaving is None:
            if not self._is_complete():
                return Broken("exit", "the test never ran: a hook or plugin left out its phases")
            if expected is not None and self._reported.get("call") == "passed":
                return Survived(expected)
            return None
        # The body must be what ended it: not a fixture, nor a handler after a normal return.
        in_body = self._phase == "call" and "call" not in self._reported
        as_it_said = self._finished and code == self._leaving
        if code == expected and self._entered and (in_body or as_it_said):
            if in_body and self._xfail and self._xfail.strict:  # pytest had no chance to say it
                return Refused(f"[XPASS(strict)] {self._xfail.reason}")
            return None
        return Died("call" if as_it_said else self._phase, code, expected)

    def _xfail_reason(self, cause: Cause) -> str | None:
        """Return the reason of an xfail for this cause. A crash or hang needs ``raises=``."""
        match cause, self._xfail:
            case Failed(events.Report(status="xfailed") as report), _:
                return report.message
            case Died() | OutOfMemory(), events.Expects(reason, crash=True) if (
                not self._lost_a_peer
            ):
                return reason
            case Hung(), events.Expects(reason, hang=True):
                return reason
        return None
