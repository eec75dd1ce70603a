"""The counts of what makes XLA slow."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Costs(NamedTuple):
    """The counts of one process. None means that the framework cannot measure that count."""

    compiles: int | None = 0
    graphs: int | None = 0
    transfers: int | None = 0
    fallbacks: int | None = 0
    traces: int | None = 0

    def since(self, earlier: "Costs") -> "Costs":
        return _each([self, earlier], lambda pair: pair[0] - pair[1])

    def above(self, limits: "Costs") -> list[str]:
        """The names of the counts that exceed their limit, or that have one and are unknown."""
        pairs = zip(self._fields, self, limits, strict=True)
        return [name for name, n, most in pairs if most is not None and (n is None or n > most)]

    @staticmethod
    def total(parts: "Iterable[Costs]") -> "Costs":
        return _each([Costs(), *parts], sum)

    @staticmethod
    def highest(parts: "Iterable[Costs]") -> "Costs":
        return _each([Costs(), *parts], max)


UNKNOWN = Costs(None, None, None, None, None)


def _each(parts: list[Costs], function: Callable[[list[int]], int]) -> Costs:
    if len(parts) == 1:
        return parts[0]
    columns: Iterable[Any] = zip(*parts, strict=True)
    return Costs(*[None if None in column else function(column) for column in columns])


def counted(number: int, name: str) -> str:
    """Write a count with its name, which is a field of ``Costs``: "1 compile", "2 compiles"."""
    return f"{number} {name.removesuffix('s') if number == 1 else name}"
