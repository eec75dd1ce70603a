"""--xla-bisect finds the earlier tests that made one fail, and leaves no other trace."""

import json
import shlex
import signal

import pytest

from tests.harness import slow

SHARED = "--xla-isolate=shared"
POLLUTED = """
    STATE = []
    def test_innocent(): pass
    @pytest.mark.parametrize("name", ["it's $a b"])
    def test_polluter(name): STATE.append(1)
    def test_victim():
        if STATE: segfault()
"""
FOUND = [
    "test_it.py::test_victim: passes alone",
    "fails after test_it.py::test_polluter[it's $a b]",
]


def entries(run):
    after = run.output.partition(" bisected\n")[2].splitlines()
    return [line.strip() for line in after if line.startswith("  ")]


@pytest.mark.parametrize(
    "options",
    [
        f"{SHARED} -x",
        slow(f"{SHARED} -p xdist -n2 --dist=loadfile"),
        f"{SHARED} --xla-jobs=2",
        "--xla-isolate=all --xla-rules rules.toml",
    ],
)
def test_the_command_shows_it(suite, options):
    (suite.path / "rules.toml").write_text('[[rule]]\nmatch = "*"\nscope = "module"\n')
    suite.write(POLLUTED)
    # It keeps its process from taking over any of the other file's tests.
    suite.write(
        "def test_waits(): await_note('over')\ndef test_then(): pass"
        if "jobs" in options
        else "def test_other(): pass",
        name="test_other",
    )
    suite.write(
        "def pytest_runtest_setup(item):\n    if 'victim' in item.name: note('over')",
        name="conftest",
    )
    run = suite.run(".", *options.split(), "--xla-bisect")
    *found, command = entries(run)
    assert (found, run.code) == (FOUND, 1), run.output
    shown = suite.run(*(word for word in shlex.split(command)[1:] if "junitxml" not in word))
    shown.expect(**{"test_polluter[it's $a b]": "passed", "test_victim": "failed"})


def test_each_answer_for_the_first_five_failures(suite):
    suite.ini("xla_bisect = true")
    suite.write("""
        STATE = []
        @xla_isolated
        def test_in_its_own_process(): assert 0
        def test_once():
            note("once")
            assert Path("once.txt").read_text() != "\\n"
        def test_a(): STATE.append(1)
        def test_b(): STATE.append(1)
        def test_victim(): assert len(STATE) < 2
        @pytest.mark.parametrize("n", range(4))
        def test_broken(n): assert 0
    """)
    run = suite.run(SHARED)
    assert [line for line in entries(run) if not line.startswith("pytest ")] == [
        "test_it.py::test_once: did not fail again",
        "test_it.py::test_victim: passes alone",
        "fails after test_it.py::test_a and test_it.py::test_b",
        *(f"test_it.py::test_broken[{n}]: fails alone too" for n in range(3)),
    ]
    assert "7 failed, 2 passed" in run.output
    assert len(run.cases) == 9


def test_results_are_those_of_the_run_alone(suite):
    (suite.path / "lib.py").write_text("def only_alone():\n    return 1\n")
    suite.write(
        """
        CALLS = []
        def pytest_runtest_call(item): CALLS.append(item.name)
        def pytest_runtest_logreport(report): note("reports", report.nodeid, report.when)
        def pytest_sessionstart(): pass
        def pytest_sessionfinish(): Path("calls.txt").write_text(" ".join(CALLS) + "\\n")
        """,
        name="conftest",
    )
    suite.write("""
        import lib
        STATE = []
        def test_polluter(): STATE.append(1)
        def test_victim():
            assert not STATE
            lib.only_alone()
    """)
    options = "-p pytest_cov --cov=lib --cov-report=json --xla-logs=logs --xla-bisect"
    run = suite.run(SHARED, *options.split()).expect(test_polluter="passed", test_victim="failed")
    assert "fails after test_it.py::test_polluter" in run.output
    assert suite.notes("calls") == ["test_polluter test_victim"]
    assert len(suite.notes("reports")) == 6
    assert len([*suite.path.glob("logs/*polluter*")]) == 1
    covered = json.loads((suite.path / "coverage.json").read_text())["files"]["lib.py"]
    assert covered["missing_lines"] == [2]
    failed = json.loads((suite.path / ".pytest_cache/v/cache/lastfailed").read_text())
    assert [*failed] == ["test_it.py::test_victim"]


def test_ctrl_c_keeps_the_verdicts_and_what_was_found(suite):
    suite.write("""
        def test_broken(): assert 0
        def test_hangs_the_second_time():
            note("ran")
            assert Path("ran.txt").read_text() != "\\n"
            hang()
    """)
    run = suite.start(SHARED, "--xla-bisect")
    suite.await_note("ran", 2)
    run.process.send_signal(signal.SIGINT)
    assert run.wait().code == pytest.ExitCode.INTERRUPTED
    assert entries(run) == ["test_it.py::test_broken: fails alone too"]
    assert "2 failed" in run.output
    assert len(run.cases) == 2
