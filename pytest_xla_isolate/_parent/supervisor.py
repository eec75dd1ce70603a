"""The pytest process: takes over the protocol of each isolated test.

Reports are published only once the test's last process is gone, since a test that passed and
then aborted at exit must not get two verdicts.
"""

import contextlib
import faulthandler
import time
from collections.abc import Iterator

import pytest

from .. import _events, _orders
from .._report import evidence, reports
from .._report.ranks import Names
from .._report.summary import FACTS
from .._report.verdict import judge
from .._settings import Settings
from . import placement, publish
from .launcher import Launcher
from .reruns import run_with_reruns
from .watch import Watch


@contextlib.contextmanager
def supervise(
    session: pytest.Session, isolated: dict[pytest.Item, Settings], hazards: list[str]
) -> Iterator[None]:
    for_ranks = any(settings.spawn or settings.devices for settings in isolated.values())
    with contextlib.closing(Launcher(session, hazards, for_ranks)) as launcher:
        # After the fork, so that the template does not have it; and last, so that it runs first.
        supervisor = Supervisor(session, isolated, launcher)
        session.config.pluginmanager.register(supervisor, "xla-isolate-supervisor")
        yield


class Supervisor:
    def __init__(
        self, session: pytest.Session, isolated: dict[pytest.Item, Settings], launcher: Launcher
    ) -> None:
        self._isolated = isolated
        self._launcher = launcher
        self._indexes = {item: index for index, item in enumerate(session.items)}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        # Its timer would raise in the middle of our wait. The settings have its limit.
        return True if item in self._isolated else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if item not in self._isolated:
            return None
        faulthandler.cancel_dump_traceback_later()  # faulthandler_timeout is for the test's process

        log: _events.Log = []

        def run() -> tuple[reports.Attempt, list[pytest.TestReport]]:
            attempt = self._attempt(item)
            log.extend(attempt.log)
            publish.replay(item, attempt.log)
            made = reports.build(attempt)
            publish.tear_down_here(item, nextitem, made[-1])
            setattr(made[-1], FACTS, {"notes": self._notes()})
            return attempt, made

        if not run_with_reruns(item, nextitem, run):
            hook = item.ihook
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for report in run()[1]:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        publish.exit_if_asked(log)
        return True

    def _notes(self) -> list[str]:
        if reason := self._launcher.why_not_fork:
            return [f"tests start in new interpreters, which is slower than a fork: {reason}"]
        return []

    def _attempt(self, item: pytest.Item) -> reports.Attempt:
        settings, began = self._isolated[item], time.time()
        log: _events.Log
        places = []
        try:
            places = placement.places(settings)
            group = self._launcher.launch(item, settings, places)
        except OSError as error:
            log = [(0, _events.Trouble(f"the test's process could not be started: {error}"))]
            found = [evidence.Evidence()]
        else:
            with contextlib.closing(group):
                watch = Watch(group, settings)
                address = (self._indexes[item], str(item.path), _orders.names_in_file(item))
                count = getattr(item, "execution_count", None)
                tmp_path = self._launcher.new_temporary() if settings.spawn else None
                run = _orders.Run(address, tmp_path, settings.exitcode is not None, count)
                for index in range(len(group.members)):
                    group.tell(index, run)
                    group.tell(index, _orders.Quit())
                watch.follow()
                log = watch.log
                found = [evidence.gather(member.traces, member.pid) for member in group.members]
            publish.warn_of_leftovers(item, group.leftovers)
        setup_only = item.config.getoption("setuponly", False)
        verdict = judge(log, len(found), settings.exitcode, setup_only)
        ranks = [place.ranks for place in places]
        for index, event in log:
            if isinstance(event, _events.Seated):
                ranks[index] = event.ranks
        names = Names(ranks if settings.spawn and ranks else None)
        return reports.Attempt(item, log, verdict, found, names, began)
