"""Any process: what the plugin keeps on pytest's ``Config``."""

import pytest

from .._fork_safety import ForkSafety
from .._model.settings import Options

OPTIONS = pytest.StashKey[Options]()
FORK_SAFETY = pytest.StashKey[ForkSafety]()
_TEST_PROCESS = pytest.StashKey[bool]()


def become_a_test_process(config: pytest.Config) -> None:
    """Not by a variable, which a pytest run inside the test would inherit."""
    config.stash[_TEST_PROCESS] = True


def is_a_test_process(config: pytest.Config) -> bool:
    """A fork server counts as one."""
    return _TEST_PROCESS in config.stash


def is_an_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")
