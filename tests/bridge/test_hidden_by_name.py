"""Tests that an import did not define are found, whatever name their marker goes by."""

import re

import pytest

COUNT = 'COUNT = int(os.environ.get("JAX_NUM_CPU_DEVICES", 1))'


def named(run):
    return {*re.findall(r"^  test_\w+.py::(\S+)$", run.text("run"), re.M)}


@pytest.mark.parametrize("mode", ["marked", "imports", "shared"])
def test_a_marker_or_a_value_from_another_module(suite, mode):
    suite.write(
        """
        with_a, with_b, with_c = (xla_isolated(env={name: "1"}) for name in "ABC")
        two, isolated, ENV = xla_isolated(devices=2), xla_isolated, dict(D="1")
        """,
        name="marks",
    )
    (suite.path / "test_it.py").write_text(f"""
import os, marks
from marks import ENV, isolated, two, with_a as a
{COUNT}
def test_plain(): pass
@a
def test_deselected(): pass
if "A" in os.environ:
    @a
    def test_a(): pass
if "B" in os.environ:
    @marks.with_b
    class TestB:
        def test_b(self): pass
if "D" in os.environ:
    @isolated(env=ENV)
    def test_d(): pass
if False:
    @isolated(env=ENV)
    def test_never_defined(): pass
if COUNT == 2:
    @two
    def test_two(): pass
""")
    (suite.path / "test_skipped.py").write_text("""
import os, pytest
from marks import with_c
if "C" not in os.environ: pytest.skip("needs C", allow_module_level=True)
@with_c
def test_c(): pass
""")
    run = suite.run(f"--xla-isolate={mode}", "-k", "not deselected")
    ran = {name for name, how in run.outcomes.items() if how == "passed"} - {"test_plain"}
    assert ran == ({"test_two"} if mode == "shared" else set()), run.output
    assert named(run) == {"test_a", "TestB::test_b", "test_c", "test_d", "test_two"} - ran
    assert "test_never_defined" not in run.output


def test_tests_whose_names_do_not_begin_with_test(suite):
    suite.ini("python_classes = *Checks\npython_functions = test check_")
    suite.write("""
        class ModelTest(unittest.TestCase):
            def test_plain(self): pass
            @xla_isolated(env={"A": "1"})
            def test_deselected(self): pass
            if "A" in os.environ:
                @xla_isolated(env={"A": "1"})
                def test_a(self): pass
        class LayerChecks:
            if "B" in os.environ:
                @xla_isolated(env=dict.fromkeys("B", "1"))
                def check_b(self): pass
    """)
    run = suite.run("-k", "not deselected")
    assert named(run) == {"ModelTest::test_a"}, run.output
    assert "LayerChecks::check_b could not be collected" in run.text("run")


@pytest.mark.parametrize("marker", ["with_a.with_args()", "bare.with_args(env={'A': '1'})"])
def test_a_marker_that_is_called_through_with_args(suite, marker):
    suite.write("bare, with_a = xla_isolated, xla_isolated(env={'A': '1'})", name="marks")
    (suite.path / "test_it.py").write_text(f"""
import os, marks
def test_plain(): pass
if "A" in os.environ:
    @marks.{marker}
    def test_a(): pass
""")
    assert named(suite.run()) == {"test_a"}


@pytest.mark.parametrize("mode", ["marked", "imports", "shared"])
def test_tests_that_need_at_least_their_devices(suite, mode):
    suite.write(
        COUNT,
        """
        @xla_isolated(devices=2)
        def test_sibling(): pass
        if COUNT >= 2:
            @xla_isolated(devices=2)
            def test_two(): pass
        if COUNT >= 4:
            @xla_isolated(devices=4, env={"A": "1"})
            def test_four(): pass
        """,
    )
    run = suite.run(f"--xla-isolate={mode}")
    ran = {name for name, how in run.outcomes.items() if how == "passed"} - {"test_sibling"}
    assert ran == ({"test_four"} if mode == "shared" else set()), run.output
    assert named(run) == {"test_two", "test_four"} - ran, run.output


@pytest.mark.parametrize(
    ("mark", "rule"),
    [
        ("pytestmark = pytest.mark.xla_isolated(env={'A': '1'})", "match = 'test_other.py'"),
        ("", "match = 'test_it.py'\nenv = { A = '1' }"),
        ("", "marks = 'special'\nenv = { A = '1' }"),
    ],
    ids=["marker", "rule", "rule by marks"],
)
def test_one_that_inherits_its_env_while_the_other_tests_are_deselected(suite, mark, rule):
    suite.ini("markers = special")
    (suite.path / "rules.toml").write_text(f"[[rule]]\n{rule}\ntimeout = 100")
    (suite.path / "test_it.py").write_text(f"""
import os, pytest
{mark}
@pytest.mark.special
def test_deselected(): pass
if "A" in os.environ:
    @pytest.mark.special
    def test_a(): pass
""")
    suite.write("def test_other(): pass", name="test_other")
    run = suite.run("-k", "not deselected", "--xla-rules=rules.toml")
    assert (run.code, named(run)) == (1, {"test_a"}), run.output


def test_an_env_that_no_hidden_test_can_have_stays_deselected(suite):
    suite.write("""
        if "A" in os.environ: import absent
        @xla_isolated(env={"A": "1"})
        def test_deselected(): pass
        def test_plain(): pass
        if sys.platform == "win32":
            def test_windows(): pass
    """)
    suite.run("-k", "not deselected").expect(test_plain="passed")


def test_a_listed_case_that_another_import_does_not_draw_still_runs(suite):
    suite.write("""
        @xla_isolated(fresh=True)
        @pytest.mark.parametrize("x", [os.urandom(4).hex()])
        def test_it(x): note("ran", x)
    """)
    run = suite.run("--xla-isolate=imports")
    run.expect(**{f"test_it[{x}]": "passed" for x in suite.notes("ran")})
