"""The cases of a parametrized function, and how those of two imports go together.

Under an ``env``, nobody can tell a value that was drawn at random from one that the environment
has made. So the environment's own cases run, each in the place of one that pytest collected.
"""

from pathlib import Path
from typing import NamedTuple, TypeAlias

Names: TypeAlias = tuple[str, ...]  # that lead to a test in its file
# The tests that one import has made of one function, in order: each name, and its values' digest.
Cases: TypeAlias = dict[str, str | None]
# Digests of a test's parameters: with the contents of their arrays, and without.
Fingerprint: TypeAlias = tuple[str, str]
# A test's place among those of its function, their number, and its plain parameters, marshalled.
Drawn: TypeAlias = tuple[int, int, bytes]


class Survey(NamedTuple):
    """What the run's own collection has, to hold against those under an ``env``."""

    asked: dict[Path, list[Names]]  # what the run is for in each file. No names mean all of it
    known: set[tuple[Path, Names]]  # selected or not
    running: set[tuple[Path, Names]]
    cases: dict[Path, dict[Names, Cases]]


def paired(listed: Cases, own: Cases) -> dict[str, str]:
    """Map each name that is only among ``listed`` to one that is only among ``own``.

    Those with equal values go together, and the rest by their order. With unequal numbers there
    are no pairs, since a case would be lost or run twice.
    """
    if len(listed) != len(own):
        return {}
    left = {name: digest for name, digest in own.items() if name not in listed}
    by_digest = {digest: name for name, digest in left.items() if digest}
    pairs, rest = {}, []
    for name in (name for name in listed if name not in own):
        if alike := by_digest.pop(listed[name] or "", None):
            pairs[name] = alike
            del left[alike]
        else:
            rest.append(name)
    return pairs | dict(zip(rest, left, strict=True))


def function_of(names: Names) -> Names:
    """A test's names without its parameters."""
    return (*names[:-1], names[-1].partition("[")[0])
