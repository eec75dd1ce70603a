"""A test's process: the fixtures that tell a test where it runs."""

import threading
from typing import Any

import pytest

from .. import _frameworks
from .._config import state
from .._frameworks.base import RankRuntime

RUNTIME = pytest.StashKey[RankRuntime]()
# Has a `rank` in each thread, where a process drives two devices.
THREAD = threading.local()


@pytest.fixture(scope="session")
def xla_rank(pytestconfig: pytest.Config) -> int:
    """This rank's number: 0 under xla_isolated."""
    runtime = pytestconfig.stash.get(RUNTIME, None)
    return getattr(THREAD, "rank", runtime.ranks[0] if runtime else 0)


@pytest.fixture(scope="session")
def xla_world_size(pytestconfig: pytest.Config) -> int:
    """The number of ranks: 1 under xla_isolated."""
    runtime = pytestconfig.stash.get(RUNTIME, None)
    return runtime.size if runtime else 1


@pytest.fixture(scope="session")
def xla_device(request: pytest.FixtureRequest) -> Any:
    """This rank's device. Only for isolated tests."""
    config = request.config
    if not state.is_a_test_process(config) and config.stash[state.OPTIONS].isolate != "off":
        pytest.fail(
            "xla_device is only for isolated tests: here it would give the device to the pytest"
            " process for the rest of the run. Mark the test with @xla_isolated.",
            pytrace=False,
        )
    runtime = config.stash.get(RUNTIME, None)
    return _frameworks.of_the_device(runtime.placement.framework if runtime else None).device()
