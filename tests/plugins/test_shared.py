"""With --xla-isolate=shared, other plugins get the whole run, though it took several processes."""

import json
import re
import signal

import pytest

from tests.plugins.popular import html_rows, picked

pytestmark = pytest.mark.plugins

SHARED, UPDATE = "--xla-isolate=shared", "--snapshot-update"
APART = "--xla-rules=rules.toml"


def collect_apart(suite, file):
    (suite.path / "rules.toml").write_text(f"[[rule]]\nmatch = '{file}'\nenv = {{ APART = '1' }}")


@pytest.fixture
def snapshots(suite):
    """Writes them all as "old", and returns what reads their values."""
    suite.write("""
        def test_before(snapshot): assert snapshot == os.environ["VALUE"]
        def test_middle(snapshot):
            exec(os.environ.get("MISHAP", ""))
            assert snapshot == os.environ["VALUE"]
        @xla_isolated
        def test_own(snapshot): assert snapshot == os.environ["VALUE"]
    """)
    suite.write("def test_other(snapshot): assert snapshot == os.environ['VALUE']", name="test_z")
    assert suite.run("-psyrupy", "--xla-isolate=off", UPDATE, VALUE="old").code == 0

    def read():
        text = "".join(file.read_text() for file in suite.path.glob("__snapshots__/*.ambr"))
        return dict(re.findall(r"name: test_(\w+)\n  '(\w+)'", text))

    return read


@pytest.mark.parametrize(
    ("mishap", "args", "updated", "note"),
    [
        ("segfault()", [], "before own other", "no snapshot was deleted"),
        ("segfault()", ["--xla-jobs=2"], "before own other", "no snapshot was deleted"),
        ("pytest.exit('enough')", [], "before", "no snapshot was deleted"),
        ("assert snapshot == 'old'; 1 / 0", ["-x"], "before", "no snapshot was deleted"),
        ("", ["-k", "before or own"], "before own", "2 snapshots updated"),
        ("", [APART], "before middle own other", "unused snapshots were not looked for"),
    ],
    ids=["crash", "jobs", "exit", "-x", "-k", "apart"],
)
def test_no_snapshot_is_lost(suite, snapshots, mishap, args, updated, note):
    collect_apart(suite, "test_z.py")
    expected = snapshots() | dict.fromkeys(updated.split(), "new")
    run = suite.run("-psyrupy", SHARED, UPDATE, *args, VALUE="new", MISHAP=mishap)
    assert snapshots() == expected, run.output
    assert run.output.count(note) == 1, run.output
    assert bool(run.code) == bool(mishap)


def test_a_mismatch_in_a_file_that_is_collected_apart(suite, snapshots):
    collect_apart(suite, "test_z.py")
    run = suite.run("-psyrupy", SHARED, APART, "-k", "before or other", VALUE="new")
    assert "2 snapshots failed" in run.expect(test_before="failed", test_other="failed").output


def test_ctrl_c_says_that_no_snapshot_was_written(suite, snapshots):
    expected = snapshots()
    run = suite.start("-psyrupy", SHARED, UPDATE, VALUE="new", MISHAP="note('ready'); hang()")
    suite.await_note("ready")
    run.process.send_signal(signal.SIGINT)
    assert "wrote no results, such as snapshots" in run.wait().output
    assert snapshots() == expected


def test_a_crash_does_not_hide_a_slower_benchmark(suite):
    suite.write("def pytest_benchmark_generate_machine_info(): return {}", name="conftest")
    suite.write("""
        import itertools
        @pytest.mark.benchmark(timer=itertools.count(0, int(os.environ["COST"])).__next__)
        def test_step(benchmark): benchmark.pedantic(int, rounds=3)
        @pytest.mark.xfail(raises=ProcessCrashed)
        def test_crashes(): segfault()
    """)
    assert suite.run("-pbenchmark", SHARED, "--benchmark-save=base", COST="1").code == 0
    compare = ["--benchmark-compare", "--benchmark-compare-fail=mean:50%"]
    slower = suite.run("-pbenchmark", SHARED, *compare, COST="50")
    assert slower.code == 1, slower.output
    assert "Performance has regressed" in slower.output


CRASH = """
def test_before(): pass
def test_crashes(): segfault()
@xla_isolated
def test_own(): pass
def test_after(): pass
"""


def test_reports_show_every_test_and_the_crash(suite):
    suite.write(CRASH)
    suite.write("def test_apart(): pass", name="test_z")
    collect_apart(suite, "test_z.py")
    run = suite.run(
        *(SHARED, APART, "-pmetadata", "-phtml", "--html=report.html"),
        *("-ppytest_jsonreport", "--json-report", "-ppytest-split", "--store-durations"),
        *("-pcustom_exit_code", "--suppress-tests-failed-exit-code"),
    )
    assert run.code == 0, run.output
    expected = {f"test_it.py::test_{name}": "passed" for name in ("before", "own", "after")}
    expected |= {"test_it.py::test_crashes": "failed", "test_z.py::test_apart": "passed"}
    report = json.loads((suite.path / ".report.json").read_text())
    assert sorted(picked(report["tests"], "nodeid", "outcome")) == sorted(
        map(list, expected.items())
    )
    assert "SIGSEGV" in str(report["tests"])
    rows = html_rows((suite.path / "report.html").read_text())
    assert {name: result.lower() for [(name, result, _)] in rows} == expected
    assert json.loads((suite.path / ".test_durations").read_text()).keys() == expected.keys()


def test_shards_are_complete_and_disjoint(suite):
    suite.write(CRASH)
    suite.write("def test_x(): pass\ndef test_y(): pass\ndef test_z(): pass", name="test_z")
    collect_apart(suite, "test_z.py")
    split = [SHARED, APART, "-ppytest-split", "--splits=2"]
    ran = [name for group in "12" for name in suite.run(*split, f"--group={group}").outcomes]
    assert sorted(ran) == [
        f"test_{name}" for name in ["after", "before", "crashes", "own", "x", "y", "z"]
    ]


def test_dependencies_outlive_a_crash(suite):
    suite.ini("automark_dependency = true")
    suite.write("""
        def test_passes(): pass
        def test_crashes(): segfault()
        @pytest.mark.dependency(depends=["test_passes"])
        def test_runs(): assert 0
        @pytest.mark.dependency(depends=["test_crashes"])
        def test_waits(): pass
    """)
    suite.run("-pdependency", SHARED).expect(
        test_passes="passed", test_crashes="failed", test_runs="failed", test_waits="skipped"
    )
    suite.write("def test_apart(): pass", name="test_z")
    collect_apart(suite, "test_z.py")
    refused = suite.run("-pdependency", SHARED, APART)
    assert (refused.code, refused.outcomes) == (pytest.ExitCode.USAGE_ERROR, {})
    assert "ERROR: pytest-dependency needs the tests in their usual order" in refused.output


@pytest.mark.parametrize("mishap", ["segfault()", "assert 0"])
def test_a_rerun_keeps_the_random_order_and_has_the_last_word(suite, mishap):
    suite.write("""
        @pytest.mark.parametrize("n", range(6))
        def test_it(request, n):
            if request.node.execution_count == 1 and n % 3 == 0 and "CRASH" in os.environ:
                exec(os.environ["MISHAP"])
            note(os.environ.get("CRASH", "plain"), n, __import__("random").random())
    """)
    plugins = [
        "-prerunfailures",
        "--reruns=1",
        "-prandomly",
        "-ppytest_jsonreport",
        "--json-report",
    ]
    run = suite.run(*plugins, SHARED, CRASH="shared", MISHAP=mishap)
    assert "6 passed, 2 rerun" in run.output
    report = json.loads((suite.path / ".report.json").read_text())
    assert [test["call"]["outcome"] for test in report["tests"]] == ["passed"] * 6
    [seed] = re.findall(r"--randomly-seed=\d+", run.output)
    suite.run(*plugins, seed, "--xla-isolate=off")
    assert suite.notes("shared") == suite.notes("plain")


def test_a_conftest_is_told_of_its_own_tests_wherever_they_ran(suite):
    (suite.path / "below").mkdir()
    suite.write(
        "def pytest_runtest_logreport(report): report.when == 'call' and note('told', report.nodeid)",
        name="below/conftest",
    )
    suite.write("@xla_isolated\ndef test_a(): pass", name="below/test_a")
    suite.write("@xla_isolated\ndef test_b(): pass")
    suite.run(SHARED).expect(test_a="passed", test_b="passed")
    assert suite.notes("told") == ["below/test_a.py::test_a"]
