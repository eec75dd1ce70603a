"""pytest-dependency knows the final verdict of every earlier test, wherever that ran."""

import pytest

from tests.harness import slow

pytestmark = pytest.mark.plugins

SHARED = "--xla-isolate=shared"
FIRST = """
from pytest_dependency import depends
needs = lambda *names, **more: pytest.mark.dependency(depends=names, **more)

@xla_isolated
@pytest.mark.dependency(name="built")
def test_isolated(): pass

@needs("built")
def test_here(): pass

@xla_isolated(scope="module")
@needs("test_here")
def test_shared(): pass

@xla_isolated(scope="module")
@needs("test_shared")
def test_fails(): assert 0

@xla_isolated
@needs()
@pytest.mark.skip
def test_skipped(): pass

@xla_isolated
@pytest.mark.parametrize("name", ["built", "test_fails", "test_skipped", "unknown"])
def test_asks(request, name): depends(request, [name])

@xla_isolated
class TestClass:
    @needs()
    def test_one(self): pass
    @needs("test_one", scope="class")
    def test_two(self): assert 0
"""
SECOND = """
@xla_spawn(2)
@pytest.mark.dependency(depends=["built", "test_a.py::test_here"], scope="session")
def test_session(): pass

@xla_isolated
@pytest.mark.dependency(depends=["built"])
def test_other_module(): pass
"""


@pytest.mark.parametrize(
    "mode", ["--xla-isolate=marked", "--xla-isolate=imports", slow("--xla-start=fresh"), SHARED]
)
def test_across_files_scopes_and_processes(suite, mode):
    suite.write(FIRST, name="test_a")
    suite.write(SECOND, name="test_b")
    passed = ["isolated", "here", "shared", "asks[built]", "one", "session"]
    skipped = ["skipped", "asks[test_fails]", "asks[test_skipped]", "asks[unknown]", "other_module"]
    suite.run("-pdependency", mode).expect(
        **{f"test_{name}": "passed" for name in passed},
        **{f"test_{name}": "skipped" for name in skipped},
        test_fails="failed",
        test_two="failed",
    )


@pytest.mark.parametrize("body", ["segfault()", "atexit.register(os.abort)"])
def test_a_crashed_dependency_has_not_passed(suite, body):
    suite.ini("automark_dependency = true")
    suite.write(f"""
        @xla_isolated
        def test_crashes(): {body}
        @xla_isolated
        @pytest.mark.dependency(depends=["test_crashes"])
        def test_isolated(): pass
        @pytest.mark.dependency(depends=["test_crashes"])
        def test_here(): pass
    """)
    run = suite.run("-pdependency", "--ignore-unknown-dependency")
    run.expect(test_crashes="failed", test_isolated="skipped", test_here="skipped")


def test_the_last_try_counts(suite):
    suite.write("""
        @pytest.mark.dependency
        def test_flaky(request): assert request.node.execution_count > 1
        @pytest.mark.dependency(depends=["test_flaky"])
        def test_next(): pass
    """)
    run = suite.run("-pdependency", "-prerunfailures", "--reruns=1", "--xla-isolate=all")
    run.expect(test_flaky="passed", test_next="passed")
