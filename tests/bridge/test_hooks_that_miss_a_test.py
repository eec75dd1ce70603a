"""A hook or a cleanup that would fail a run of plain pytest also fails an isolated one."""

import sys

import pytest

MODES = pytest.mark.parametrize("mode", ["--xla-isolate=marked", "--xla-isolate=shared"])


@MODES
def test_a_cleanup_sees_what_the_tests_have_left(suite, mode):
    suite.write(
        """
        leaked = []
        def check(): assert not leaked, f"leaked: {leaked}"
        def pytest_configure(config): config.add_cleanup(check)
        @pytest.fixture
        def leak(): leaked.append("a handle")
        """,
        name="conftest",
    )
    suite.write("@xla_isolated\ndef test_it(leak): pass\n@xla_isolated\ndef test_other(): pass")
    run = suite.run(mode)
    assert run.code == 1, run.output
    assert "leaked: ['a handle']" in run.output


@MODES
def test_a_cleanup_that_a_test_adds_runs_in_its_process(suite, mode):
    suite.write("""
        pytestmark = xla_isolated
        def test_good(pytestconfig):
            for n in (1, 2):
                pytestconfig.add_cleanup(lambda n=n: note("cleaned", n))
        def test_bad(pytestconfig): pytestconfig.add_cleanup(lambda: 1 / 0)
    """)
    run = suite.run(mode).expect(test_good="passed", test_bad="failed")
    assert "ZeroDivisionError" in run.text("test_bad")
    assert suite.notes("cleaned") == ["2", "1"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
@pytest.mark.parametrize("use", ["kind(item.cls) is type", "type(item.instance) is object"])
def test_the_type_of_a_stand_in_is_refused_in_any_function(suite, use):
    suite.write(
        f"""
        def kind(value): return type(value)
        def pytest_collection_modifyitems(items):
            assert kind(items[0].cls.__name__) is str
            items[:] = [item for item in items if {use} or item.name == "test_good"]
        """,
        name="conftest",
    )
    suite.write("""
        class TestIt:
            def test_good(self): pass
            def test_bad(self): assert False
    """)
    run = suite.run("--xla-isolate=imports")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert "cannot take the type of <" in run.output
