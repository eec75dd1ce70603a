"""A test whose process has imported its file again is still the test that was collected."""

import os
import sys

import pytest


@pytest.mark.parametrize("mode", ["marked", "imports"])
def test_ranks_get_the_same_parameters_from_a_set(suite, mode):
    suite.write("""
        NAMES = {"alpha", "beta", "gamma", "delta"}
        class Shape:
            def __init__(self, size): self.size = size
        pytestmark = xla_spawn(2)
        @pytest.mark.parametrize("v", [pytest.param(v, id=i) for i, v in zip("abcd", NAMES)])
        def test_lettered(v): note("lettered", v)
        @xla_spawn(2, env={"A": "1"})
        @pytest.mark.parametrize("v", NAMES, ids=lambda v: "same")
        def test_numbered(v): note("numbered", v)
        @pytest.mark.parametrize("v", [frozenset(NAMES), Shape(1), Shape(2)], ids=repr)
        def test_shown(v): note("shown", getattr(v, "size", 0))
    """)
    run = suite.run(f"--xla-isolate={mode}", PYTHONHASHSEED=None)
    assert run.code == 0, run.output
    for topic in ("lettered", "numbered"):
        seen = suite.notes(topic)
        assert seen[::2] == seen[1::2]
        assert len(set(seen)) == 4
    assert suite.notes("shown") == [*"001122"]


def test_a_named_parameter_may_follow_the_env(suite):
    suite.write("""
        @xla_isolated(env={"LEVEL": "high"})
        @pytest.mark.parametrize("level", [
            pytest.param(os.environ.get("LEVEL", "low"), id="given"), pytest.param("low", id="low")
        ])
        def test_it(level): note("level", level)
    """)
    assert suite.run().code == 0
    assert suite.notes("level") == ["high", "low"]


def test_the_programs_that_a_test_starts_have_hash_seeds_of_their_own(suite):
    suite.write("""
        @xla_isolated(env={"A": "1"})
        def test_it():
            command = [sys.executable, "-Sc", "print(hash('a'))"]
            assert subprocess.check_output(command) != subprocess.check_output(command)
    """)
    suite.run(PYTHONHASHSEED=None).expect(test_it="passed")


def test_an_installed_plugin_that_a_conftest_names_is_not_imported_ahead(suite):
    (libraries := suite.path / "site-packages").mkdir()
    (libraries / "checks.py").write_text("def check(value): assert value == 2")
    suite.write("pytest_plugins = ['checks']", name="conftest")
    suite.write("""
        import checks
        @xla_spawn(4)
        def test_it():
            with pytest.raises(AssertionError, match="1 == 2"): checks.check(1)
    """)
    path = os.pathsep.join([str(libraries), *sys.path])
    suite.run("-Werror", PYTHONPATH=path).expect(test_it="passed")


@pytest.mark.parametrize("mode", ["marked", "imports"])
def test_ranks_get_the_same_parameters_from_a_draw(suite, mode):
    suite.write("""
        from random import random
        pytestmark = xla_spawn(2)
        @pytest.mark.parametrize("v", [pytest.param(random(), id="drawn")])
        def test_named(v): note("v", v)
        @pytest.mark.parametrize("v", [(random(), 1)])
        def test_alone(v): note("v", v)
    """)
    assert suite.run(f"--xla-isolate={mode}").code == 0
    assert len(seen := suite.notes("v")) == 4
    assert seen[::2] == seen[1::2]


@pytest.mark.parametrize("library", ["", "import gc; gc.set_threshold(1234)"])
def test_garbage_is_collected_as_usual_after_a_library_was_imported_ahead(suite, library):
    (libraries := suite.path / "site-packages").mkdir()
    (libraries / "heavy.py").write_text(library)
    suite.write("""
        import gc, heavy
        @xla_spawn(4)
        def test_ranks(): note("threshold", gc.get_threshold()[0])
        def test_plain(): note("threshold", gc.get_threshold()[0])
    """)
    path = os.pathsep.join([str(libraries), *sys.path])
    suite.run(PYTHONPATH=path).expect(test_ranks="passed", test_plain="passed")
    *ranks, plain = suite.notes("threshold")
    assert ranks == [plain] * 4
