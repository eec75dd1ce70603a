"""The pytest process: takes over the protocol of each isolated test.

Reports are published only once the test's last process is gone, since a test that passed and
then aborted at exit must not get two verdicts.
"""

import contextlib
import faulthandler
import math
from collections.abc import Iterator

import pytest

from .. import _events, _frameworks
from .._hazards import Hazards
from .._report import policy, reports
from .._report.attempt import Attempt
from .._report.whole_run import fail_the_run
from .._settings.options import OPTIONS
from .._settings.per_test import Settings
from .._settings.selection import meets_other_hosts
from . import publish
from .attempts import Attempts
from .devices import Devices
from .launcher import Launcher
from .pod_member import PodMember
from .reruns import run_with_reruns
from .templates import Templates


@contextlib.contextmanager
def supervise(
    session: pytest.Session, isolated: dict[pytest.Item, Settings], hazards: Hazards
) -> Iterator[None]:
    devices = Devices(session.config, hazards)
    for_ranks = devices.host.simulated or any(
        each.spawn or each.devices for each in isolated.values()
    )
    with contextlib.ExitStack() as stack:
        templates = Templates(session, isolated, hazards, for_ranks)
        stack.callback(templates.close)
        launcher = Launcher(session.config, templates)
        stack.callback(launcher.close)
        member = None
        if meets_other_hosts(session.config, isolated):
            member = PodMember(session.config, isolated, templates.scratch)
            stack.callback(member.close, session)
            member.agree(session)
        attempts = Attempts(session, isolated, launcher, devices, member)
        stack.callback(attempts.close)
        # After the fork, so that the template does not have it; and last, so that it runs first.
        supervisor = Supervisor(isolated, attempts, templates, devices, member)
        session.config.pluginmanager.register(supervisor, "xla-isolate-supervisor")
        stack.callback(supervisor.dismiss_unless_for, None)
        yield
        if member and member.problem and not any(each.spawn for each in isolated.values()):
            fail_the_run(session, member.problem)  # no test of this host's has said it


class Supervisor:
    def __init__(
        self,
        isolated: dict[pytest.Item, Settings],
        attempts: Attempts,
        templates: Templates,
        devices: Devices,
        member: PodMember | None,
    ) -> None:
        self._member = member
        self._isolated = isolated
        self._attempts = attempts
        self._templates = templates
        self._devices = devices

    def dismiss_unless_for(self, item: pytest.Item | None) -> None:
        """The run stopped, or changed its order, after processes had stayed for the next test."""
        if attempt := self._attempts.dismiss_unless_for(item):
            attempt.item.ihook.pytest_runtest_logreport(report=reports.late_error(attempt))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._devices.look_for_a_runtime(nodeid)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        # Its timer would raise in the middle of our wait. The settings have its limit.
        return True if item in self._isolated else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        self.dismiss_unless_for(item)
        if item not in self._isolated:
            return None
        faulthandler.cancel_dump_traceback_later()  # faulthandler_timeout is for the test's process

        log: _events.Log = []

        def run() -> tuple[Attempt, list[pytest.TestReport]]:
            attempt, made = self._run(item, nextitem)
            log.extend(attempt.log)
            return attempt, made

        if not run_with_reruns(item, nextitem, run):
            hook = item.ihook
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for report in run()[1]:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        publish.exit_if_asked(log)
        return True

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> tuple[Attempt, list[pytest.TestReport]]:
        settings, options = self._isolated[item], item.config.stash[OPTIONS]
        host = self._devices.host_for(settings)
        attempt = self._attempts.run(item, nextitem, host)
        publish.replay(item, attempt.log)
        facts = policy.facts(attempt, settings, host)
        attempt = policy.enforce(attempt, facts, options)
        if self._member and settings.spawn:
            attempt, facts = self._member.conclude(attempt, facts, settings.timeout or math.inf)
        made = reports.build(attempt)
        publish.tear_down_here(item, nextitem, made[-1])
        made[-1].user_properties = made[-1].user_properties + policy.properties(attempt, host)
        facts._replace(notes=self._notes(attempt)).attach(made[-1])
        return attempt, made

    def _notes(self, attempt: Attempt) -> list[str]:
        own = [f"{attempt.item.nodeid}: {note}" for note in attempt.notes]
        return [*own, *self._templates.notes, *_frameworks.untested_releases()]
