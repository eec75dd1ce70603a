"""The pytest process: a group of processes at work, for one test or for consecutive ones."""

import dataclasses
import time

import pytest

from .. import _events, _orders
from .._pod.pod import Pod
from .._process.memory import MemoryLimit
from .._report import evidence, logs, reports
from .._report.attempt import Attempt
from .._report.ranks import Names
from .._report.verdict import Verdict, judge
from .._settings.options import OPTIONS
from .._settings.per_test import Settings
from . import publish
from .devices import Allotment
from .launcher import Launcher
from .notices import say_on_a_terminal
from .watch import Watch


class Crew:
    def __init__(
        self,
        launcher: Launcher,
        item: pytest.Item,
        settings: Settings,
        allotment: Allotment,
        pod: Pod | None,
    ) -> None:
        """Raises OSError."""
        self._launcher = launcher
        self._tests = 0
        self._pod = pod
        self._ranks = list(allotment.plan.ranks)
        self._group = launcher.launch(item, settings, allotment)
        self._gauge = (
            MemoryLimit(settings.memory_limit, self._group) if settings.memory_limit else None
        )

    @property
    def is_gone(self) -> bool:
        return self._group.gone

    def run(
        self,
        item: pytest.Item,
        settings: Settings,
        test: _orders.Address,
        then: _orders.Address | None,
        fork_ahead: bool,
    ) -> Attempt:
        """With ``then``, the processes stay for that test if all goes well."""
        self._tests += 1
        began, group = time.time(), self._group
        tmp_path = self._launcher.new_temporary() if settings.spawn else None
        count = getattr(item, "execution_count", None)
        watch = Watch(
            group, settings, lambda text: say_on_a_terminal(item, text), self._pod, self._gauge
        )
        expects_exit, weighs = settings.exitcode is not None, self._gauge is not None
        group.tell_all(_orders.Run(test, then, tmp_path, expects_exit, weighs, count))
        if then is None and fork_ahead:
            self._launcher.fork_ahead(like=group)
        if then is not None and watch.follow_until_idle():
            verdict = _judge(item, settings, watch.log, len(self._ranks), stays=True)
            if self._may_stay(item, verdict, watch.log):
                return self._conclude(item, settings, watch.log, verdict, began)
        watch.follow_to_the_end()
        verdict = _judge(item, settings, watch.log, len(self._ranks), stays=False)
        return self._conclude(item, settings, watch.log, verdict, began)

    def dismiss(self, last: Attempt, settings: Settings) -> Attempt:
        """End processes that stayed for a test which is not coming. Judge their last one again."""
        watch = Watch(self._group, settings, lambda text: None, self._pod, self._gauge)
        watch.follow_to_the_end()
        log = last.log + watch.log
        verdict = _judge(last.item, settings, log, len(self._ranks), stays=False)
        return self._conclude(last.item, settings, log, verdict, last.began)

    def _may_stay(self, item: pytest.Item, verdict: Verdict, log: _events.Log) -> bool:
        if any(isinstance(event, _events.EndsRun) for _, event in log):
            return False
        # A rerun needs a new process, and after -x their exit must be this test's to answer for.
        final = hasattr(item, "execution_count") or item.config.getoption("maxfail", 0)
        return not verdict.causes or not (final or sum(map(len, self._ranks)) > 1)

    def _conclude(
        self,
        item: pytest.Item,
        settings: Settings,
        log: _events.Log,
        verdict: Verdict,
        began: float,
    ) -> Attempt:
        for index, event in log:
            if isinstance(event, _events.Seated):
                self._ranks[index] = event.ranks
        found = [
            evidence.gather(member.traces, member.pid, with_dumps=bool(verdict.causes))
            for member in self._group.members
        ]
        names = Names(list(self._ranks) if settings.spawn else None)
        attempt = Attempt(item, log, verdict, found, names, began, earlier=self._tests - 1)
        if attempt.may_be_an_earlier_tests_doing:  # which this test's xfail mark does not cover
            attempt = dataclasses.replace(attempt, verdict=Verdict(verdict.causes))
        attempt = self._keep_logs(attempt)
        if not self.is_gone:
            for member in self._group.members:
                member.traces.forget_ended_workers()
        if not any(isinstance(event, _events.Stopped) for _, event in log):
            publish.warn_of_leftovers(item, self._group.leftovers)
        return attempt

    def _keep_logs(self, attempt: Attempt) -> Attempt:
        root = attempt.item.config.stash[OPTIONS].logs
        if root is None and self._launcher.basetemp and not reports.is_ordinary(attempt):
            root = str(self._launcher.basetemp / "xla-logs")  # for what the report leaves out
        if root is None:
            return attempt
        try:
            kept = logs.keep(root, attempt, [member.traces for member in self._group.members])
        except OSError as error:
            return dataclasses.replace(attempt, notes=[f"its logs could not be kept: {error}"])
        return dataclasses.replace(attempt, kept=str(kept))

    def close(self) -> None:
        self._group.close()


def _judge(
    item: pytest.Item, settings: Settings, log: _events.Log, size: int, stays: bool
) -> Verdict:
    return judge(log, size, settings.exitcode, item.config.getoption("setuponly", False), stays)
