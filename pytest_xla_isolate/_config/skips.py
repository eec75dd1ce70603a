"""The process that collects: whether a mark is known to skip a test, which then needs no device."""

import pytest

from .._compat import module_of, reason_to_skip
from .._model.job import Skip
from . import state

# These packages have hooks in a test's phases, but none that changes or records a skip.
_INDIFFERENT = (
    "_pytest",
    __name__.partition(".")[0],
    "_hypothesis_pytestplugin",
    "pytest_benchmark",
    "pytest_cov",
    "pytest_forked",
    "pytest_randomly",
    "pytest_rerunfailures",
    "pytest_timeout",
)


def settled_skip(item: pytest.Item) -> Skip | None:
    reason = reason_to_skip(item)
    return None if reason is None else Skip(reason, _is_watched(item))


def _is_watched(item: pytest.Item) -> bool:
    """Whether some plugin or conftest.py would miss the skipped test, if it got no process."""
    names = ["setup", "teardown", "makereport"]
    if item.config.stash[state.OPTIONS].isolate == "shared":
        names.append("protocol")  # in other modes, the pytest process calls its wrappers
    return any(
        module_of(hook.plugin).partition(".")[0] not in _INDIFFERENT
        for name in names
        for hook in getattr(item.ihook, f"pytest_runtest_{name}").get_hookimpls()
    )
