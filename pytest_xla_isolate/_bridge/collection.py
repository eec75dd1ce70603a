"""The pytest process: collects the files that it must not import.

A script is one test, and needs no look inside. With ``--xla-isolate=imports`` every other file is
listed by a job, once under each environment that the rules give it, since its tests may depend on
that. The listings are merged into one tree of stand-ins.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from .. import _frameworks
from .._compat import failure_repr
from .._config.markers import CHOSEN, environments_of, merged_keywords, settings_for_an_import
from .._config.values import SettingsError
from .._config.variants import describe_env, one_per_value
from .._devices import discovery
from .._diagnostics.report import failure_text
from .._model import events, listing
from .._model.facts import Facts
from .._model.job import Goal, Job, Source
from .._model.listing import Node, Written
from .._model.settings import Environment
from . import replay, summary
from .controller import scheduler_of
from .stand_ins import (
    Absent,
    ListedCollector,
    ListedItem,
    look_alike,
    refuse_late_imports,
    refusing_types,
)

# That a file imported without naming it, as through a helper. The next is likely to do the same.
_LIKELY_FRAMEWORK = pytest.StashKey[str]()


def source_of(path: Path, otherwise: str | None = None) -> Source:
    text = ""
    with contextlib.suppress(OSError):  # its process will say so
        text = path.read_text(errors="replace")
    return Source(_frameworks.named_in(text) or otherwise)


class Listings:
    """A plugin that puts a stand-in in the place of each of a file's collectors."""

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with refusing_types():
            return (yield)

    def pytest_collectstart(self) -> None:
        sys.stdout.flush()  # or a fork's flush would put the header among a file's captured output

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        nodes: list[Any] = yield
        # An item that is made without a look inside its file needs no stand-in.
        made = [node for node in nodes if not isinstance(node, pytest.Collector)]
        real = {(type(node).__name__, node.name): node for node in nodes if node not in made}
        for (kind, name), node in real.items():
            role = "module" if isinstance(node, pytest.Module) else "collector"
            base = _ListedFile if isinstance(node, pytest.File) else _Root
            root = look_alike(base, kind, role).from_parent(
                parent, name=name, path=file_path, nodeid=node.nodeid
            )
            root.key, root.keys = (kind, name), [*real]
            made.append(root)
        return made

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        refuse_late_imports(session.config)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, ListedCollector):
            report.sections += collector.sections
            if isinstance(collector, _Root) and collector.crashed:
                summary.as_our_own(report)
            if isinstance(collector, _Root) and collector.hung:
                summary.attach(Facts(hung=True), report)
            if problem := collector.problem:  # as it was raised there, and not here
                error = failure_repr(collector, problem.error or "", problem.message)
                report.longrepr = problem.skip or error
        return report


class _Listed(NamedTuple):
    """A collector, as one environment has it."""

    env: Environment
    source: Source
    node: Node
    marks: Sequence[pytest.Mark] = ()  # of the collectors above, where the environments differ


class Import(NamedTuple):
    """What a job has found in a file."""

    source: Source
    collectors: Sequence[Node]  # if the job failed: one, with the error
    sections: Sequence[tuple[str, str]] = ()
    hung: bool = False
    written: Sequence[Written] = ()
    crashed: bool = False  # or hung


def list_file(file: pytest.Collector, env: Environment, devices: int | None = None) -> Import:
    session, settings = file.session, settings_for_an_import(file, env)
    settings = settings._replace(devices=devices or settings.devices)
    if discovery.host().is_exclusive:  # its import may take every chip
        settings = settings._replace(devices=None)
    source = source_of(file.path, session.stash.get(_LIKELY_FRAMEWORK, None))
    scheduler = scheduler_of(session)
    address = (0, str(file.path), (), None, None)
    attempt = scheduler.list_tests(
        Job(file.nodeid, address, settings, source=source, goal=Goal.LISTING)
    )
    replay.replay_warnings(file, attempt)
    under = f" under [{describe_env(env)}]" if env else ""
    under += f" with devices={devices}" if devices else ""
    where = f"\n\nIt was importing {file.nodeid}{under}."
    if attempt.outcome.failures:
        text = failure_text(attempt, scheduler.context.style) + where
        error = _as_one(file.name, [])._replace(error=text)
        return Import(source, [error], hung=attempt.facts.hung, crashed=True)
    found = listing.load(events.of(events.Listed, attempt.log)[0].data, Absent)
    if found.framework and not source.framework:
        session.stash[_LIKELY_FRAMEWORK] = found.framework
        source = source._replace(framework=found.framework)
    source = source._replace(
        at_import=found.framework == source.framework, libraries=found.libraries
    )
    collectors = [
        node._replace(error=node.error + where) if node.error and under else node
        for node in found.collectors
    ]
    return Import(source, collectors, found.sections, written=found.written)


class _Root(ListedCollector):
    """One of a file's own collectors. It has the file listed when it is collected."""

    hung = crashed = False
    listed_keywords: Sequence[Written] = ()
    key: tuple[str, str]  # the real one's kind and name
    keys: Sequence[tuple[str, str]]  # of all that the file has in this process

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        envs = environments_of(self)
        _Merger(envs).fill(self, [self._list(env) for env in envs])
        return super().collect()

    def _list(self, env: Environment) -> _Listed:
        known = self.session.stash.setdefault(_LISTINGS, {})  # pytest may collect a file again
        if (self.path, env) not in known:
            known[self.path, env] = list_file(self, env)
        found = known[self.path, env]
        self.listed_keywords = [*self.listed_keywords, *found.written]
        own = [node for node in found.collectors if (node.kind, node.name) == self.key]
        if self.key == self.keys[-1]:  # it also takes what belongs to none, such as a crash
            own[:0] = [node for node in found.collectors if (node.kind, node.name) not in self.keys]
            self.sections = found.sections
            self.hung |= found.hung
            self.crashed |= found.crashed
        return _Listed(env, found.source, _as_one(self.name, own))


class _ListedFile(_Root, pytest.File):
    """The stand-in for a collector that is a ``pytest.File``, as most are."""


def _as_one(name: str, collectors: Sequence[Node]) -> Node:
    """Merge the collectors that one stand-in serves into one node."""
    whole = Node(name, "", "module", [], [], [], {})
    for node in collectors:
        if node.error or all(other.skip for other in collectors):
            return node
        if node.skip:
            whole = whole._replace(children=[*whole.children, node])
        else:
            whole = node._replace(children=[*whole.children, *node.children])
    return whole


_LISTINGS = pytest.StashKey[dict[tuple[Path, Environment], Import]]()


class _Merger:
    """Makes the stand-ins below one file. Each test comes from its own environment's listing."""

    def __init__(self, envs: Sequence[Environment]) -> None:
        self._envs = envs

    def fill(self, collector: ListedCollector, listed: Sequence[_Listed]) -> None:
        failed = [variant for variant in listed if variant.node.error]
        imported = [variant for variant in listed if not variant.node.skip]
        if failed or not imported:
            collector.problem = (failed or listed)[0].node
            return
        if len({repr(variant.node.marks) for variant in imported}) == 1:
            collector.resemble(imported[0].node)
        else:  # no one set of marks is the collector's, so each test gets its own environment's
            names = {mark.name for variant in imported for mark in variant.node.marks}
            keywords = [keyword for keyword in imported[0].node.keywords if keyword not in names]
            collector.resemble(imported[0].node._replace(marks=[], keywords=keywords))
            imported = [
                variant._replace(marks=[*variant.node.marks, *variant.marks])
                for variant in imported
            ]
        skips = {variant.env: variant.node.skip[2] for variant in listed if variant.node.skip}
        # By name, and by how many of that name came before.
        children: dict[tuple[str, int], list[_Listed]] = {}
        for variant in imported:
            seen: Counter[str] = Counter()
            for node in variant.node.children:
                seen[node.name] += 1
                children.setdefault((node.name, seen[node.name]), []).append(
                    variant._replace(node=node)
                )
        made: list[pytest.Item | pytest.Collector] = []
        for alike in children.values():
            node = alike[0].node
            if node.role in ("function", "item"):
                made += self._items(collector, alike, skips)
            else:
                kind = look_alike(ListedCollector, node.kind, node.role)
                made.append(child := kind.from_parent(collector, name=node.name))
                self.fill(child, [*alike, *(variant for variant in listed if variant.node.skip)])
        collector.children = made

    def _items(
        self, parent: pytest.Collector, alike: Sequence[_Listed], skips: dict[Environment, str]
    ) -> list[pytest.Item]:
        items: dict[str, pytest.Item] = {}
        for env, source, node, marks in alike:
            original = ListedItem.of(parent, node, node.name, source=source, env=env, above=marks)
            for item in one_per_value([original]):
                own = _env_of(item)
                if own in skips:
                    item.skipped_at_import = skips[own].removeprefix("Skipped: ")
                # A test's own env= may be one of the file's, under which it does not exist.
                is_own = "env" not in item.stash.get(CHOSEN, {})
                if own == env or own in skips or own not in self._envs or is_own:
                    items.setdefault(item.name, item)
        return list(items.values())


def _env_of(item: pytest.Item) -> object:
    with contextlib.suppress(SettingsError):  # the test will fail with it
        env = merged_keywords(item).get("env", ())
        return None if isinstance(env, list) else env
    return None
