"""Any process: which kind of process this is."""

import pytest

_TEST_PROCESS = pytest.StashKey[bool]()


def become_a_test_process(config: pytest.Config) -> None:
    """Not by a variable, which a pytest run inside the test would inherit."""
    config.stash[_TEST_PROCESS] = True


def is_a_test_process(config: pytest.Config) -> bool:
    """A template counts as one."""
    return _TEST_PROCESS in config.stash


def is_an_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def names_in_file(item: pytest.Item) -> tuple[str, ...]:
    """Unlike the node id, these do not depend on the command line's paths."""
    containers = pytest.Session | pytest.Directory | pytest.File
    return tuple(str(node.name) for node in item.listchain() if not isinstance(node, containers))
