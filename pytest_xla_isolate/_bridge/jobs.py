"""The pytest process: the order in which isolated tests run, and a job for each."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import cast

import pytest

from .._config import state
from .._config.fingerprints import Fingerprints, as_drawn
from .._config.markers import names_in_file
from .._config.prefork import fixtures_of
from .._config.skips import settled_skip
from .._model.cases import Cases, Drawn
from .._model.job import Fixture, Job
from .._model.settings import Settings
from .._model.steps import CollectAll
from .._other_plugins import dependency
from .._worker.finder import marks_of
from .._worker.script import MAIN
from .collection import source_of
from .shared_item import SharedItem
from .stand_ins import ListedItem, edits_of
from .unseen import PLUGIN, Unseen


def in_running_order(
    items: Sequence[pytest.Item], isolated: Mapping[pytest.Item, Settings], others_last: bool
) -> list[pytest.Item]:
    """Order the items so that those which can share a lasting process follow the first of them."""
    if any(map(dependency.is_recorded, items)):  # a test that came too early would be skipped
        return [*items]
    first: dict[Hashable, int] = {}
    places = {}
    for place, item in enumerate(items):
        if (settings := isolated.get(item)) and settings.lasts:
            places[item] = first.setdefault(lasting_batch(settings, _collection(item)), place)
        else:
            places[item] = place + others_last * len(items)
    return sorted(items, key=places.__getitem__)


def lasting_batch(settings: Settings, collection: CollectAll) -> Hashable:
    return collection.part, settings.of_the_process


def jobs_of(
    session: pytest.Session, isolated: Mapping[pytest.Item, Settings]
) -> dict[pytest.Item, Job]:
    collected = session.config.stash[state.COLLECTED]
    real = (item for item in collected if not isinstance(item, ListedItem | SharedItem))
    fingerprints, drawn = Fingerprints(), as_drawn(real)
    return {
        item: _job(item, index, isolated[item], fingerprints, drawn)
        for index, item in enumerate(session.items)
        if item in isolated
    }


def as_it_stands(job: Job, item: pytest.Item, execution_count: int | None) -> Job:
    """Return the job, updated with what hooks and earlier tests have done to its item by now."""
    env = job.settings.env  # under which conditions and hooks may rightly come to other marks
    if isinstance(item, SharedItem):
        skip, edits = item.test.skip, item.test.edits
    elif isinstance(item, ListedItem):
        skip, edits = item.settled_skip(env), edits_of(item)
    else:
        skip, edits = (None, None) if env else (settled_skip(item), marks_of(item))
    if job.source and not isinstance(item, ListedItem):  # a script
        edits = edits_of(item)
    results = dependency.results_before(item)
    return job._replace(
        skip=skip, execution_count=execution_count, edits=edits, earlier_results=results
    )


def _collection(item: pytest.Item) -> CollectAll:
    return item.collection if isinstance(item, SharedItem) else CollectAll()


def _job(
    item: pytest.Item,
    index: int,
    settings: Settings,
    fingerprints: Fingerprints,
    drawn: dict[pytest.Item, Drawn],
) -> Job:
    names, source, prefork = names_in_file(item), None, fixtures_of(item)
    own: Drawn | Cases | None = drawn.get(item)
    if isinstance(item, ListedItem):
        source, values = item.source, item.fingerprint
        own = item.node.drawn if settings.env == item.env else None
        prefork = tuple(map(Fixture._make, item.node.attributes["xla_prefork"]))
        names = (*names[:-1], item.node.name)  # that process makes no copies of its own
    elif settings.script:
        source, values, names = source_of(item.path), None, (MAIN,)
    elif isinstance(item, SharedItem):
        names, values, own, prefork = (
            item.test.names,
            item.test.values,
            item.test.drawn,
            item.test.prefork,
        )
    else:
        values = fingerprints.of(item)
    is_under_another_env = settings.env and settings.env != getattr(item, "env", ())
    if is_under_another_env and not isinstance(item, SharedItem):  # its own values must hold
        own = cast(Unseen, item.config.pluginmanager.get_plugin(PLUGIN)).cases_beside(item)
    if settings.lasts:  # its process builds each fixture once anyway
        prefork = ()
    batch = _batch(item, settings, prefork)
    in_a_pod = settings.spawn and item.config.stash[state.OPTIONS].pod
    if source and (batch or prefork or in_a_pod):  # which cannot be started again alone
        source = source.without_retries()
    return Job(
        item.nodeid,
        (index, str(item.path), names, values, own),
        settings,
        batch,
        prefork=prefork,
        source=source,
        in_baseline=without_its_group(item) if settings.scope == "function" else None,
        has_a_budget=not settings.lasts and _mentions_a_budget(item.path),
        last_of=_last_of(item, index),
        collection=_collection(item),
    )


def _last_of(item: pytest.Item, index: int) -> int:
    following = item.session.items[index + 1 : index + 2]
    staying = following[0].listchain() if following else []
    return sum(parent not in staying for parent in item.listchain()[:-1])


def without_its_group(item: pytest.Item) -> str:
    """The test's id, without the group that xdist's ``--dist=loadgroup`` adds to it."""
    marks = item.iter_markers("xdist_group")
    names = {
        str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks
    }
    return item.nodeid.removesuffix(f"@{'_'.join(sorted(names))}") if names else item.nodeid


@functools.cache
def _mentions_a_budget(file: Path) -> bool:
    return file.is_file() and b"xla_budget" in file.read_bytes()


def _batch(item: pytest.Item, settings: Settings, prefork: tuple[Fixture, ...]) -> Hashable:
    if settings.lasts:
        return lasting_batch(settings, _collection(item))
    if settings.scope == "function" or settings.expected_exit is not None:
        return None
    node = item.getparent(pytest.Class if settings.scope == "class" else pytest.File)
    return node and (id(node), settings.of_the_process, prefork)
