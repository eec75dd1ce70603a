"""The oracle's short form, the known faults, and proof that it notices a wrong run."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from .compare import Oracle
from .faults import AVOIDED, FAULTS
from .modes import ALL, MODES, Mode
from .runs import Runner
from .search import drawn, report, shrunk
from .suites import Suite, as_script

pytestmark = pytest.mark.xdist_group("oracle")  # one server, and one batch to draw

SUITES_PER_MODE = 2


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def cases():
    """Hypothesis begins a batch with its simplest suites, so these come from further on."""
    return list(itertools.islice(drawn(0), 20, 20 + 2 * SUITES_PER_MODE * len(MODES), 2))


@pytest.mark.parametrize("name", MODES)
def test_generated_suites(runner, cases, name):
    for batch, suite in cases[list(MODES).index(name) :: len(MODES)]:
        if lines := Oracle(runner, suite).disagreements(MODES[name]):
            pytest.fail(report(runner, batch, suite, name, lines), pytrace=False)


KNOWN = pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known fault")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=[KNOWN] * (kind in AVOIDED))
        for kind, fault in FAULTS.items()
        for name in fault.modes
    ],
)
def test_written_suites(runner, kind, name):
    fault, mode = FAULTS[kind], MODES[name]
    oracle = Oracle(runner, fault.suite)
    if fault.fails_with:
        result = oracle.found(mode, patience=15 if kind in AVOIDED else 60)
        assert result.code in (1, 2), result.output[-3000:]
        assert fault.fails_with in result.output
    else:
        assert oracle.disagreements(mode) == [], as_script(fault.suite, mode)


def test_all_that_is_avoided_has_a_written_suite():
    assert set(FAULTS) >= AVOIDED


# The conftest does its harm only beside the plugin, as a bug in the plugin would.
SABOTAGED = """
import pytest
from notes import note

@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config.option, "xla_isolate"):
        {}
"""
TWO_TESTS = """
from notes import note
def test_good(): note("bodies", "test_good")
def test_bad(): assert 0
"""


@pytest.mark.parametrize(
    ("harm", "noticed"),
    [
        ("pass", []),
        ("items.reverse()", ["order"]),
        ("note('bodies', 'test_good')", ["bodies.log"]),
        ("open('stray', 'w').close()", ["stray"]),
        ("(config.rootpath / 'notes.py').unlink()", ["notes.py"]),
        ("items.pop()", ["exit code", "tests", "summary", ".pytest_cache/v/cache/lastfailed"]),
    ],
)
def test_a_wrong_run_is_noticed(runner, harm, noticed):
    suite = Suite({"conftest.py": SABOTAGED.format(harm), "test_a.py": TWO_TESTS})
    lines = Oracle(runner, suite).disagreements(Mode(ALL))
    assert [line.partition(":")[0] for line in lines] == noticed


def test_a_refusal_must_be_allowed_and_name_its_cause(runner):
    conftest = SABOTAGED.format("raise pytest.UsageError('no luck')")
    suite = Suite({"conftest.py": conftest, "test_a.py": TWO_TESTS}, refusals=("no luck",))
    assert not Oracle(runner, suite).disagreements(Mode(ALL))
    assert Oracle(runner, replace(suite, refusals=("another cause",))).disagreements(Mode(ALL))


def test_a_suite_shrinks_to_its_cause(cases):
    def has_a_case(suite):
        return "unittest.TestCase" in repr(suite)

    batch, suite = next(case for case in cases if has_a_case(case[1]))
    small = shrunk(batch, suite, has_a_case)
    assert has_a_case(small)
    assert len(repr(small)) < len(repr(suite))
    assert repr(small).count("def ") <= 2


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("--suites=1", ["all: 1 suites, 0 disagree", "marked: 1 suites, 0 disagree"]),
        ("--suites=3 --rotate", ["all: 2 suites, 0 disagree", "marked: 1 suites, 0 disagree"]),
    ],
)
def test_the_command(pytestconfig, options, counts):
    command = [sys.executable, "-m", "tests.oracle", *options.split(), "--modes", "all", "marked"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.rpartition(", ")[0] for line in done.stdout.splitlines()[-2:]] == counts
