"""The pytest process: takes each attempt at a test from the wait for its devices to its verdict."""

import dataclasses
import itertools
import time

import pytest

from .. import _events, _orders, _role
from .._compat import settled_skip
from .._devices import leases, topology
from .._devices.hosts import Host
from .._report import evidence
from .._report.attempt import Attempt
from .._report.causes import Refused, Unfinished
from .._report.ranks import Names
from .._report.rules import refuse_host
from .._report.verdict import Verdict, judge
from .._settings.options import OPTIONS
from .._settings.per_test import Settings, sharing_key
from .busy import was_busy
from .crew import Crew
from .devices import Allotment, Devices
from .launcher import Launcher
from .notices import say
from .pod_member import CalledOff, PodMember

_BUSY_RETRIES = 3
_JUST_RELEASED = 30.0


class Attempts:
    def __init__(
        self,
        session: pytest.Session,
        isolated: dict[pytest.Item, Settings],
        launcher: Launcher,
        devices: Devices,
        member: PodMember | None,
    ) -> None:
        self._member = member
        self._isolated = isolated
        self._launcher = launcher
        self._devices = devices
        self._indexes = {item: index for index, item in enumerate(session.items)}
        # These last from one test to the next only where the two share their processes.
        self._allotment: Allotment | None = None
        self._crew: Crew | None = None
        self._last: Attempt | None = None

    def run(self, item: pytest.Item, nextitem: pytest.Item | None, host: Host) -> Attempt:
        self._last = None
        try:
            if self._crew is not None and self._allotment is not None:
                self._allotment.lease.rename(item.nodeid)
                self._last = self._run_on(self._crew, item, nextitem)
            else:
                self._last = self._start(item, nextitem, host)
        except CalledOff:
            return _without_a_process(item, Verdict(((0, Unfinished("start")),)))
        except topology.TooSmall as error:
            return _without_a_process(item, Verdict((), skip=str(error)))
        except (topology.NoTopology, leases.LeaseError) as error:
            return _without_a_process(item, judge([(0, _events.Trouble(str(error)))], 1, None))
        except OSError as error:
            trouble = _events.Trouble(f"the test's process could not be started: {error}")
            return _without_a_process(item, judge([(0, trouble)], 1, None))
        finally:
            if self._last is None or self._crew is None or self._crew.is_gone:
                self.close()
        return self._last

    def dismiss_unless_for(self, item: pytest.Item | None) -> Attempt | None:
        """End processes that stayed for another test. Return their last if that went badly."""
        crew, last = self._crew, self._last
        if crew is None or last is None or self._share(last.item, item):
            return None
        try:
            judged_again = crew.dismiss(last, self._isolated[last.item])
        finally:
            self.close()
        return judged_again if len(judged_again.verdict.causes) > len(last.verdict.causes) else None

    def close(self) -> None:
        crew, self._crew = self._crew, None
        allotment, self._allotment = self._allotment, None
        if crew is not None:
            crew.close()
        if allotment is not None:  # only now that the last process is gone
            allotment.lease.release()

    def _share(self, item: pytest.Item, other: pytest.Item | None) -> bool:
        if other not in self._isolated or (self._member and self._isolated[item].spawn):
            return False
        key = sharing_key(item, self._isolated[item])
        return key is not None and key == sharing_key(other, self._isolated[other])

    def _start(self, item: pytest.Item, nextitem: pytest.Item | None, host: Host) -> Attempt:
        settings = self._isolated[item]
        # A test that is skipped anyway should wait for no device. env= could change the answer.
        if not settings.env and (reason := settled_skip(item)) is not None:
            return _without_a_process(item, Verdict((), skip=reason))
        if refusal := refuse_host(host, item.config.stash[OPTIONS]):
            return _without_a_process(item, Verdict(((0, Refused(refusal)),)))
        self._allotment = allotment = self._devices.allot(item, settings, host)
        may_be_busy = host.is_exclusive and allotment.lease.rested < _JUST_RELEASED
        pod = None
        if self._member and allotment.plan.hosts > 1:
            allotment, pod = self._member.start(item, allotment), self._member.pod
            may_be_busy = False  # one host cannot try again alone
        notes: list[str] = []
        for retry in itertools.count(1):
            self._crew = Crew(self._launcher, item, settings, allotment, pod)
            attempt = self._run_on(self._crew, item, nextitem)
            if not (may_be_busy and retry <= _BUSY_RETRIES and was_busy(attempt)):
                break
            # A runtime that failed to start stays failed, so each try needs a new process.
            if not self._crew.is_gone:
                self._crew.dismiss(attempt, settings)
            self._crew.close()
            notes = [f"the chip was still busy after its release: retry {retry} of {_BUSY_RETRIES}"]
            say(item, notes[0])
            time.sleep(leases.SETTLING * retry)
        return dataclasses.replace(attempt, notes=[*attempt.notes, *notes]) if notes else attempt

    def _run_on(self, crew: Crew, item: pytest.Item, nextitem: pytest.Item | None) -> Attempt:
        settings = self._isolated[item]
        then = self._address(nextitem) if nextitem and self._share(item, nextitem) else None
        next_is_alike = nextitem is not None and self._isolated.get(nextitem) == settings
        return crew.run(item, settings, self._address(item), then, fork_ahead=next_is_alike)

    def _address(self, item: pytest.Item) -> _orders.Address:
        return self._indexes[item], str(item.path), _role.names_in_file(item)


def _without_a_process(item: pytest.Item, verdict: Verdict) -> Attempt:
    return Attempt(item, [], verdict, [evidence.Evidence()], Names(None), time.time())
