"""A test's process, and the workers of its own ``xmp.spawn``: runs each rank's function.

A launcher passes on only one rank's exception. If that is ``sys.exit(0)`` or a skip, the test looks
fine although another rank has failed, or was stopped halfway. So those two are returned as results,
and raised again once every rank has ended without an error.
"""

import unittest
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from . import lost_errors

__tracebackhide__ = True

Check = Callable[[BaseException | None], BaseException | None]  # gives the error to report


class _EndedEarly(NamedTuple):
    """The result of a rank that has exited with 0, or has skipped."""

    how: BaseException


def run(work: Callable[[], Any], device: str | None, checks: Iterable[Check] = ()) -> Any:
    """Run one rank. ``device`` is its own, or None if the process has no other rank."""
    lost_errors.watch()
    result, error = None, None
    try:
        result = work()
    except BaseException as raised:
        is_a_clean_exit = isinstance(raised, SystemExit) and raised.code in (None, 0)
        if is_a_clean_exit or isinstance(raised, unittest.SkipTest):
            result = _EndedEarly(raised)
        else:
            error = raised
    error = lost_errors.collect_closures(device, error)
    for check in checks:
        error = check(error)
    if (error := lost_errors.collect(error, of_all_threads=device is None)) is not None:
        raise error
    return result


def finish(results: dict[int, Any]) -> dict[int, Any]:
    """Return what ``run`` gave for each rank, or raise a rank's skip, or else a rank's exit."""
    if endings := [result.how for result in results.values() if isinstance(result, _EndedEarly)]:
        raise min(endings, key=lambda ending: isinstance(ending, SystemExit))
    return results
