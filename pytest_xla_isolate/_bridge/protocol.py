"""The pytest process: takes over each isolated test's protocol, and hands it to the controller.

Reports are published only once the test's last process is gone, since a test that passed and
then aborted at exit must not get two verdicts.
"""

import contextlib
import faulthandler
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import psutil
import pytest

from .. import _frameworks
from .._config import state
from .._controller.scheduler import Scheduler
from .._diagnostics.report import failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.job import Goal, Job
from .._model.settings import Settings
from .._other_plugins.refusals import refusals, refuse
from . import replay, reports, summary, unseen
from .bisect import Bisection
from .collection import list_file
from .controller import scheduler_of
from .finish import PluginsElsewhere
from .jobs import as_it_stands, in_running_order, jobs_of
from .plugins import OtherPlugins, is_incomplete
from .reruns import first_try, run_with_reruns
from .selection import meets_other_hosts
from .shared import PLUGIN as SHARED
from .shared import SharedCollection


@contextlib.contextmanager
def isolating(session: pytest.Session, isolated: dict[pytest.Item, Settings]) -> Iterator[None]:
    """Take over the isolated tests, for as long as pytest's test loop runs."""
    config = session.config
    shared = cast(SharedCollection | None, config.pluginmanager.get_plugin(SHARED))
    has_parts = shared is not None and len(shared.listings) > 1
    refuse(config, refusals(session, isolated, config.stash[state.OPTIONS].jobs, has_parts))
    config.stash[state.COLLECTED_IN] = time.time() - psutil.Process().create_time()
    if not (shared or state.is_an_xdist_worker(config)):  # which is sent tests by their places
        session.items[:] = in_running_order(session.items, isolated, others_last=False)
    jobs = jobs_of(session, isolated)
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(contextlib.closing(scheduler_of(session)))
        scheduler.plan([*jobs.values()])
        if meets_other_hosts(config, isolated):
            stack.enter_context(_in_a_pod(session, scheduler, [*jobs.values()]))
        # After the fork, so that the fork server does not have it; and last, so that it runs first.
        plugins = PluginsElsewhere(session, scheduler, shared) if shared else OtherPlugins(session)
        protocol = IsolatedProtocol(session, jobs, scheduler, plugins)
        config.pluginmanager.register(protocol, "xla-isolate-protocol")
        stack.callback(plugins.hand_over)
        stack.enter_context(_then_bisecting(session, scheduler, protocol))
        stack.callback(protocol.retire, None)
        stack.callback(protocol.end_the_last_batch)
        try:
            yield
        except KeyboardInterrupt as error:
            plugins.is_interrupted = True
            if not isinstance(error, session.Interrupted):  # a plugin's orderly stop
                scheduler.context.interrupted.set()
            raise
        protocol.end_the_last_batch()
        _fail_for_unseen_tests(session, shared, scheduler, protocol.collected)


@contextlib.contextmanager
def _then_bisecting(
    session: pytest.Session, scheduler: Scheduler, protocol: "IsolatedProtocol"
) -> Iterator[None]:
    """Run ``--xla-bisect`` after the test loop: also after -x, but not after Ctrl-C or an error."""

    def bisect() -> None:
        try:
            if protocol.bisection.failures:
                protocol.end_batch()  # it has the device. A new process will finish the session
                protocol.bisection.run()
        except KeyboardInterrupt:
            protocol.plugins.is_interrupted = True
            scheduler.context.interrupted.set()
            raise

    try:
        yield
    except (session.Failed, session.Interrupted):
        bisect()
        raise
    bisect()


def _fail_for_unseen_tests(
    session: pytest.Session,
    shared: SharedCollection | None,
    scheduler: Scheduler,
    collected: list[events.Collected],
) -> None:
    plugin = cast(unseen.Unseen, session.config.pluginmanager.get_plugin(unseen.PLUGIN))
    imports = shared.imports if shared else [list_file(*wanted) for wanted in plugin.to_list()]
    texts = [node.error for found in imports for node in found.collectors]
    while_listing = shared.collected if shared else plugin.under_unknown_envs()
    if collected := [*while_listing, *scheduler.layers.collected, *collected]:
        files = (Path(found.file) for found in collected if found.cases)
        surveys = shared.surveys if shared else [plugin.survey(files)]
        texts += unseen.failures(surveys, collected, session.config.invocation_params.dir)
    if any(texts):
        summary.fail_the_run(session, "\n\n".join(filter(None, texts)))


@contextlib.contextmanager
def _in_a_pod(session: pytest.Session, scheduler: Scheduler, jobs: list[Job]) -> Iterator[None]:
    from .._pod.remote import CannotMeet, RemoteHosts

    try:
        pod = RemoteHosts(scheduler.context, [job for job in jobs if job.settings.spawn])
    except CannotMeet as error:
        raise pytest.UsageError(str(error)) from None
    scheduler.join(pod)
    try:
        summary.say(session.config, f"{pod.slice.name(pod.slice.index)} is waiting for the others")
        problem = pod.compare(collection_errors=bool(session.testsfailed))
        yield
        if problem and not any(job.settings.spawn for job in jobs):
            summary.fail_the_run(session, problem)  # no test of this host's has said it
    finally:
        pod.close(str(session.shouldfail or session.shouldstop or ""))


def _may_overlap(config: pytest.Config) -> bool:
    """Whether no other plugin acts between two tests here, and no test writes to the terminal."""
    live_logs = config.pluginmanager.has_plugin("logging-plugin") and (
        config.getini("log_cli") or config.getoption("log_cli_level") is not None
    )
    return (
        config.pluginmanager.has_plugin(SHARED)
        and not state.is_an_xdist_worker(config)
        and config.getoption("capture", "no") == "fd"
        and not live_logs
        and not any(config.getoption(name, False) for name in ("usepdb", "trace", "setupshow"))
    )


class IsolatedProtocol:
    """A plugin that runs each isolated item as a job, and publishes its reports."""

    def __init__(
        self,
        session: pytest.Session,
        jobs: dict[pytest.Item, Job],
        scheduler: Scheduler,
        plugins: OtherPlugins,
    ) -> None:
        self.plugins = plugins
        self.bisection = Bisection(session, scheduler)
        self.collected: list[events.Collected] = []
        self._session = session
        self._items = list(session.items)
        self._jobs = jobs
        self._current: pytest.Item | None = None  # or the last
        self._scheduler = scheduler
        self._style = scheduler.context.style
        self._overlaps = _may_overlap(session.config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        self._current = item
        self.end_batch(unless_for=self._jobs.get(item))
        if item not in self._jobs:
            return None
        faulthandler.cancel_dump_traceback_later()  # faulthandler_timeout is for the test's process
        self._scheduler.look_ahead(self._jobs[item], lambda: self._from(item))
        log: events.Log = []
        attempts: list[Attempt] = []
        notes: list[str] = []  # of all attempts: only the last one's teardown report is published

        def run() -> tuple[Attempt, list[pytest.TestReport]]:
            attempt = self._attempt(item, nextitem)
            attempts.append(attempt)
            log.extend(attempt.log)
            self.collected += events.of(events.Collected, attempt.log)
            noted = (note.text for note in events.of(events.Noted, attempt.log))
            notes.extend([*attempt.notes, *attempt.facts.notes, *noted])
            return attempt, self._reports(item, nextitem, attempt, notes)

        if not run_with_reruns(item, nextitem, run):
            hook = item.ihook
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for report in run()[1]:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        for last in attempts[-1:]:
            self.bisection.add(self._jobs[item], last)
        self.retire(self._jobs[item])
        replay.exit_if_asked(log)
        return True

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._scheduler.allocator.look_for_a_runtime(nodeid)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        # Its timer would raise in the middle of our wait. The settings have its limit.
        return True if item in self._jobs else None

    def end_batch(self, unless_for: Job | None = None) -> None:
        """End the processes that stayed for a next test, unless they can run ``unless_for``."""
        if attempt := self._scheduler.end_batch(unless_for):
            self._report_late(attempt)

    def end_the_last_batch(self) -> None:
        """End the last test's processes, unless they are to finish the session."""
        last = self._jobs.get(self._current) if self._current else None
        self.end_batch(unless_for=self.plugins.job_after(last))

    def retire(self, last: Job | None) -> None:
        """End the layers that no test after ``last`` needs, which tears down prefork fixtures."""
        for attempt in self._scheduler.retire(last):
            self._report_late(attempt)

    def _report_late(self, attempt: Attempt) -> None:
        if attempt.job.goal is not Goal.TEST and not attempt.job.builds:
            if attempt.outcome.failures:
                how = failure_text(attempt, self._style)
                file = attempt.job.nodeid.partition("::")[0]
                summary.fail_the_run(
                    self._session, f"a process that was kept for {file} ended badly: {how}"
                )
            return
        item = self._items[attempt.job.index]
        self.plugins.keep(item, attempt)
        if self._current and state.is_an_xdist_worker(item.config):
            item = self._current  # xdist takes no report of any other
        replay.warn_of_leftovers(item, attempt.leftovers)
        if attempt.outcome.failures:
            report = reports.late_error(item, attempt, self._style)
            item.ihook.pytest_runtest_logreport(report=report)

    def _from(self, item: pytest.Item) -> list[Job]:
        """The jobs from this test up to the next that is not isolated, which must run alone."""
        later = itertools.islice(self._items, self._jobs[item].index, None)
        isolated = itertools.takewhile(self._jobs.__contains__, later)
        return [as_it_stands(self._jobs[one], one, first_try(one)) for one in isolated]

    def _attempt(self, item: pytest.Item, nextitem: pytest.Item | None) -> Attempt:
        job = as_it_stands(self._jobs[item], item, getattr(item, "execution_count", None))
        attempt = self._scheduler.run(job, self._job_after(job, nextitem))
        # Unless this test may stop the run, the next can run while it is reported.
        may_stop = attempt.outcome.failures or events.of(events.EndsRun, attempt.log)
        if self._overlaps and nextitem in self._jobs and not may_stop:
            job = as_it_stands(self._jobs[nextitem], nextitem, first_try(nextitem))
            then = self._items[job.index + 1] if job.index + 1 < len(self._items) else None
            self._scheduler.begin_early(job, self._job_after(job, then))
        return attempt

    def _job_after(self, job: Job, nextitem: pytest.Item | None) -> Job | None:
        return self._jobs.get(nextitem) if nextitem else self.plugins.job_after(job)

    def _reports(
        self, item: pytest.Item, nextitem: pytest.Item | None, attempt: Attempt, notes: list[str]
    ) -> list[pytest.TestReport]:
        replay.replay(item, attempt)
        made = reports.build(item, attempt, self._style)
        replay.tear_down_here(item, nextitem, made[-1])
        notes = [*notes, *_frameworks.untested_releases()]
        self.plugins.add(item, attempt, made)
        facts = attempt.facts._replace(notes=notes, incomplete=is_incomplete(attempt))
        summary.attach(facts, made[-1])
        return made
