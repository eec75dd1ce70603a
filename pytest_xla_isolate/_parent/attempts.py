"""The pytest process: one attempt at a test, from the wait for its devices to its verdict."""

import contextlib
import dataclasses
import os
import signal
import time

import pytest

from .. import _compat, _events, _orders
from .._devices import leases, topology
from .._options import OPTIONS
from .._process.group import Group
from .._report import evidence, known_errors, logs, reports
from .._report.attempt import Attempt
from .._report.ranks import Names
from .._report.rules import refuse_host
from .._report.verdict import Broken, Died, Failed, Refused, Verdict, judge
from .._settings import Settings
from . import publish
from .devices import Allotment, Devices, say
from .launcher import Launcher
from .watch import Watch

_BUSY_RETRIES = 3
_JUST_RELEASED = 30.0
_LAST_WORDS = 8000  # an abort prints its native stack after its message


class Attempts:
    def __init__(self, session: pytest.Session, launcher: Launcher, devices: Devices) -> None:
        self._launcher = launcher
        self._devices = devices
        self._indexes = {item: index for index, item in enumerate(session.items)}

    def run(self, item: pytest.Item, settings: Settings) -> Attempt:
        # A test that is skipped anyway should wait for no device. env= could change the answer.
        if not settings.env and (reason := _compat.settled_skip(item)) is not None:
            return _without_a_process(item, Verdict((), skip=reason))
        if refusal := refuse_host(self._devices.host_for(settings), item.config.stash[OPTIONS]):
            return _without_a_process(item, Verdict(((0, Refused(refusal)),)))
        try:
            allotment = self._devices.allot(item, settings)
            try:
                return self._run_while_busy(item, settings, allotment)
            finally:
                allotment.lease.release()
        except topology.TooSmall as error:
            return _without_a_process(item, Verdict((), skip=str(error)))
        except (topology.NoTopology, leases.LeaseError) as error:
            trouble = _events.Trouble(str(error))
        except OSError as error:
            trouble = _events.Trouble(f"the test's process could not be started: {error}")
        return _without_a_process(item, judge([(0, trouble)], 1, None))

    def _run_while_busy(
        self, item: pytest.Item, settings: Settings, allotment: Allotment
    ) -> Attempt:
        """A runtime that failed to start stays failed, so each try needs a new process."""
        attempt = self._run_once(item, settings, allotment)
        may_be_busy = allotment.host.is_exclusive and allotment.lease.rested < _JUST_RELEASED
        for retry in range(1, _BUSY_RETRIES + 1):
            if not (may_be_busy and _was_busy(attempt)):
                break
            note = f"the chip was still busy after its release: retry {retry} of {_BUSY_RETRIES}"
            say(item, note)
            time.sleep(leases.SETTLING * retry)
            attempt = dataclasses.replace(self._run_once(item, settings, allotment), notes=[note])
        return attempt

    def _run_once(self, item: pytest.Item, settings: Settings, allotment: Allotment) -> Attempt:
        began = time.time()
        with contextlib.closing(self._launcher.launch(item, settings, allotment)) as group:
            watch = Watch(group, settings, lambda text: _say_on_a_terminal(item, text))
            address = (self._indexes[item], str(item.path), _orders.names_in_file(item))
            tmp_path = self._launcher.new_temporary() if settings.spawn else None
            count = getattr(item, "execution_count", None)
            run = _orders.Run(address, tmp_path, settings.exitcode is not None, count)
            for index in range(len(group.members)):
                group.tell(index, run)
                group.tell(index, _orders.Quit())
            watch.follow()
            attempt = _conclude(item, settings, allotment, group, watch.log, began)
            attempt = self._keep_logs(attempt, group)
        if not any(isinstance(event, _events.Stopped) for _, event in watch.log):
            publish.warn_of_leftovers(item, group.leftovers)
        return attempt

    def _keep_logs(self, attempt: Attempt, group: Group) -> Attempt:
        root = attempt.item.config.stash[OPTIONS].logs
        if root is None and self._launcher.basetemp and not reports.is_ordinary(attempt):
            root = str(self._launcher.basetemp / "xla-logs")  # for what the report leaves out
        if root is None:
            return attempt
        try:
            kept = logs.keep(root, attempt, [member.traces for member in group.members])
        except OSError as error:
            return dataclasses.replace(attempt, notes=[f"its logs could not be kept: {error}"])
        return dataclasses.replace(attempt, kept=str(kept))


def _say_on_a_terminal(item: pytest.Item, text: str) -> None:
    if os.isatty(2 if hasattr(item.config, "workerinput") else 1):
        say(item, text)


def _conclude(
    item: pytest.Item,
    settings: Settings,
    allotment: Allotment,
    group: Group,
    log: _events.Log,
    began: float,
) -> Attempt:
    found = [evidence.gather(member.traces, member.pid) for member in group.members]
    ranks = list(allotment.plan.ranks)
    for index, event in log:
        if isinstance(event, _events.Seated):
            ranks[index] = event.ranks
    verdict = judge(log, len(found), settings.exitcode, item.config.getoption("setuponly", False))
    return Attempt(item, log, verdict, found, Names(ranks if settings.spawn else None), began)


def _without_a_process(item: pytest.Item, verdict: Verdict) -> Attempt:
    return Attempt(item, [], verdict, [evidence.Evidence()], Names(None), time.time())


def _was_busy(attempt: Attempt) -> bool:
    """Whether the runtime said so, and nothing else went wrong that a retry could hide."""
    said = []
    for index, cause in attempt.verdict.causes:
        match cause:
            case Failed(knock_on=True):
                continue
            case Failed(report, raised=_events.Raised() as raised) if report.when != "teardown":
                said.append(raised.message if known_errors.is_from_a_runtime(raised) else "")
            case Broken("start", reason):
                said.append(reason)
            case Died("start" | "setup" | "call", code) if code > 0 or code == -signal.SIGABRT:
                said.append(attempt.evidence[index].stderr[-_LAST_WORDS:])
            case _:
                return False
    return bool(said) and all(map(known_errors.is_busy, said))
