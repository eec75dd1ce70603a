"""The pytest process: what a report calls a set of processes."""

import itertools
from collections.abc import Iterable, Sequence


class Names:
    def __init__(self, ranks: Sequence[tuple[int, ...]] | None) -> None:
        """``ranks``: those of each process. None for an isolated test, which needs no name."""
        self._ranks = ranks
        self.count = sum(map(len, ranks)) if ranks else 1

    def __call__(self, processes: Iterable[int]) -> str:
        if self._ranks is None:
            return ""
        return name_ranks(rank for index in processes for rank in self._ranks[index])

    def suffix(self, processes: Iterable[int]) -> str:
        name = self(processes)
        return name and f" ({name})"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2", "rank 0, rank 1" and "ranks 0-5, 7". Users search for "rank N"."""
    ordered = sorted(set(ranks))
    if len(ordered) <= 3:
        return ", ".join(f"rank {rank}" for rank in ordered)
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return "ranks " + ", ".join(spans)
