"""The pytest process: the verdict on one attempt, as a pure function of its log.

A verdict is a list of causes of failure. It is empty only with positive proof from every
process: the body entered, each phase reported, the protocol finished, and the expected exit code.
"""

import signal
from dataclasses import dataclass, field, replace

from .. import _events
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
from .known_errors import is_knock_on

# A process that dies of one of these has crashed, even if we were already stopping it.
_FAULTS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}


_EXCEPTIONS = {Died: "ProcessCrashed", OutOfMemory: "ProcessCrashed", Hung: "ProcessHung"}


@dataclass(frozen=True)
class Verdict:
    causes: tuple[tuple[int, Cause], ...]  # with their processes, the first cause first
    xfail: str | None = None  # the reason of an xfail mark that expects what happened
    text: str | None = None  # a failure's whole report, where another host has made it
    skip: str | None = None  # why the test was not started


@dataclass
class _Process:
    phase: str = "start"
    reports: dict[str, _events.Report] = field(default_factory=dict)
    raised: tuple[int, _events.Raised] | None = None  # the latest, and its place in the log
    entered: bool = False
    leaving: int | None = None  # the code that the body gave sys.exit
    finished: bool = False
    excused: bool = False  # its end is our doing, or is already explained
    exited: bool = False
    kernel_killed: bool = False
    expects: _events.Expects | None = None

    def outcome(self, when: str) -> str | None:
        return self.reports[when].outcome if when in self.reports else None

    def report_of(self, outcome: str) -> _events.Report | None:
        return next((each for each in self.reports.values() if each.outcome == outcome), None)

    def is_complete(self, setup_only: bool) -> bool:
        called = "call" in self.reports or self.outcome("setup") != "passed" or setup_only
        return self.finished and called and {"setup", "teardown"} <= self.reports.keys()


def judge(
    log: _events.Log, size: int, exitcode: int | None, setup_only: bool = False, stays: bool = False
) -> Verdict:
    """``stays``: the processes live on, and their last test will answer for their exit."""
    processes = [_Process() for _ in range(size)]
    found: list[tuple[int, int, Cause]] = []
    for place, (index, event) in enumerate(log):
        process = processes[index]
        if isinstance(event, _events.Raised):
            process.raised = place, event
        elif cause := _follow(process, event, exitcode, setup_only):
            # A failure counts from when it was raised, not from when its report was ready.
            began = (
                process.raised[0]
                if process.raised and isinstance(cause, Failed | Skipped)
                else place
            )
            found.append((began, index, cause))
    causes = [(index, cause) for _, index, cause in sorted(found, key=lambda entry: entry[0])]
    if all(process.report_of("skipped") for process in processes):
        causes = [(index, cause) for index, cause in causes if not isinstance(cause, Skipped)]

    if size > 1 and all(_follows_from_a_failure(cause) for _, cause in causes):
        for process in processes:
            if report := process.report_of("xfailed"):
                return Verdict((), report.data["wasxfail"])
    if all(_is_knock_on(cause) for _, cause in causes):  # with nothing to be the effect of
        causes = [
            (i, replace(cause, knock_on=False)) for i, cause in causes if isinstance(cause, Failed)
        ]
    causes.sort(key=lambda entry: _is_knock_on(entry[1]))
    if not causes or (size == 1 and all(isinstance(cause, Failed) for _, cause in causes)):
        causes += [
            (index, Unfinished(process.phase))
            for index, process in enumerate(processes)
            if process.excused or not (process.is_complete(setup_only) if stays else process.exited)
        ]
    return Verdict(tuple(causes), _expected(causes, processes))


def _is_knock_on(cause: Cause) -> bool:
    return isinstance(cause, Failed) and cause.knock_on


def _follows_from_a_failure(cause: Cause) -> bool:
    """Whether an expected failure, of this rank or another, accounts for it."""
    return isinstance(cause, Failed) and (cause.knock_on or cause.report.outcome == "xpassed")


def _follow(
    process: _Process, event: _events.Event, exitcode: int | None, setup_only: bool
) -> Cause | None:
    match event:
        case _events.Phase(name):
            process.phase, process.raised, process.finished = name, None, False
        case _events.Report(when, outcome, subtest):
            if not subtest:
                process.reports[when] = event
            if outcome == "stopped" and not process.excused:
                process.excused = True
                return Broken(when, "the test was interrupted by a signal meant for us")
            if (
                when == "call"
                and outcome in ("passed", "xpassed")
                and not (subtest or process.entered)
            ):
                return NeverRan()
            if outcome == "skipped" and not subtest:
                return Skipped(event)
            if outcome not in ("passed", "skipped", "xfailed", "stopped"):
                raised = process.raised[1] if process.raised else None
                return Failed(event, raised is not None and is_knock_on(raised), raised)
        case _events.Expects():
            process.expects = event
        case _events.Entered():
            process.entered = True
        case _events.Leaving(code):
            process.leaving = code
        case _events.Finished():
            process.phase, process.finished = "exit", True
        case _events.Stopped():
            process.excused = True
        case _events.KernelKilled():
            process.kernel_killed = True
        case _events.OverLimit(limit):
            process.excused = True
            return OutOfMemory(process.phase, limit)
        case _events.Overdue(seconds):
            process.excused = True
            return Hung(process.phase, seconds)
        case _events.Trouble(reason) if not process.excused:
            process.excused = True
            return Broken(process.phase, reason)
        case _events.Exited(code):
            process.exited = True
            return _judge_exit(process, code, exitcode, setup_only)
    return None


def _judge_exit(
    process: _Process, code: int, expected: int | None, setup_only: bool
) -> Cause | None:
    if process.excused:
        crashed = code in _FAULTS or (code > 0 and process.finished)
        return Died(process.phase, code, None) if crashed else None
    if process.kernel_killed and code == -signal.SIGKILL:
        return OutOfMemory(process.phase, None)
    if process.finished and code == 0 and process.leaving is None:
        if not process.is_complete(setup_only):
            return Broken("exit", "the test never ran: a hook or plugin left out its phases")
        if expected is not None and process.outcome("call") == "passed":
            return Survived(expected)
        return None
    # The body must be what ended it: not a fixture, nor a handler after a normal return.
    in_body = process.phase == "call" and "call" not in process.reports
    as_it_said = process.finished and code == process.leaving
    if code == expected and process.entered and (in_body or as_it_said):
        if in_body and process.expects and process.expects.strict:  # pytest had no chance to say it
            return Refused(f"[XPASS(strict)] {process.expects.reason}")
        return None
    return Died("call" if as_it_said else process.phase, code, expected)


def _expected(causes: list[tuple[int, Cause]], processes: list[_Process]) -> str | None:
    """Only a mark that names our exception absorbs a crash or a hang."""
    reason = None
    for index, cause in causes:
        if _follows_from_a_failure(cause):
            continue
        name = _EXCEPTIONS.get(type(cause))
        expects = processes[index].expects
        if expects is None or name not in expects.names:
            return None
        reason = expects.reason
    return reason
