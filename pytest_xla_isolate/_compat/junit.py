"""Any process: the writer of junit XML."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest
from _pytest.junitxml import xml_key


def junit_writer(config: pytest.Config) -> Any:
    """The writer that ``record_testsuite_property`` and ``record_xml_attribute`` call."""
    return config.stash.get(xml_key, None)


@contextlib.contextmanager
def junit_replaced(config: pytest.Config, writer: Any) -> Iterator[None]:
    config.stash[xml_key] = writer
    try:
        yield
    finally:
        del config.stash[xml_key]  # or the junit plugin tries to unregister it


def junit_case(config: pytest.Config, item: pytest.Item) -> Any:
    # Keyed by a structured id where pytest has one.
    key: Any = item.id if hasattr(pytest.TestReport, "id") else item.nodeid
    return junit_writer(config).node_reporter(key)
