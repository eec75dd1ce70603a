"""The soak's short form, and proof that its audits notice what they look for."""

import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

from . import soak


def test_a_short_soak():
    command = [sys.executable, "-m", "tests.soak", "--tests=60", "--seed=1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{word} " in done.stdout for word in [*soak.MODES, "pytest killed"])


def test_the_seed_fixes_the_suites():
    assert list(soak.rounds(700, 1)) == list(soak.rounds(700, 1)) != list(soak.rounds(700, 2))
    assert sum(len(tests) for _, tests, kill in soak.rounds(700, 1) if not kill) == 700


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
    tests = {"it": soak.Planned(soak.NONE._replace(outcome=right), "call")}
    found = soak.audit_verdicts(tests, [("it", each) for each in outcomes], ["it"] * bodies)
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
        soak.until(suite.processes, "the process")
        found = [kind for kind, _ in soak.audit_remains(suite, patience=0)]
    assert found == ["leftover process", "temporary file", "held lock"]
