"""Collectives between CPU ranks, on the real torch_xla. An import is slow, so there is one run.

The suites are files under `collectives/`. Each test here reads the outcomes of one of them.
"""

import re
import shutil
from pathlib import Path

import pytest

from tests.harness import Suite

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("collectives")]

SUITES = sorted(Path(__file__).with_name("collectives").glob("*.py"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Suite(tmp_path_factory.mktemp("collectives")) as suite:
        for path in SUITES:
            shutil.copy(path, suite.path / f"test_{path.name}")
        yield suite.run("--xla-timeout=120")


@pytest.mark.parametrize("name", ["values", "training", "refusals", "launching"])
def test_suite_passes(run, name):
    names = [c.get("name") for c in run.cases if c.get("classname") == f"test_{name}"]
    assert names, run.output
    assert not {name: run.text(name) for name in names if run.outcomes[name] != "passed"}


def test_a_mismatch_shows_each_ranks_call_and_line(run):
    text = run.text("test_mismatch")
    assert "rank 0: all_reduce(float32[2], reduce=sum, scale=1.0)" in text
    assert 'xm.all_reduce("sum", value)' in text
    assert "rank 1: collective_permute(float32[2], pairs=[(0, 1), (1, 0)])" in text
    assert "test_failures.py:" in text


def test_a_deserter_is_named(run):
    text = run.text("test_deserter")
    assert "rank 1 finished its test, but rank 0 needs it for all_reduce(float32[2]" in text
    assert "test_failures.py:" in text


def test_a_rank_that_waits_in_a_backward_pass_is_released(run):
    assert "the real" + " cause" in run.text("test_failure_during_backward")


def test_starting_is_silent(run):
    assert run.outcomes["test_silence"] == "passed"
    for noise in ("Overriding a previously registered kernel", "Warning only once"):
        assert noise not in run.output + run.text("test_mismatch")


def test_one_step_more_is_said_once_and_briefly(run):
    first, at, cause, *rest = filter(None, run.text("test_one_step_more").splitlines())
    assert first.startswith("rank 1: failed during call: RankLeft: rank 0 finished its test, but")
    assert re.fullmatch(r"  at test_failures.py:\d+: xm.optimizer_step\(.*", at)
    assert "an uneven number of batches, or a call under `if rank == 0`" in cause
    assert rest == ["Passed: rank 0."]


def test_a_secondary_failure_of_an_expected_one_stops_nobody(run):
    text = run.text("test_fails_after_a_peer_was_released")
    assert text.startswith("rank 2: failed during call: KeyError")
