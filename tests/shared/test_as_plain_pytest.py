"""--xla-isolate=shared: pytest's own options and a conftest's hooks, against plain pytest."""

import re
import shutil
import subprocess

import pytest

from tests.harness import until

SHARED = "--xla-isolate=shared"
SUITE = """
    warnings.warn("at import")
    def test_a(record_property): record_property("speed", 3); note("ran", "a")
    @pytest.mark.slow
    def test_b(): note("ran", "b"); assert 0
    class TestC:
        @pytest.mark.parametrize("n", [1, "é"])
        def test_c(self, n): note("ran", "c"); assert n == 1
        @pytest.mark.skip("no")
        def test_d(self): pass
"""


def compare(suite, *runs):
    """Several runs, one after the other, that share pytest's cache."""
    results = []
    for mode in ("--xla-isolate=off", SHARED):
        shutil.rmtree(suite.path / ".pytest_cache", ignore_errors=True)
        (suite.path / "ran.txt").unlink(missing_ok=True)
        done = [suite.run(mode, *options.split()) for options in runs]
        said = [[*map(_without_times, _telling(run.output))] for run in done]
        results.append(([(run.code, run.outcomes) for run in done], said, suite.notes("ran")))
    assert results[1] == results[0]
    return done[-1]


def _telling(output):
    starts = ("collected", "run-last", "stepwise", "FAILED", "ERROR", "!!!", "said", "  <", "<")
    lines = output.splitlines()
    return [line for line in lines[:-1] if line.startswith(starts)] + lines[-1:]


def _without_times(line):
    return re.sub(r" - Import.*|[\d.]+s\b|\d+:\d\d:\d\d|=", "", line).strip()


@pytest.mark.parametrize(
    "runs",
    [
        ["", "--lf", "--ff -x"],
        ["--sw", "--sw"],
        ["--maxfail=2"],
        ["-m slow", "-k nothing"],
        ["--collect-only"],
        ["test_it.py::TestC::test_c[1]"],
        ["-p xdist -n2 -q"],
    ],
    ids=" then ".join,
)
def test_options(suite, runs):
    suite.ini("markers = slow")
    suite.write(SUITE.replace("note(", "print(") if "xdist" in runs[0] else SUITE)
    if "xdist" in runs[0]:
        runs = [f"{runs[0]} -rN"]  # failures come in any order
    compare(suite, *runs)


def test_errors_in_the_collection(suite):
    suite.write("import nothing", name="test_a")
    suite.write("pytest.skip('not here', allow_module_level=True)", name="test_b")
    suite.write("def test_it(): pass")
    compare(suite, "", "-x", "--continue-on-collection-errors")


def test_a_collection_that_is_cut_short_after_some_tests(suite):
    suite.write("def test_before(): pass", name="test_a")
    suite.write("import nothing", name="test_b")
    suite.write("def test_after(): pass")
    compare(suite, "-x")


def test_an_error_that_stops_the_collection_stops_that_of_other_envs(suite):
    (suite.path / "rules.toml").write_text("[[rule]]\nmatch = 'test_it.py'\nenv = { A = '1' }")
    suite.write("def test_before(): pass", name="test_a")
    suite.write("import nothing", name="test_b")
    suite.write("def test_after(): pass")
    options = "-x", "--continue-on-collection-errors", "--xla-rules=rules.toml"
    suite.run(SHARED, *options).expect(test_b="error")


def test_a_test_that_is_not_found_in_a_module_with_an_error(suite):
    suite.write("import nothing")
    run = suite.run(SHARED, "test_it.py::test_gone")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "No module named 'nothing'" in run.output


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_sessionstart(): pytest.exit('no TPU today', returncode=7)",
        "def pytest_collection_modifyitems(): raise pytest.UsageError('no TPU today')",
    ],
)
def test_a_hook_that_ends_the_run(suite, hook):
    suite.write(hook, name="conftest")
    suite.write("def test_it(): note('ran')")
    plain, ours = suite.run("--xla-isolate=off"), suite.run(SHARED)
    assert ours.code == plain.code != 0
    assert "no TPU today" in ours.output
    assert not suite.notes("ran")


def test_hooks_change_real_items(suite):
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items[::-1] if item.obj.__doc__ != "drop"]
            items[0].obj = lambda: 1 / 0
        """,
        name="conftest",
    )
    suite.write("def test_a(): pass\ndef test_b(): pass\ndef test_c(): 'drop'")
    compare(suite, "").expect(test_a="passed", test_b="failed")


KEEPS_COUNT = """
    SEEN, SET_UP = [], []
    @pytest.fixture(autouse=True)
    def count(request): SET_UP.append(request.node.name)
    def pytest_runtest_logreport(report):
        if report.when == "call": SEEN.append(report.outcome)
    def pytest_sessionfinish(session, exitstatus):
        note("ran", "finish", int(exitstatus), sorted(SEEN), sorted(SET_UP))
        session.exitstatus = 9
    def pytest_terminal_summary(terminalreporter):
        terminalreporter.write_line(f"said {len(terminalreporter.stats['passed'])} passed")
"""


@pytest.mark.parametrize("marker", ["", "@xla_isolated"])
def test_a_conftest_finishes_once_and_its_verdict_counts(suite, marker):
    suite.write(KEEPS_COUNT, name="conftest")
    suite.write(f"def test_a(): pass\ndef test_b(): assert 0\n{marker}\ndef test_c(): pass")
    run = compare(suite, "")
    assert run.code == 9
    assert "said 2 passed" in run.output


def test_a_conftest_is_told_of_a_crash_and_of_what_came_before(suite):
    suite.write(KEEPS_COUNT, name="conftest")
    suite.write("def test_a(): pass\ndef test_b(): segfault()")
    assert "said 1 passed" in suite.run(SHARED).output
    assert suite.notes("ran") == ["finish 1 ['failed', 'passed'] []"]


@pytest.mark.parametrize("how", ["1 / 0", "segfault()", "hang()", "os._exit(0)"])
def test_an_end_hook_that_fails_fails_the_run(suite, how):
    suite.write(f"def pytest_sessionfinish(): {how}", name="conftest")
    suite.write("def test_it(): pass")
    run = suite.run(SHARED, "--xla-timeout=2").expect(test_it="passed", run="failed")
    assert "plugins could not finish their session" in run.text("run")


def test_junit_has_what_tests_record(suite):
    suite.write(SUITE, "def test_e(record_testsuite_property): record_testsuite_property('k', 'v')")
    run = suite.run(SHARED)
    assert run.properties("test_a")["speed"] == "3"
    assert run.xml.find(".//testsuite/properties/property").get("name") == "k"


def test_pdb(suite):
    suite.write("def test_a(secret=41): assert 0\ndef test_b(): pass")
    run = suite.start(SHARED, "--pdb", popen={"stdin": subprocess.PIPE})
    until(lambda: "(Pdb)" in run.output, "the prompt")
    run.process.communicate(b"p secret + 1000\nc\n")
    assert "1041" in run.wait().expect(test_a="failed", test_b="passed").output
