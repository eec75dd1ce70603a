"""Each popular plugin gives what it gives in plain pytest, or the run is refused at the start."""

import re
from pathlib import Path

import pytest

from tests.harness import Suite, slow
from tests.plugins.popular import CASES, PAIR

pytestmark = pytest.mark.plugins

PAGE = Path(__file__).parents[2] / "docs/plugins.md"
MODES = {
    "all": "--xla-isolate=all",
    "imports": "--xla-isolate=imports",
    "fresh": "--xla-isolate=all --xla-start=fresh",
    "shared": "--xla-isolate=shared",
}


def cases(those):
    return pytest.mark.parametrize("case", those, ids=lambda case: case.name)


def prepare(suite, case):
    """Returns the arguments."""
    suite.ini(case.ini)
    suite.write(case.source)
    for name, source in (case.files or {}).items():
        suite.write(source, name=name)
    return [f"-p{name}" for name in case.load.split()] + case.args.split()


def observe(path, case, mode, **env):
    path.mkdir()
    with Suite(path) as suite:
        run = suite.run(*prepare(suite, case), *mode.split(), **env)
    print(run.output)
    return run.outcomes, run.code, case.result and case.result(path, run.output)


@cases(CASES)
@pytest.mark.parametrize("modes", ["all shared", slow("imports fresh")])
def test_as_in_plain_pytest(tmp_path, case, modes):
    plain = outcomes, code, result = observe(tmp_path / "plain", case, "", PYTEST_ADDOPTS=None)
    assert (outcomes, code) == (case.outcomes, case.code)
    assert result or not case.result
    isolated = {
        name: observe(tmp_path / name, case, f"{MODES[name]} {case.isolated_args}")
        for name in modes.split()
    }
    assert isolated == dict.fromkeys(modes.split(), plain)


@cases([case for case in CASES if case.refusal])
def test_a_refusal_names_the_plugin_and_a_way_out(suite, case):
    arguments = [*prepare(suite, case), *case.refusal.args.split()]
    source = (suite.path / "test_it.py").read_text()
    for mode in MODES.values():
        run = suite.run(*mode.split(), *arguments)
        assert (run.code, run.outcomes) == (pytest.ExitCode.USAGE_ERROR, {}), run.output
        assert re.search(f"ERROR: {case.name} .*{case.refusal.way_out}", run.output)
        assert (suite.path / "test_it.py").read_text() == source
    run = suite.run("--xla-isolate=all", *arguments, case.refusal.way_out)
    assert run.outcomes.keys() == case.outcomes.keys(), run.output


@pytest.mark.parametrize("mode", MODES)
def test_plugins_that_are_only_installed_change_nothing(suite, mode):
    suite.write(PAIR)
    # These two claim the same marker as pytest-rerunfailures.
    left_out = ["-pno:flaky", "-pno:pytest-retry"]
    arguments = [*left_out, *MODES[mode].split(), "--xla-jobs=2"]
    run = suite.run(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD=None)
    run.expect(test_pass="passed", test_fail="failed")


def test_the_manuals_lists():
    text, cases = PAGE.read_text(), sorted(CASES, key=lambda case: case.name.lower())
    working = re.search(r"(?s)These work: (.*?)\.\n", text)[1]
    assert re.split(r",\s", working) == [case.name for case in cases if not case.refusal]
    table = re.search(r"(?m)^\| Plugin .*\n.*\n((?:\|.*\n)+)", text)[1]
    assert table.splitlines() == [
        f"| {case.name} | Refused with `{case.refusal.args}` | `{case.refusal.way_out}` |"
        for case in cases
        if case.refusal
    ]


def test_a_refused_run_leaves_other_plugins_results(suite):
    suite.write(PAIR)
    for name in ("ctrf.json", ".report.json"):
        (suite.path / name).write_text("earlier")
    writers = ["-pctrf", "--ctrf=ctrf.json", "-ppytest_jsonreport", "--json-report"]
    run = suite.run(*writers, "-ppytest-testmon", "--testmon-noselect", "--xla-isolate=all")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert [file.read_text() for file in suite.path.glob("*.json")] == ["earlier"] * 2


@pytest.mark.parametrize("mode", ["all", "shared"])
@pytest.mark.parametrize(("head", "code"), [("import inline_snapshot", 4), ("", 1)])
def test_inline_snapshots_default_flags_refuse_only_a_suite_that_uses_it(suite, head, code, mode):
    suite.write(head, PAIR)
    run = suite.run("-pinline_snapshot", MODES[mode], INLINE_SNAPSHOT_DEFAULT_FLAGS="fix")
    assert run.code == code, run.output


def test_the_manuals_conftest(suite):
    suite.write(re.search(r"(?s)```py\n(.*?)```", PAGE.read_text())[1], name="conftest")
    suite.write("def test_a(record_loss): record_loss(1)\ndef test_b(record_loss): record_loss(2)")
    assert "losses: {'test_a': 1.0, 'test_b': 2.0}" in suite.run("--xla-isolate=all").output


def test_a_harmless_thread_that_pytest_check_wraps_does_not_prevent_a_fork(suite):
    suite.write(PAIR)
    run = suite.run("-pxdist", "-prerunfailures", "-pcheck", "--xla-isolate=all")
    assert "cannot be forked" not in run.expect(test_pass="passed", test_fail="failed").output
