"""The pytest process: the verdict on one attempt, as a pure function of its log.

A verdict is a list of causes of failure. It is empty only with positive proof from every
process: each phase reported, the protocol finished, and the expected exit code.
"""

import signal
from dataclasses import dataclass, field
from typing import TypeAlias

from .. import _events

# A process that dies of one of these has crashed, even if we were already stopping it.
_FAULTS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}


@dataclass(frozen=True)
class Died:
    phase: str
    code: int
    expected: int | None


@dataclass(frozen=True)
class Hung:
    phase: str
    seconds: float


@dataclass(frozen=True)
class Survived:
    """The body returned, where ``exitcode=`` wanted the process to end."""

    expected: int


@dataclass(frozen=True)
class Failed:
    """An ordinary failure, which pytest has put into a report."""

    report: _events.Report


@dataclass(frozen=True)
class Broken:
    phase: str
    reason: str


Cause: TypeAlias = Died | Hung | Survived | Failed | Broken


@dataclass(frozen=True)
class Verdict:
    causes: tuple[tuple[int, Cause], ...]  # with their processes, the first cause first
    xfail: str | None = None  # the reason of an xfail mark that expects them all


@dataclass
class _Process:
    phase: str = "start"
    outcomes: dict[str, str] = field(default_factory=dict)
    leaving: bool = False
    finished: bool = False
    excused: bool = False  # its end is our doing, or is already explained
    exited: bool = False
    expects: _events.Expects | None = None

    def is_complete(self) -> bool:
        called = "call" in self.outcomes or self.outcomes.get("setup") != "passed"
        return self.finished and called and {"setup", "teardown"} <= self.outcomes.keys()


def judge(log: _events.Log, size: int, exitcode: int | None, setup_only: bool = False) -> Verdict:
    processes = [_Process() for _ in range(size)]
    causes: list[tuple[int, Cause]] = []
    for index, event in log:
        if cause := _follow(processes[index], event, exitcode, setup_only):
            causes.append((index, cause))
    if all(isinstance(cause, Failed) for _, cause in causes):
        causes += [
            (index, Broken(process.phase, "the test's process was not seen to finish"))
            for index, process in enumerate(processes)
            if process.excused or not process.exited
        ]
    return Verdict(tuple(causes), _expected(causes, processes))


def _follow(
    process: _Process, event: _events.Event, exitcode: int | None, setup_only: bool
) -> Cause | None:
    match event:
        case _events.Phase(name):
            process.phase = name
        case _events.Report(when, outcome, subtest):
            if not subtest:
                process.outcomes[when] = outcome
                if setup_only:
                    process.outcomes["call"] = "skipped"
            if outcome == "stopped" and not process.excused:
                process.excused = True
                return Broken(when, "the test was interrupted by a signal meant for us")
            if outcome not in ("passed", "skipped", "xfailed", "stopped"):
                return Failed(event)
        case _events.Expects():
            process.expects = event
        case _events.Leaving():
            process.leaving = True
        case _events.Finished():
            process.phase, process.finished = "exit", True
        case _events.Stopped():
            process.excused = True
        case _events.Overdue(seconds):
            process.excused = True
            return Hung(process.phase, seconds)
        case _events.Trouble(reason) if not process.excused:
            process.excused = True
            return Broken(process.phase, reason)
        case _events.Exited(code):
            process.exited = True
            return _judge_exit(process, code, exitcode)
    return None


def _judge_exit(process: _Process, code: int, expected: int | None) -> Cause | None:
    if process.excused:
        return Died(process.phase, code, None) if code in _FAULTS else None
    if process.finished and code == 0 and not process.leaving:
        if not process.is_complete():
            return Broken("exit", "the test never ran: a hook or plugin left out its phases")
        if expected is not None and process.outcomes.get("call") == "passed":
            return Survived(expected)
        return None
    # The body must be what ended it: not a fixture, nor a handler after a normal return.
    in_body = process.phase == "call" and "call" not in process.outcomes
    if code == expected and (in_body or (process.leaving and process.finished)):
        return None
    return Died(process.phase, code, expected)


def _expected(causes: list[tuple[int, Cause]], processes: list[_Process]) -> str | None:
    """Only a mark that names our exception absorbs a crash or a hang."""
    reason = None
    for index, cause in causes:
        if isinstance(cause, Failed) and cause.report.outcome == "xpassed":
            continue  # it passed, and then failed as expected after all
        name = {Died: "ProcessCrashed", Hung: "ProcessHung"}.get(type(cause))
        expects = processes[index].expects
        if expects is None or name not in expects.names:
            return None
        reason = expects.reason
    return reason
