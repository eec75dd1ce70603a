"""A lasting process: describes the run that it has collected to the pytest process."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import pytest

from .. import _frameworks
from .._compat import header_arguments
from .._config import state
from .._config.fingerprints import as_drawn
from .._config.markers import environments_of, known_marks, names_in_file, settings_for
from .._config.prefork import fixtures_of
from .._config.selection import select
from .._config.skips import settled_skip
from .._config.values import SettingsError
from .._model import events
from .._model.collection import Collection, Collector, Test
from .._model.job import Source
from .._model.settings import Part, Settings
from .._other_plugins import copies, homes
from .._process import wire
from .finder import marks_of
from .lister import role_of
from .preload import installed_modules
from .reporter import warned
from .whole_collection import WholeCollection

_READ_THERE = ("dependency", "flaky", "xdist_group")  # marks


def listing_of_the_run(session: pytest.Session, found: WholeCollection) -> list[events.Sent]:
    config, tree = session.config, _Tree(session)
    isolated, refused = select(session)
    items = [item for item in session.items if _is_of(found.step.part, item, isolated.get(item))]
    usual = found.usual_settings(session)
    unseen: Any = config.pluginmanager.get_plugin("xla-isolate-unseen")
    to_import = [(tree.describe(file), own) for file, own, _ in unseen.to_list()]
    doubts = unseen.under_unknown_envs()
    special = {i: own for i in items if (own := isolated.get(i)) and (own.env or own.devices)}
    apart = [item for item, own in special.items() if _has_its_own_cases(own, usual)]
    # The files of which other processes will say what they have collected.
    compared = {
        item.path
        for item, own in special.items()
        if not own.lasts or (own.env, own.devices) != (usual.env, usual.devices)
    }
    drawn = as_drawn(found.items) | {item: unseen.cases_beside(item) for item in apart}
    tests = [
        _describe(item, tree.place_of(item.parent), isolated.get(item) or refused[item])._replace(
            values=found.finder.values_of(item), drawn=drawn.get(item)
        )
        for item in items
    ]
    unused = [devices for _, devices in unseen.without_a_test("devices")]
    serialize = config.hook.pytest_report_to_serializable
    framework = _frameworks.first_imported()
    collection = Collection(
        collectors=tree.collectors,
        tests=tests,
        reports=[wire.plain(serialize(config=config, report=report)) for report in found.reports],
        collected=len(found.items) - (len(session.items) - len(items)),
        deselected=found.deselected,
        unreported_failures=max(session.testsfailed - sum(r.failed for r in found.reports), 0),
        was_cut_short=found.was_cut_short,
        lines=[*map(wire.text, _header(session))],
        other_parts=[*found.other_parts],
        marks=known_marks(config, found.items),
        survey=unseen.survey(compared) if compared or to_import or doubts else None,
        to_import=to_import,
        left_out=[*dict.fromkeys([*_left_out(session, found), *unused])],
        imported=Source(framework, at_import=True, libraries=installed_modules()),
        finishers=homes.finishers(config),
    )
    return [
        *map(warned, found.warnings),
        *doubts,
        events.Listed(pickle.dumps(collection)),
        events.Finished(),
    ]


def _has_its_own_cases(own: Settings, usual: Settings) -> bool:
    """Whether a test runs with the parameters that its own process makes, and not with these."""
    has_other_devices = own.devices not in (None, usual.devices) and not own.spawn
    return has_other_devices or own.env not in ((), usual.env)


def _left_out(session: pytest.Session, found: WholeCollection) -> Iterator[int]:
    options, settled = session.config.stash[state.OPTIONS], {*session.items, *found.unwanted}
    for item in (item for item in found.items if item not in settled):
        with contextlib.suppress(SettingsError):
            if devices := settings_for(item, options).devices:
                yield devices


def _is_of(part: Part | None, item: pytest.Item, settings: Settings | None) -> bool:
    """Whether a test belongs to this part. A file with a list of env is in one part for each."""
    if part is None or settings is None or settings.env == part[0]:
        return True
    files = (node for node in item.listchain() if isinstance(node, pytest.File))
    return not any(settings.env in environments_of(file) for file in files)


def _header(session: pytest.Session) -> Iterator[str]:
    config, manager = session.config, session.config.pluginmanager
    common = header_arguments(config)
    there = homes.those_that_stay(config)
    results = []
    if getattr(config.option, "verbose", 0) >= 0 and not getattr(config.option, "no_header", True):
        results += manager.subset_hook_caller("pytest_report_header", there)(**common)[::-1]
    selectors = map(manager.get_plugin, homes.SELECTORS)
    hook = manager.subset_hook_caller("pytest_report_collectionfinish", {*there} - {*selectors})
    for lines in results + hook(items=session.items, **common)[::-1]:
        yield from [lines] if isinstance(lines, str) else lines


def _describe(item: pytest.Item, parent: int, settings: Settings | str) -> Test:
    marks = [*item.iter_markers()]
    needed = [(mark.name, mark.args, mark.kwargs) for mark in marks if mark.name in _READ_THERE]
    test = Test(
        parent=parent,
        name=wire.text(item.name),
        kind=type(item).__name__,
        role=role_of(item),
        nodeid=wire.text(item.nodeid),
        location=wire.plain(item.location),
        mark_names=tuple({mark.name: None for mark in marks}),
        marks=copies.dump(needed) if needed else b"",
        user_properties=wire.plain(item.user_properties),
        settings=settings,
        names=names_in_file(item),
        values=None,
        drawn=None,
    )
    if isinstance(settings, str) or settings.lasts:
        return test
    test = test._replace(prefork=fixtures_of(item))
    # Under an env, hooks and conditions may rightly come to other marks.
    return test if settings.env else test._replace(skip=settled_skip(item), edits=marks_of(item))


class _Tree:
    """The collectors above the tests, each after its parent."""

    def __init__(self, session: pytest.Session) -> None:
        self.collectors: list[Collector] = []
        self._places: dict[object, int] = {session: -1, None: -1}

    def describe(self, node: pytest.Collector) -> Collector:
        return self.collectors[self.place_of(node)]

    def place_of(self, node: Any) -> int:
        if node not in self._places:
            parent, name, kind = self.place_of(node.parent), node.name, type(node).__name__
            self._places[node] = len(self.collectors)
            self.collectors.append(
                Collector(
                    parent, wire.text(name), kind, role_of(node), str(node.nodeid), str(node.path)
                )
            )
        return self._places[node]
