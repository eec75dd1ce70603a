"""The process that collects: whether a mark is known to skip a test, which then needs no device."""

import pytest

from .._compat import module_of, reason_to_skip
from .._model.job import Skip
from .._model.libraries import is_installed

_NOT_THE_SUITES = ("_pytest", __name__.partition(".")[0])


def settled_skip(item: pytest.Item) -> Skip | None:
    reason = reason_to_skip(item)
    return None if reason is None else Skip(reason, _is_watched(item))


def _is_watched(item: pytest.Item) -> bool:
    """Whether a hook of the suite's own takes part in a skipped test's phases."""
    for phase in ("setup", "teardown", "makereport"):
        for hook in getattr(item.ihook, f"pytest_runtest_{phase}").get_hookimpls():
            package = module_of(hook.plugin).partition(".")[0]
            file = getattr(getattr(hook.function, "__code__", None), "co_filename", "")
            if package not in _NOT_THE_SUITES and not is_installed(file):
                return True
    return False
