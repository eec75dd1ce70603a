"""coverage.py reports the same lines as it does for plain pytest."""

import subprocess
import sys

import coverage
import pytest

LIBRARY = "".join(f"def {name}():\n    return 1\n" for name in ("one", "rank0", "rank1", "never"))
TESTS = """
    import lib
    @xla_isolated
    def test_one(): lib.one(); os.chdir("/")
    @xla_spawn(2)
    def test_ranks(xla_rank): getattr(lib, f"rank{xla_rank}")()
"""
ALL_BUT_NEVER = [1, 2, 3, 4, 5, 6, 7]
FORK, FRESH, IMPORTS = "--xla-start=fork", "--xla-start=fresh", "--xla-isolate=imports"


@pytest.fixture(autouse=True)
def project(suite):
    (suite.path / "lib.py").write_text(LIBRARY)
    suite.write(TESTS)


def measure(suite, settings, *command):
    """The library's lines in the data file, after a run that must be quiet and tidy."""
    (suite.path / ".coveragerc").write_text(f"[run]\n{settings}\n")
    run = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=suite.path,
        env=suite.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=480,
    )
    assert run.returncode == 0, run.stdout
    assert "Warning" not in run.stdout
    [file] = set(suite.path.glob(".coverage*")) - {suite.path / ".coveragerc"}
    assert file.name == ".coverage" or "parallel" in settings
    data = coverage.CoverageData(str(file))
    data.read()
    [name] = data.measured_files()
    return sorted(data.lines(name))


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        (FORK, ""),
        (FORK, "patch = _exit\nparallel = true"),
        (FORK, "dynamic_context = test_function"),
        (FRESH, "branch = true\nrelative_files = true"),
        (IMPORTS, "patch = _exit"),
    ],
)
def test_coverage_run(suite, mode, settings):
    command = "coverage", "run", "--source=lib", "-m", "pytest", mode
    assert measure(suite, settings, *command) == ALL_BUT_NEVER


def test_appending_keeps_the_earlier_lines(suite):
    command = "coverage", "run", "--append", "--include=lib.py", "-m", "pytest", "-k"
    assert measure(suite, "", *command, "test_one") == [1, 2, 3, 5, 7]
    assert measure(suite, "", *command, "test_ranks") == ALL_BUT_NEVER


@pytest.mark.parametrize("mode", [FORK, IMPORTS])
def test_pytest_cov_with_a_patched_exit(suite, mode):
    command = "pytest", "-p", "pytest_cov", "--cov=lib", mode
    assert measure(suite, "patch = _exit", *command) == ALL_BUT_NEVER
