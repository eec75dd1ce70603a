"""The soak's short form, and proof that its audits notice what they look for."""

import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import until

from . import audit, plans


def soak(*options):
    command = [sys.executable, "-m", "tests.soak", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_short_soak():
    output = soak("--faults=50", "--size=8", "--seed=962")
    assert all(f"{word} " in output for word in [*plans.FEATURES, "pytest killed"])


@pytest.mark.parametrize(
    ("framework", "seed"),
    [
        pytest.param("torch_xla", 18, marks=pytest.mark.xla),  # with imports
        pytest.param("jax", 260, marks=pytest.mark.jax),  # with shared
    ],
)
def test_a_round_with_a_framework(framework, seed):
    assert "graph " in soak("--faults=6", "--size=24", f"--seed={seed}", f"--framework={framework}")


def test_the_seed_fixes_the_suites():
    assert list(plans.rounds(900, 1)) == list(plans.rounds(900, 1)) != list(plans.rounds(900, 2))
    assert sum(round_.faults for round_ in plans.rounds(900, 1) if not round_.kill) == 900


@pytest.mark.parametrize("line", ["rank 0: SIGSEGV during call", "rank 1: SIGABRT during call"])
def test_a_wrong_first_cause_is_noticed(line):
    tests = {"it": plans.Planned(plans.Fault("signal", "", "SIGSEGV"), "call", rank="1")}
    assert [kind for kind, _ in audit.audit_causes(tests, {"it": line})] == ["wrong cause"]


@pytest.mark.parametrize(
    ("right", "outcomes", "bodies", "violation"),
    [
        ("failed", ["passed"], 1, "false pass"),
        ("passed", ["passed"], 0, "false pass"),
        ("passed", ["failed"], 1, "wrong verdict"),
        ("passed", [], 1, "lost verdict"),
        ("failed", ["failed", "failed"], 0, "doubled verdict"),
        ("passed", ["passed"], 2, "doubled verdict"),
    ],
)
def test_bad_verdicts_are_noticed(right, outcomes, bodies, violation):
    tests = {"it": plans.Planned(plans.NONE._replace(outcome=right), "call")}
    found = audit.audit_verdicts(tests, [("it", outcome) for outcome in outcomes], ["it"] * bodies)
    assert [kind for kind, _ in found] == [violation]


def test_remains_are_noticed(suite):
    (suite.tmp / "litter").touch()
    locks = suite.path / "locks/v1/cpu"
    locks.mkdir(parents=True)
    with (
        (locks / "alone.lock").open("w") as lock,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=suite.env),
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        until(suite.processes, "the process")
        found = [kind for kind, _ in audit.audit_remains(suite, patience=0)]
    assert found == ["leftover process", "temporary file", "held lock"]
