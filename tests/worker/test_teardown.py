"""An xfail mark does not hide an error in a teardown that other tests have a share in."""

import pytest

MODES = pytest.mark.parametrize("mode", ["marked", "imports"])


@MODES
@pytest.mark.parametrize("node", ["Class", "Module", "Session"])
def test_an_earlier_tests_finalizer(suite, mode, node):
    suite.write(f"""
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture
        def own(): yield; raise KeyError
        class TestAll:
            def test_adds(self, request):
                request.node.getparent(pytest.{node}).addfinalizer(lambda: [][0])
            @pytest.mark.xfail
            def test_between(self, own): assert False
            @pytest.mark.xfail
            def test_last(self, own): assert False
    """)
    run = suite.run(f"--xla-isolate={mode}")
    run.expect(test_adds="passed", test_between="xfailed", test_last="error")
    assert "IndexError" in run.text("test_last")


@MODES
@pytest.mark.parametrize("scope", ["function", "class", "module"])
def test_only_the_last_test_excuses_what_it_has_set_up(suite, mode, scope):
    suite.write(f"""
        pytestmark = xla_isolated(scope="{scope}")
        @pytest.fixture(scope="class")
        def wide(): yield; raise OSError
        class TestFirst:
            @pytest.mark.xfail
            def test_first(self, wide): assert False
            def test_second(self): pass
        class TestLast:
            def test_third(self): pass
            @pytest.mark.xfail
            def test_last(self, wide): assert False
    """)
    plain = {"test_first": "xfailed", "test_second": "error"}
    alone = {"test_first": "error", "test_second": "passed"}
    suite.run(f"--xla-isolate={mode}").expect(
        **(alone if scope == "function" else plain), test_third="passed", test_last="xfailed"
    )
