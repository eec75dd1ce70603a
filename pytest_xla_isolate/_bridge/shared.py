"""The pytest process under ``--xla-isolate=shared``: has a lasting process collect the run.

Every hook that selects, marks or changes tests runs there, on real items. Here there are only
names to report under. That process then stays to run the tests, if its settings suit them.
"""

import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .._compat import count_as_collected, load_report
from .._config import state
from .._config.markers import parts_of, settings_for_the_collection
from .._config.selection import Selection
from .._devices import discovery
from .._diagnostics.report import Style, failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.cases import Survey, function_of
from .._model.collection import Collection
from .._model.facts import Facts
from .._model.job import Goal, Job, Source
from .._model.settings import Part, Settings
from .._model.steps import CollectAll
from .._other_plugins import cleanups, homes
from . import replay, summary
from .collection import Import, list_file
from .controller import scheduler_of
from .jobs import in_running_order, lasting_batch
from .shared_item import SharedItem
from .stand_ins import ListedCollector, look_alike

PLUGIN = "xla-isolate-shared"


class SharedCollection:
    """A plugin that takes the place of pytest's collection."""

    def __init__(self, session: pytest.Session) -> None:
        self.selection = Selection({}, {})
        self.listings: list[Job] = []  # one for each part, as it went through
        self.surveys: list[Survey] = []
        self.collected: list[events.Collected] = []  # to hold against the surveys
        self.imports: list[Import] = []  # of files, in search of tests that only an env has
        self.uncollected: list[dict[str, Any]] = []  # see ``Finish``
        self.finishers: set[str] = set()
        self._session = session
        self._config = config = session.config
        self._lines: dict[str, None] = {}
        self._was_cut_short = False
        homes.send_away(config)  # also those that have come since
        cleanups.unconfigure(config)
        self._reported: set[tuple[str, str]] = set()
        self._crashed: set[str] = set()  # collectors, also those that hung
        self._hung: set[str] = set()

    def pytest_collection(self, session: pytest.Session) -> bool:
        rules = self._config.stash.get(state.RULES, None)
        parts = parts_of(rules.keywords_for_all() if rules else {})
        items: list[SharedItem] = []
        for part in parts:  # which grow
            if session.shouldfail:  # --maxfail counts the errors of all parts
                self._was_cut_short = True
                break
            job, found = self._list(part, settings_for_the_collection(session, part))
            parts += [other for other in found.other_parts if other not in parts]
            self.listings.append(job)
            self._take(found)
            items += _new_among(self._items(found, job.collection), items)
            more = self._selected_with_their_devices(part, job.settings, found.left_out)
            added = _new_among(more, items)
            items += added
            count_as_collected(self._config, found.collected, max(found.deselected - len(added), 0))
            self._import_under_other_envs(found)
        self._config.stash[state.COLLECTED] = list[pytest.Item](items)
        for item in items:
            settings = item.test.settings
            if isinstance(settings, str):
                self.selection.refused[item] = settings
            else:
                self.selection.isolated[item] = settings
        session.items = in_running_order(items, self.selection.isolated, others_last=True)
        hook = self._config.hook
        hook.pytest_collection_modifyitems(
            session=session, config=self._config, items=session.items
        )
        hook.pytest_collection_finish(session=session)
        session.testscollected = len(session.items)
        if self._was_cut_short:
            raise session.Failed(session.shouldfail)
        return True

    def pytest_report_collectionfinish(self) -> list[str]:
        return [*self._lines]

    def _selected_with_their_devices(
        self, part: Part, usual: Settings, counts: Iterable[int]
    ) -> Iterator[SharedItem]:
        """The tests that are defined and selected when the process has their number of devices."""
        host = discovery.host()
        for count in counts:
            if count != usual.devices and not (host.is_exclusive and count > host.devices):
                job, found = self._list(part, usual._replace(devices=count))
                for data in found.reports:
                    file = self._config.rootpath / data["nodeid"].partition("::")[0]
                    given = state.ruled_for(self._config, file)
                    if data["outcome"] == "failed" and given.get("devices") == count:
                        self._publish(data)
                tests = [*self._items(found, job.collection)]
                own = [i for i in tests if getattr(i.test.settings, "devices", None) == count]
                self.surveys += [_narrowed(found.survey, tests, own)] if found.survey else []
                yield from own

    def _import_under_other_envs(self, found: Collection) -> None:
        for node, env in found.to_import:
            self._end_the_last_listing()
            file = look_alike(ListedCollector, node.kind, node.role).from_parent(
                self._session, name=node.name, nodeid=node.nodeid, path=Path(node.path)
            )
            self.imports.append(list_file(file, env))

    def _end_the_last_listing(self) -> None:
        scheduler = scheduler_of(self._session)
        if (late := scheduler.end_batch()) and late.outcome.failures:
            _give_up(late, scheduler.context.style)

    def _list(self, part: Part, settings: Settings) -> tuple[Job, Collection]:
        """Have a lasting process collect one part, and return its job and what it found.

        If a collector ends the process, a new process reports that as the collector's error.
        """
        scheduler = scheduler_of(self._session)
        host = discovery.host()
        if host.is_exclusive and (settings.devices or 0) > host.devices:
            settings = settings._replace(devices=None)  # the tests that need more will be skipped
        # xdist starts no test until every worker has collected, for which each needs the device.
        takes_turns = state.is_an_xdist_worker(self._config) and host.is_exclusive
        broken: dict[str, str] = {}
        while True:
            self._end_the_last_listing()
            collection = CollectAll(part, tuple(broken.items()))
            job = Job(
                "the collection",
                (0, "", (), None, None),
                settings,
                lasting_batch(settings, collection),
                goal=Goal.LISTING,
                collection=collection,
            )
            attempt = scheduler.run_alone(job, None if takes_turns else job)
            if not attempt.outcome.failures:
                replay.replay_warnings(self._session, attempt)
                self.collected += events.of(events.Collected, attempt.log)
                return job, pickle.loads(events.of(events.Listed, attempt.log)[0].data)
            # A process that has timed out may still get further, before it is killed.
            before = attempt.log[: min(failure.order for failure in attempt.outcome.failures)]
            *_, last = [events.Collecting(""), *events.of(events.Collecting, before)]
            if last.nodeid in ("", *broken) or events.of(events.EndsRun, attempt.log):
                _give_up(attempt, scheduler.context.style)
            broken[last.nodeid] = failure_text(attempt, scheduler.context.style)
            self._crashed.add(last.nodeid)
            if attempt.facts.hung:
                self._hung.add(last.nodeid)

    def _take(self, found: Collection) -> None:
        config = self._config
        self._lines |= dict.fromkeys(found.lines)
        self.surveys += filter(None, [found.survey])
        self._was_cut_short |= found.was_cut_short
        self._session.testsfailed += found.unreported_failures
        self.finishers.update(found.finishers)
        known = config.stash.get(state.IMPORTED, Source())
        config.stash[state.IMPORTED] = known if known.framework else found.imported
        config.stash.setdefault(state.MARKS_ELSEWHERE, set()).update(found.marks)
        for data in found.reports:
            self._publish(data)

    def _publish(self, data: dict[str, Any]) -> None:
        """Publish a collector's report once, though each part passes the same directories."""
        report: Any = load_report(self._config, data)
        if (report.nodeid, report.outcome) not in self._reported:
            self._reported.add((report.nodeid, report.outcome))
            if not report.passed:
                self.uncollected.append(data)
            if report.nodeid in self._crashed:
                summary.as_our_own(report)
            if report.nodeid in self._hung:
                summary.attach(Facts(hung=True), report)
            self._config.hook.pytest_collectreport(report=report)

    def _items(self, found: Collection, step: CollectAll) -> Iterator[SharedItem]:
        parents: list[pytest.Collector] = []
        for node in found.collectors:
            parents.append(
                look_alike(ListedCollector, node.kind, node.role).from_parent(
                    parents[node.parent] if node.parent >= 0 else self._session,
                    name=node.name,
                    nodeid=node.nodeid,
                    path=Path(node.path),
                )
            )
        for test in found.tests:
            yield look_alike(SharedItem, test.kind, test.role).from_parent(
                parents[test.parent] if test.parent >= 0 else self._session,
                name=test.name,
                nodeid=test.nodeid,
                test=test,
                collection=step,
            )


def _new_among(found: Iterable[SharedItem], items: Iterable[SharedItem]) -> list[SharedItem]:
    """Several listings may have one test. Outside the rootdir, several files may have one id."""
    known = {(item.path, item.nodeid) for item in items}
    return [item for item in found if (item.path, item.nodeid) not in known]


def _narrowed(survey: Survey, tests: list[SharedItem], taken: list[SharedItem]) -> Survey:
    """The survey of a further collection, whose other tests do not run and so are still missed."""
    functions = {(item.path, function_of(item.test.names)) for item in taken}
    known = {key for key in survey.known if (key[0], function_of(key[1])) in functions}
    return survey._replace(known=known - {(i.path, i.test.names) for i in {*tests} - {*taken}})


def _give_up(attempt: Attempt, style: Style) -> NoReturn:
    for ending in events.of(events.EndsRun, attempt.log):
        if ending.returncode == pytest.ExitCode.USAGE_ERROR:
            raise pytest.UsageError(ending.reason)
        pytest.exit(ending.reason, ending.returncode)
    text = f"the process that collects the tests failed: {failure_text(attempt, style)}"
    pytest.exit(text, pytest.ExitCode.INTERNAL_ERROR)
