"""A test's process: describes the file that it has collected to the pytest process."""

import os
from typing import Any

import pytest

from .. import _frameworks
from .._compat import PLAIN_CLASSES, callspec_fields, crash_message
from .._config.prefork import fixtures_of
from .._config.written import written_in
from .._model import events, listing
from .._process import wire
from .collection import FileCollection
from .reporter import warned


def listing_of(collection: FileCollection) -> list[events.Warned | events.Listed]:
    reports = collection.reports
    files = [node for node in collection.roots if node in reports]
    # A conftest.py on the way may have failed here, though it did not in the pytest process.
    files = files or [node for node, report in reports.items() if not report.passed]
    is_skipped = any(reports[file].skipped for file in files)
    found = listing.Listing(
        collectors=[_describe(collection, file) for file in files],
        sections=wire.plain([section for file in files for section in reports[file].sections]),
        framework=_frameworks.first_imported(),
        libraries=collection.libraries,
        written=written_in(collection.config, collection.file, is_skipped),
    )
    return [*map(warned, collection.warnings), events.Listed(listing.dump(found, PLAIN_CLASSES))]


def _describe(collection: FileCollection, node: pytest.Item | pytest.Collector) -> listing.Node:
    inherited = node.parent.keywords if node.parent else ()
    described = listing.Node(
        name=wire.text(node.name),
        kind=type(node).__name__,
        role=role_of(node),
        marks=list(node.own_markers),
        keywords=[wire.text(keyword) for keyword in node.keywords if keyword not in inherited],
        extra_keywords=list(map(wire.text, node.extra_keyword_matches)),
        attributes={},
    )
    if isinstance(node, pytest.Item):
        return described._replace(
            attributes=_attributes(node),
            fingerprint=collection.finder.values_of(node),
            drawn=collection.drawn.get(node),
        )
    report = collection.reports[node]
    if report.skipped and isinstance(report.longrepr, tuple):
        return described._replace(skip=wire.plain(report.longrepr))
    if not report.passed:
        error = wire.text(report.longreprtext)
        return described._replace(error=error, message=wire.plain(crash_message(report)))
    return described._replace(
        attributes={"obj": node.obj} if isinstance(node, pytest.Module | pytest.Class) else {},
        children=[_describe(collection, child) for child in report.result],
    )


def role_of(node: pytest.Item | pytest.Collector) -> Any:
    roles = {
        "function": pytest.Function,
        "item": pytest.Item,
        "module": pytest.Module,
        "class": pytest.Class,
    }
    return next((role for role, kind in roles.items() if isinstance(node, kind)), "collector")


def _attributes(item: pytest.Item) -> dict[str, Any]:
    path, line, domain = item.reportinfo()
    found = {
        "reportinfo": (os.fspath(path), line, wire.text(domain)),
        "user_properties": wire.plain(item.user_properties),
        "callspec": callspec_fields(item),
        "xla_prefork": [*map(tuple, fixtures_of(item))],
    }
    if isinstance(item, pytest.Function):
        names = ("obj", "function", "module", "cls", "originalname", "fixturenames")
        found |= {name: getattr(item, name) for name in names}
    return found
