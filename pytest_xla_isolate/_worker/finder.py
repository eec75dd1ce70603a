"""A process that collected for itself: finds the test that the pytest process means."""

import dataclasses
import marshal
import pickle
from collections.abc import Iterable
from typing import Any

import pytest

from .._compat import set_marks
from .._config import state
from .._config.fingerprints import (
    Fingerprints,
    cases_of,
    family,
    has_a_list_of_ids,
    is_named_by_position,
    place,
)
from .._config.markers import names_in_file, original_names
from .._config.variants import renamed
from .._model import listing
from .._model.cases import Cases, Drawn, Fingerprint, Names, function_of, paired
from .._model.job import Run
from .._model.steps import Address

_SAME_ID = "A test's id must be unique, and the same in every interpreter."
_OTHER_VALUES = (
    "a new interpreter has other parameters for {} than were collected\n\n"
    "Its id gives only their position, so the test could have run with another one's. Make the"
    " values the same in every interpreter (no clock, pid or unseeded generator), or name each"
    " with pytest.param(..., id=...)."
)


class NotFound(Exception):
    """This process did not collect exactly the test that it is to run."""


class Finder:
    """The items of this process, by their names and by their parameters."""

    def __init__(self) -> None:
        self.problems: list[str] = []  # of the collection
        self.may_differ = False  # an env, or a number of devices, may rightly change parameters
        self.is_a_rank = False  # which must have the same parameters as the others
        self.cases: dict[str, dict[Names, Cases]] = {}  # by file
        self._named: dict[tuple[str, tuple[str, ...]], list[pytest.Item]] = {}
        self._families: dict[object, list[pytest.Item]] = {}
        self._values: dict[pytest.Item, Fingerprint | None] = {}
        self._marked: set[object] = set()
        self._turns: dict[pytest.Item, dict[int, int]] = {}  # of repeated tests, by job

    def add(self, items: Iterable[pytest.Item]) -> None:
        """Index these items. Call this before any test has run, and could change its parameters."""
        fingerprints = Fingerprints()
        for item in dict.fromkeys(items):
            self._named.setdefault((str(item.path), names_in_file(item)), []).append(item)
            self._families.setdefault(family(item), []).append(item)
            self._values[item] = fingerprints.of(item)
        files: dict[str, list[pytest.Item]] = {}
        for item in self._values:
            files.setdefault(str(item.path), []).append(item)
        for file, own in files.items():
            self.cases[file] = cases_of(own, original_names, self.values_of)

    def note(self, report: pytest.CollectReport) -> None:
        """Keep a collector's error or skip, which may be why a test is not found."""
        if not report.passed:
            self.problems.append(f"Collecting {report.nodeid} {report.outcome}: {report.longrepr}")

    def values_of(self, item: pytest.Item) -> Fingerprint | None:
        return self._values[item]

    def item_for(self, command: Run) -> pytest.Item:
        """The command's item, with what hooks in the pytest process did to it. Raises NotFound."""
        item = self.find(command.test)
        if command.edits is None:
            return item
        if state.imports_alone(item.config):
            return _edited(item, **pickle.loads(command.edits))
        nodes: list[Any] = item.listchain()[::-1]
        for node, edit in zip(nodes, pickle.loads(command.edits), strict=False):
            if edit and node not in self._marked and state.COLLECTED_MARKS in node.stash:
                set_marks(node, _marks(node, edit))
                self._marked.add(node)  # from now on, tests may add their own
        return item

    def find(self, address: Address) -> pytest.Item:
        index, path, names, values, listed = address
        found = self._named.get((path, names), [])
        if len(found) > 1 and all(_is_a_repeat(other, found[0]) for other in found):
            turns = self._turns.setdefault(found[0], {})
            found = [found[turns.setdefault(index, len(turns)) % len(found)]]
        if not found and isinstance(listed, dict) and (item := self._paired(path, names, listed)):
            return item
        drawn = None if isinstance(listed, dict) else listed
        if not found and (
            item := self._by_values(path, names, values) or self._as_drawn(path, names, drawn)
        ):
            return item
        if len(found) != 1:
            raise NotFound(
                f"a new interpreter collected {len(found)} tests named {'::'.join(names)}\n\n"
                + ("\n".join(self.problems) or _SAME_ID)
            )
        try:
            item = self._with_values(found[0], values) if values else found[0]
        except NotFound:
            if item := self._as_drawn(path, names, drawn):
                return item
            raise
        if self.is_a_rank and drawn and values and self._digest(item, 0) != values[0]:
            return _with_drawn_values(item, names[-1], drawn) or item
        return item

    def _paired(self, path: str, names: Names, listed: Cases) -> pytest.Item | None:
        """This environment's own case, in the place of a listed one that it does not have."""
        pairs = paired(listed, self.cases.get(path, {}).get(function_of(names), {}))
        # A list of nprocs or env adds to a name, before its last bracket.
        copied = (name for name in pairs if names[-1].startswith(f"{name[:-1]}-"))
        name = names[-1] if names[-1] in pairs else max(copied, key=len, default=None)
        if name is None:
            return None
        own = pairs[name][:-1] + names[-1].removeprefix(name[:-1])
        found = self._named.get((path, (*names[:-1], own)), [])
        if len(found) != 1 or (item := renamed(found[0], names[-1])) is None:
            return None
        item.add_report_section("setup", "parameters", f"Under its env, this test is {own}.")
        return item

    def _by_place(self, path: str, names: tuple[str, ...]) -> dict[object, pytest.Item]:
        """The parametrized tests of that one's function, in their order."""
        found = {
            place(item): item
            for (file, own), items in self._named.items()
            if (file, function_of(own)) == (path, function_of(names))
            for item in items
            if hasattr(item, "callspec")
        }
        return {key: found[key] for key in sorted(found)}

    def _by_values(
        self, path: str, names: tuple[str, ...], values: Fingerprint | None
    ) -> pytest.Item | None:
        """Find a test by its parameters, where its id shows an address or the order of a set."""
        relatives = self._by_place(path, names).values()
        alike = [item for item in relatives if values and self._digest(item, 0) == values[0]]
        return renamed(alike[0], names[-1]) if len(alike) == 1 else None

    def _as_drawn(
        self, path: str, names: tuple[str, ...], drawn: Drawn | None
    ) -> pytest.Item | None:
        """Give the listed values to the test in that place, where this import has drawn others."""
        in_place = [*self._by_place(path, names).values()]
        if drawn is None or len(in_place) != drawn[1]:
            return None
        return _with_drawn_values(in_place[drawn[0]], names[-1], drawn)

    def _with_values(self, named: pytest.Item, wanted: Fingerprint) -> pytest.Item:
        if self._digest(named, 0) == wanted[0]:
            return named
        by_position = is_named_by_position(named) or has_a_list_of_ids(named)
        is_numbered = any(map(str.isdigit, named.name.partition("[")[2]))
        if self.may_differ and not (by_position or is_numbered):
            return named  # the id says which case it is, whatever that holds here
        relatives = self._families[family(named)]
        # Any id may have been given by position. Then another test has exactly these values.
        for detail, digest in enumerate(wanted if by_position else wanted[:1]):
            if self._digest(named, detail) == digest:
                return named
            alike = [relative for relative in relatives if self._digest(relative, detail) == digest]
            # Of several, any will do only if their values are exactly the same.
            if alike and len({self._digest(relative, 0) for relative in alike}) == 1:
                return alike[0]
        if len(relatives) > 1 and is_named_by_position(named):
            raise NotFound(_OTHER_VALUES.format(named.name))
        return named

    def _digest(self, item: pytest.Item, detail: int) -> str | None:
        values = self._values[item]
        return values[detail] if values else None


class InheritedItems(Finder):
    """The finder in a fork of the pytest process, which has that process's own items."""

    def __init__(self, session: pytest.Session) -> None:
        super().__init__()
        self._items = session.items

    def find(self, address: Address) -> pytest.Item:
        return self._items[address[0]]

    def item_for(self, command: Run) -> pytest.Item:
        return self.find(command.test)


def _is_a_repeat(item: pytest.Item, first: pytest.Item) -> bool:
    """Whether it is the same test, which the command line names more than once."""
    if not (isinstance(item, pytest.Function) and isinstance(first, pytest.Function)):
        return False
    is_parametrized = hasattr(item, "callspec") and hasattr(first, "callspec")
    return item.function is first.function and (not is_parametrized or place(item) == place(first))


def _with_drawn_values(item: pytest.Item, name: str, drawn: Drawn) -> pytest.Item | None:
    if (copy := renamed(item, name)) is not None:
        params = vars(item)["callspec"].params | marshal.loads(drawn[2])
        vars(copy)["callspec"] = dataclasses.replace(vars(item)["callspec"], params=params)
    return copy


def marks_of(item: pytest.Item) -> bytes:
    """What hooks have made of the marks of a real item, and of its parents from the nearest."""
    edits: list[listing.Edit | None] = []
    for node in reversed(item.listchain()):
        if (collected := node.stash.get(state.COLLECTED_MARKS, None)) is None:
            edits.append(None)  # a hook has made it
            continue
        keys = {id(mark): key for key, mark in listing.by_name(collected).items()}
        marks = [keys.get(id(mark)) or listing.AddedMark.of(mark) for mark in node.own_markers]
        edits.append(listing.Edit([*listing.by_name(collected)], marks))
    return pickle.dumps(edits)


def _marks(node: pytest.Item | pytest.Collector, edit: listing.Edit) -> list[pytest.Mark]:
    """The node's marks as the pytest process has them. Hooks here saw only one file."""
    collected = node.stash[state.COLLECTED_MARKS]
    added_here = [mark for mark in node.own_markers if id(mark) not in map(id, collected)]
    marks = []
    for mark in edit.applied_to(listing.by_name(collected)):
        if not isinstance(mark, listing.AddedMark):
            marks.append(mark)
        elif alike := [n for n, own in enumerate(added_here) if listing.AddedMark.of(own) == mark]:
            marks.append(added_here.pop(alike[0]))  # it holds this process's own objects
        else:
            try:
                marks.append(pickle.loads(mark.pickled or b""))
            except Exception:
                raise NotFound(
                    f"the mark {mark.name}, which a hook added, cannot reach a new interpreter\n\n"
                    "It cannot be pickled, and the hook does not add it for this file alone."
                ) from None
    return marks


def _edited(
    item: pytest.Item,
    name: str,
    marks: listing.Edit,
    fixturenames: listing.Edit,
    user_properties: list[tuple[str, object]],
) -> pytest.Item:
    own = marks.applied_to(listing.by_name(item.own_markers))
    fixtures = fixturenames.applied_to({name: name for name in getattr(item, "fixturenames", ())})
    if name != item.name:
        item = renamed(item, name) or item
    item.own_markers[:] = own
    item.keywords.update({mark.name: mark for mark in own})
    item.user_properties = user_properties
    if fixtures or hasattr(item, "fixturenames"):
        vars(item)["fixturenames"] = fixtures
    return item
