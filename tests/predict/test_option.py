"""What ``--xla-predict`` does before any framework is involved."""

import pytest

from pytest_xla_isolate._config.values import some_of
from pytest_xla_isolate._predict.summary import Summary

BOTH = ("precision", "lowering")


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("all", BOTH),
        ("lowering, precision", BOTH),
        ("lowering precision", BOTH),
        (["precision", "lowering"], BOTH),
        (" Precision,", ("precision",)),
        ("lowering,lowering  # for now", ("lowering",)),
        ("none", ()),
    ],
)
def test_values(value, names):
    assert some_of(*BOTH)(value) == names


@pytest.mark.parametrize("value", ["", " ,", "precison", "precision,memory", "precision+lowering"])
def test_bad_values(value):
    with pytest.raises(ValueError, match="expected one of precision, lowering, all, none"):
        some_of(*BOTH)(value)


def test_an_unset_variable_does_not_switch_it_off(suite):
    run = suite.run("--xla-predict=")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert "--xla-predict='': expected one of" in run.output


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n1")])
def test_a_run_that_isolates_nothing_fails(suite, arguments):
    suite.write("def test_it(): pass")
    run = suite.run("--xla-predict=all", *arguments)
    assert (run.outcomes["test_it"], run.code) == ("passed", 1), run.output
    assert "--xla-predict has checked nothing" in run.output


def test_the_summary_says_what_was_left_out(suite):
    suite.ini("xla_predict = all")
    suite.write(
        """
        @xla_isolated
        def test_isolated(): pass

        def test_plain(): pass
        """
    )
    output = suite.run().expect(test_isolated="passed", test_plain="passed").output
    assert "predicted no precision: no test that finished had imported jax or torch_xla" in output
    assert "predicted no lowering: no test that finished had imported jax\n" in output
    assert "predicted nothing for tests that are not isolated: 1" in output


def teardown_report():
    return pytest.TestReport("test_it", ("", 0, ""), {}, "passed", None, "teardown")


def test_on_a_tpu_it_only_says_so():
    summary = Summary(BOTH, on_a_tpu=True)
    summary.pytest_runtest_logreport(teardown_report())
    assert list(summary.lines()) == [("--xla-predict does nothing on a real TPU", False)]
    assert summary.problem() is None


def test_a_late_error_is_not_a_test_that_was_left_out():
    summary, own = Summary(BOTH, on_a_tpu=False), teardown_report()
    own.user_properties.append(("xla_host", "CPU"))
    for report in own, teardown_report():
        summary.pytest_runtest_logreport(report)
    assert not [line for line, _ in summary.lines() if "not isolated" in line]
