"""The pytest process, or xdist's controller: the facts of all tests so far.

It learns everything from reports, which are all that a controller sees.
"""

from .facts import Facts


class Tally:
    def __init__(self) -> None:
        self.hangs = 0
        self.hosts: dict[str, None] = {}
        self.notes: dict[str, None] = {}
        self.remarkable: dict[str, Facts] = {}
        self._ran: set[str] = set()

    def add(self, nodeid: str, facts: Facts) -> None:
        self.hangs += facts.hung
        self.notes.update(dict.fromkeys(facts.notes))
        if facts.host:
            self.hosts[facts.host] = None
        # Only a test's last attempt counts.
        self._ran.discard(nodeid)
        self.remarkable.pop(nodeid, None)
        if facts.ran:
            self._ran.add(nodeid)
        if facts.idle or facts.doubt or facts.skip is not None or facts.lost_module is not None:
            self.remarkable[nodeid] = facts

    @property
    def ran(self) -> int:
        return len(self._ran)

    def describe_ran(self) -> str:
        return f"{self.ran} isolated test{'s' * (self.ran != 1)} ran"
