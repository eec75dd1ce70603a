"""A rank's process: decides which calls form a collective, and which can never finish.

Every rank feeds its own matcher the same events in the same order, so all reach the same
conclusions without a coordinator. A rank has at most one call open, which makes a hang exactly
one of two things: a wait for a rank that has left, or a cycle of waits.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._errors import CollectiveError, RankLeft

FINISHED = "finished its test"
_UNEVEN = "Likely cause: an uneven number of batches, or a call under `if rank == 0`."
_READ_ALONE = (
    "Likely cause: a read that not every rank makes. It runs the graph, collectives and all, and\n"
    "on a TPU that hangs. Call torch_xla.sync() on every rank before the read."
)


class Call(NamedTuple):
    """One rank's part in a collective."""

    rank: int
    members: tuple[int, ...]  # sorted
    what: str  # all that the members must agree on
    where: str
    runs: Sequence[str] = ()  # in a graph: the line that first ran it, and any that ran it again
    payload: str = ""  # a file's name, if it has data

    @property
    def name(self) -> str:
        return self.what.partition("(")[0]

    @property
    def is_repeated(self) -> bool:
        return len(self.runs) > 1


class Departure(NamedTuple):
    """A rank will make no more calls in this test."""

    rank: int
    how: str


Match = list[Call] | CollectiveError
Settled = dict[int, Match]


class CollectiveMatcher:
    """Pairs up the calls of all ranks, as they arrive."""

    def __init__(self) -> None:
        self._waiting: dict[int, Call] = {}
        self._gone: dict[int, str] = {}
        self._deadlock = ""

    def apply(self, event: Call | Departure) -> Settled:
        """Return the ranks whose wait this event ends, each with its group's calls or an error."""
        if isinstance(event, Departure):
            self._gone.setdefault(event.rank, event.how)
            self._waiting.pop(event.rank, None)
        elif self._deadlock:
            # Nobody can tell any more which calls were meant for each other.
            return {event.rank: CollectiveError(self._deadlock, says_where=True)}
        else:
            self._waiting[event.rank] = event
        settled = self._deserted()
        if isinstance(event, Call) and not settled:
            settled = self._blocked(event) if self.awaited(event.rank) else self._met(event)
        for rank in settled:
            del self._waiting[rank]
        return settled

    def awaited(self, rank: int) -> list[int]:
        """The ranks that have yet to join this rank's open call."""
        if (call := self._waiting.get(rank)) is None:
            return []
        return [
            member
            for member in call.members
            if member not in self._waiting or self._waiting[member].members != call.members
        ]

    def _met(self, last: Call) -> Settled:
        calls = [self._waiting[member] for member in last.members]
        repeats = {call.is_repeated for call in calls}
        if len(repeats) == 1 and all(call.what == last.what for call in calls):
            return dict.fromkeys(last.members, calls)
        text = f"The ranks disagree on a collective.\n{_listing(calls)}{_hint(calls)}"
        return dict.fromkeys(last.members, CollectiveError(text, says_where=True))

    def _deserted(self) -> Settled:
        settled: Settled = {}
        for rank, call in self._waiting.items() if self._gone else ():
            if gone := [f"rank {m} {self._gone[m]}" for m in call.members if m in self._gone]:
                what = textwrap.shorten(call.what, 45, placeholder=" ...)")  # a model's gradients
                lines = [f"{', '.join(gone)}, but rank {rank} needs it for {what}"]
                lines += (f"  {line}" for line in _sites(call))
                if all(self._gone.get(member, FINISHED) == FINISHED for member in call.members):
                    lines.append(_READ_ALONE if call.is_repeated else _UNEVEN)
                settled[rank] = RankLeft("\n".join(lines), says_where=True)
        return settled

    def _blocked(self, last: Call) -> Settled:
        # Only the newest call can have closed a cycle.
        reached: set[int] = set()
        frontier = [last.rank]
        while frontier:
            found = set(self.awaited(frontier.pop())) - reached
            reached |= found
            frontier += found
        if last.rank not in reached:
            return {}
        self._deadlock = (
            "The ranks disagree on the order or the groups of their collectives, "
            f"and wait for each other.\n{_listing(self._waiting.values(), members=True)}"
            + _hint([*self._waiting.values()])
        )
        return dict.fromkeys(self._waiting, CollectiveError(self._deadlock, says_where=True))


def _hint(calls: Sequence[Call]) -> str:
    if len({call.is_repeated for call in calls}) > 1:
        return f"\n{_READ_ALONE}"
    # The ranks are at different places in the program, as when one has left its loop early.
    return f"\n{_UNEVEN}" if len({(call.name, call.where) for call in calls}) > 1 else ""


def _listing(calls: Iterable[Call], members: bool = False) -> str:
    return "\n".join(
        f"  rank {call.rank}: {call.what}"
        + (f" among ranks {list(call.members)}" if members else "")
        + "".join(f"\n    {line}" for line in _sites(call))
        for call in sorted(calls)
    )


def _sites(call: Call) -> list[str]:
    runs = zip(("run by", "and again by"), call.runs, strict=False)
    return [f"at {call.where}", *(f"{words} {line}" for words, line in runs)]
