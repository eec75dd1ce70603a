"""The search for the fewest earlier tests after which a test fails.

Each trial costs a process, and the time of its tests. Nearly always one test is to blame, so that
is tried first: halving finds it, and runs each test about once. Only then are sets looked for.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

MOST_TRIALS = 60

Tests = tuple[int, ...]  # indices among the earlier tests, in their order


class Culprits(NamedTuple):
    """The earlier tests after which the test was seen to fail. With none, it fails alone."""

    tests: Tests
    is_minimal: bool = True  # or the trials ran out


class _OutOfTrials(Exception):
    """The search has to make do with what it has seen."""


def find_culprits(count: int, fails_after: Callable[[Tests], bool]) -> Culprits | None:
    """Search ``count`` earlier tests. Return None if the test passes even after all of them."""
    seen: dict[Tests, bool] = {}

    def fails(tests: Tests) -> bool:
        if tests not in seen:
            if len(seen) >= MOST_TRIALS:
                raise _OutOfTrials
            seen[tests] = fails_after(tests)
        return seen[tests]

    is_minimal = False
    with contextlib.suppress(_OutOfTrials):
        _search(tuple(range(count)), fails)
        is_minimal = True
    fewest = min((tests for tests in seen if seen[tests]), key=len, default=None)
    return None if fewest is None else Culprits(fewest, is_minimal)


def _search(tests: Tests, fails: Callable[[Tests], bool]) -> None:
    if fails(()):
        return
    suspects = tests
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if fails(first) else second
    if fails(suspects):
        return
    # Where several tests do it together, fewer of the others may do it too.
    while fails(tests) and len(needed := _needed(tests, fails)) > 1:
        tests = tuple(test for test in tests if test not in needed)


def _needed(tests: Tests, fails: Callable[[Tests], bool]) -> Tests:
    """Reduce ``tests``, after which the test fails, to those that the failure needs.

    The last test of the shortest failing prefix is always needed. The search repeats before it.
    """
    needed: Tests = ()
    while not fails(needed):
        too_few, enough = 0, len(tests)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if fails(tests[:middle] + needed):
                enough = middle
            else:
                too_few = middle
        tests, needed = tests[: enough - 1], (tests[enough - 1], *needed)
    return needed
