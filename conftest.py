import pytest

pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def suite(tmp_path):
    """A directory to write tests into and run pytest in. It must leave no process behind."""
    from tests.harness import Suite

    with Suite(tmp_path) as suite:
        yield suite
