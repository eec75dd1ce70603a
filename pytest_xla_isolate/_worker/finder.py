"""A process that collected for itself: finds the test that the pytest process means."""

from collections.abc import Callable, Iterable

import pytest

from .._config.fingerprints import Fingerprints, family, has_a_list_of_ids, is_named_by_position
from .._config.markers import names_in_file
from .._model import events
from .._model.job import Address, Fingerprint, Run
from .._process.fork_server import Changes, change_environment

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
        self._named: dict[tuple[str, tuple[str, ...]], list[pytest.Item]] = {}
        self._families: dict[object, list[pytest.Item]] = {}
        self._values: dict[pytest.Item, Fingerprint | None] = {}

    def __len__(self) -> int:
        return len(self._values)

    def add(self, items: Iterable[pytest.Item]) -> None:
        """Before any test has run, and changed its parameters."""
        fingerprints = Fingerprints()
        for item in dict.fromkeys(items):
            self._named.setdefault((str(item.path), names_in_file(item)), []).append(item)
            self._families.setdefault(family(item), []).append(item)
            self._values[item] = fingerprints.of(item)

    def values_of(self, item: pytest.Item) -> Fingerprint | None:
        return self._values[item]

    def begin(self, send: Callable[[events.Sent], None], changes: Changes) -> None:
        """Called first in each test process, to give it its variables."""
        change_environment(changes)

    def item_for(
        self, session: pytest.Session, command: Run, send: Callable[[events.Sent], None]
    ) -> pytest.Item | None:
        """None if the command needed no test to be run. Raises NotFound."""
        return self.find(command.test)

    def find(self, address: Address) -> pytest.Item:
        _, path, names, values = address
        found = self._named.get((path, names), [])
        if len(found) != 1:
            raise NotFound(
                f"a new interpreter collected {len(found)} tests named {'::'.join(names)}\n\n"
                + ("\n".join(self.problems) or _SAME_ID)
            )
        return self._with_values(found[0], values) if values else found[0]

    def _with_values(self, named: pytest.Item, wanted: Fingerprint) -> pytest.Item:
        if not (is_named_by_position(named) or has_a_list_of_ids(named)):
            return named  # the id says which case it is, whatever that holds here
        relatives = self._families[family(named)]
        for detail, digest in enumerate(wanted):
            if self._digest(named, detail) == digest:
                return named
            alike = [each for each in relatives if self._digest(each, detail) == digest]
            # Of several, any will do only if their values are exactly the same.
            if alike and len({self._digest(each, 0) for each in alike}) == 1:
                return alike[0]
        if len(relatives) > 1 and is_named_by_position(named):
            raise NotFound(_OTHER_VALUES.format(named.name))
        return named

    def _digest(self, item: pytest.Item, detail: int) -> str | None:
        values = self._values[item]
        return values[detail] if values else None


class InheritedItems(Finder):
    """In a fork of the pytest process, which has its very items."""

    def __init__(self, session: pytest.Session) -> None:
        super().__init__()
        self._items = session.items

    def find(self, address: Address) -> pytest.Item:
        return self._items[address[0]]
