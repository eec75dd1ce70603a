import pytest

pytest.register_assert_rewrite("tests.harness")


@pytest.fixture
def suite(tmp_path):
    """A directory to write tests into and run pytest in. It must leave no process behind."""
    from tests.harness import Suite

    with Suite(tmp_path) as suite:
        yield suite
