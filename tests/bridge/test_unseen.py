"""Tests and parameters that differ under their env: they run, or the run fails and names them."""

import re

import pytest

IMPORTS = "--xla-isolate=imports"
MODES = pytest.mark.parametrize("mode", ["--xla-isolate=marked", IMPORTS])
MARKER = "xla_isolated(env={'A': '1'})"


def parametrized(here, there, marker=MARKER):
    return f"""
        @{marker}
        @pytest.mark.parametrize("x", {there} if "A" in os.environ else {here})
        def test_it(x):
            note("ran", x)
            assert x != "bad"
    """


def unseen(run):
    assert run.code == 1, run.output
    return re.findall(r"^  test_it.py::(\S+)$", run.output.partition("never collected:")[2], re.M)


@MODES
def test_each_case_of_the_env_runs_once_and_shared_ids_keep_their_own(suite, mode):
    suite.write(parametrized(["a", "b", "c"], ["b", "bad", "good"]))
    run = suite.run(mode)
    run.expect(**{"test_it[a]": "failed", "test_it[b]": "passed", "test_it[c]": "passed"})
    assert suite.notes("ran") == ["bad", "b", "good"]
    assert "Under its env, this test is test_it[bad]." in run.output
    assert unseen(run) == []


@MODES
def test_random_parameters_under_a_list_of_envs(suite, mode):
    drawn = "[os.urandom(8).hex(), os.urandom(8).hex()]"
    suite.write(parametrized(drawn, drawn, "xla_isolated(env=[{'A': '1'}, {'A': '2'}])"))
    run = suite.run(mode)
    assert (run.code, [*run.outcomes.values()]) == (0, ["passed"] * 4), run.output
    assert len(set(suite.notes("ran"))) == 4


@pytest.mark.parametrize(
    ("there", "options", "named"),
    [
        (["a", "b", "bad"], [], "test_it[bad]"),
        (["a", "b", "bad"], ["test_it.py::test_it"], "test_it[bad]"),
        (["a", "b", "bad"], ["--lf"], "test_it[bad]"),
        (["a", "bad"], ["--deselect=test_it.py::test_it[b]"], "test_it[bad]"),
    ],
)
def test_a_case_that_no_test_runs_is_named(suite, there, options, named):
    suite.write(parametrized(["a", "b"], there))
    assert unseen(suite.run(*options)) == [named]


def test_cases_whose_order_differs_between_processes_are_named(suite):
    there = "['bad', 'good'][:: 1 if os.path.exists('second') else -1]"
    marker = "xla_isolated(env={'A': '1'}, fresh=True)"
    suite.write(
        parametrized(["a", "b"], there, marker), "if 'A' in os.environ: Path('second').touch()"
    )
    assert "test_it[bad]" in unseen(suite.run())
    assert suite.notes("ran") == ["good", "good"]


HIDDEN = f"""
    def test_plain(): assert not os.path.exists("broken")
    class TestIt:
        def test_seen(self): pass
        if "A" in os.environ:
            @{MARKER}
            def test_method(self): pass
    if "A" in os.environ:
        @{MARKER}
        def test_hidden(): pass
"""


@MODES
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("", ["TestIt::test_method", "test_hidden"]),
        ("--lf", ["TestIt::test_method", "test_hidden"]),
        ("-k hidden", ["test_hidden"]),
        ("test_it.py::TestIt", ["TestIt::test_method"]),
    ],
)
def test_a_marker_on_the_hidden_test_alone(suite, mode, options, named):
    suite.write(HIDDEN)
    assert unseen(suite.run(mode, *options.split())) == named


@MODES
def test_what_the_run_does_not_ask_for_is_not_missed(suite, mode):
    suite.write(HIDDEN)
    (suite.path / "broken").touch()
    suite.run(mode, "test_it.py::test_plain").expect(test_plain="failed")
    (suite.path / "broken").unlink()
    assert suite.run(mode, "--lf").expect(test_plain="passed").code == 0
    assert suite.run(mode, "test_it.py::TestIt::test_seen").code == 0


@MODES
def test_a_class_that_cannot_be_collected_under_its_env(suite, mode):
    suite.write(f"""
        @{MARKER}
        def test_seen(): pass
        if "A" in os.environ:
            class TestHidden:
                @{MARKER}
                @pytest.mark.parametrize("misspelt", [1])
                def test_it(self): pass
    """)
    run = suite.run(mode)
    run.expect(test_seen="passed", run="failed")
    assert "test_it.py::TestHidden could not be collected" in run.output
    assert "misspelt" in run.output
    suite.run(mode, "test_it.py::test_seen").expect(test_seen="passed")
