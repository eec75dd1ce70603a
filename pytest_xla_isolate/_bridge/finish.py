"""The pytest process under ``--xla-isolate=shared``: has plugins finish their session.

They do it in a lasting process: the one that ran the last test, or else a new one. That is told
what happened in the others. What they print, and the exit code that they choose, become the run's.
"""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from .._config import state
from .._controller.scheduler import Scheduler
from .._diagnostics.report import failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.job import Finish, Goal, Job
from .._other_plugins import snapshots
from .._process import wire
from . import summary
from .plugins import OtherPlugins, is_incomplete
from .shared import SharedCollection

_INTERRUPTED = (
    "xla-isolate: the run was interrupted, so other plugins wrote no results, such as snapshots"
)


class PluginsElsewhere(OtherPlugins):
    """A plugin that keeps each test's reports, for the process that will finish the session."""

    def __init__(
        self, session: pytest.Session, scheduler: Scheduler, collection: SharedCollection
    ) -> None:
        super().__init__(session)
        self._scheduler = scheduler
        self._collection = collection
        # Each with its group, and whether what plugins made of them came at once.
        self._reports: list[tuple[int, bool, Sequence[pytest.TestReport]]] = []
        self._group_of: dict[float, int] = {}  # by the time at which an attempt began
        self._lasting: set[int] = set()  # groups
        self._handed_over: dict[int, bytes] = {}
        self._finishers = {*collection.finishers}
        self._last: Job | None = None
        self._is_complete = not any(job.collection.broken for job in collection.listings)
        self._output = ""
        self._change_of_status: tuple[int, int] | None = None
        session.config.pluginmanager.register(self, "xla-isolate-finish")

    def add(
        self, item: pytest.Item, attempt: Attempt, reports: Sequence[pytest.TestReport]
    ) -> None:
        super().add(item, attempt, reports)
        was_sent = any(event.changes for event in events.of(events.Gathered, attempt.log))
        self._reports.append((attempt.group, was_sent and _has_the_plugins(attempt.job), reports))
        self._is_complete &= not is_incomplete(attempt)
        self._last = attempt.job
        if _has_the_plugins(attempt.job):
            self._lasting.add(attempt.group)

    def keep(self, item: pytest.Item, attempt: Attempt) -> None:
        super().keep(item, attempt)
        self._group_of[attempt.began] = attempt.group
        for event in events.of(events.HandedOver, attempt.log):
            self._handed_over[attempt.group] = event.changes
            self._finishers.update(event.finishers)

    def job_after(self, last: Job | None) -> Job:
        """The job that finishes the session: in the process of ``last``, if that is able to."""
        like = last if last and _has_the_plugins(last) else self._collection.listings[-1]
        timeout = self._collection.listings[-1].settings.timeout
        return Job(
            "the end of the session",
            like.address,
            like.settings._replace(timeout=timeout, call_timeout=0),
            like.batch,
            goal=Goal.FINISH,
            collection=like.collection,
        )

    def hand_over(self) -> None:
        session, scheduler = self._session, self._scheduler
        job = self.job_after(self._last)
        if not (self._finishers or scheduler.staying_group):
            return
        if scheduler.context.interrupted.is_set():
            self._output = _INTERRUPTED if self._finishers else ""
            return
        command = self._command(here=scheduler.staying_group)
        attempt = scheduler.run_alone(job._replace(finish=command), None)
        if attempt.outcome.failures:
            how = failure_text(attempt, scheduler.context.style)
            summary.fail_the_run(session, f"plugins could not finish their session: {how}")
            return
        snapshots.keep_unused(session.config)  # or the summary would repeat that process's note
        [concluded], [evidence] = events.of(events.Concluded, attempt.log), attempt.evidence
        notes = [f"xla-isolate: {note.text}\n" for note in events.of(events.Noted, attempt.log)]
        self._output = "".join([evidence.stdout, evidence.stderr, *notes])
        self._change_of_status = _usual_status(command), concluded.exit_status
        getattr(session.config, "workeroutput", {}).update(concluded.workeroutput)

    def _command(self, here: int | None) -> Finish:
        """What the finishing process is told. ``here`` is its group, if it is running already."""
        session, config = self._session, self._session.config
        known = {here, *self._handed_over}  # all that was gathered in these groups
        last_try = {reports[0].nodeid: reports for _, _, reports in self._reports}
        serialize = config.hook.pytest_report_to_serializable
        terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        writer = config.get_terminal_writer() if terminal else None
        warnings = terminal.stats.get("warnings", ()) if terminal else ()
        return Finish(
            reports=[
                (
                    wire.plain(serialize(config=config, report=report)),
                    # A try that was followed by another must not get the last word.
                    was_sent or group in known or reports is not last_try[reports[0].nodeid],
                )
                for group, was_sent, reports in self._reports
                if group != here
                for report in reports
            ],
            uncollected=self._collection.uncollected,
            warnings=[wire.plain(vars(warning)) for warning in warnings],
            changes=[
                *(("", changes) for changes in self._handed_over.values() if changes),
                *(
                    (item.nodeid, changes)
                    for item, began, changes in self._changes
                    if self._group_of[began] not in known
                ),
            ],
            finishers=sorted(self._finishers),
            is_complete=self._is_complete and self._lasting <= known,
            has_parts=len(self._collection.listings) > 1,
            tests=session.testscollected,
            failures=session.testsfailed,
            is_interrupted=self.is_interrupted,
            terminal=(writer.fullwidth, writer.hasmarkup) if writer else (80, False),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._change_of_status and len({*self._change_of_status}) > 1:
            usual, chosen = self._change_of_status
            if session.exitstatus == usual:  # or something has gone wrong since
                session.exitstatus = chosen
                if state.is_an_xdist_worker(session.config) and chosen:
                    summary.fail_the_run(session, f"a plugin chose exit code {chosen}")
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._output.strip():
            terminalreporter.write_line(self._output.strip("\n"))


def _has_the_plugins(job: Job) -> bool:
    return job.settings.lasts and not job.settings.spawn


def _usual_status(command: Finish) -> int:
    if command.is_interrupted:
        return pytest.ExitCode.INTERRUPTED
    if command.failures:
        return pytest.ExitCode.TESTS_FAILED
    return pytest.ExitCode.OK if command.tests else pytest.ExitCode.NO_TESTS_COLLECTED
