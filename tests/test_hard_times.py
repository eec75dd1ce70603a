"""On a machine that is short of something: a right result, or a message that names the cause."""

import ctypes
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from .harness import Suite

TESTS = """
    @xla_isolated
    def test_good(): print("x" * 100)
    @xla_isolated
    def test_crash(): segfault()
    @xla_spawn(2)
    def test_ranks(): pass
    def test_plain(): pass
"""
RIGHT = {
    "test_good": "passed",
    "test_crash": "failed",
    "test_ranks": "passed",
    "test_plain": "passed",
}
NOBODY = 65534


def run_with(suite, conftest):
    (suite.path / "conftest.py").write_text(
        "import errno, os, resource, tempfile, pytest\n" + textwrap.dedent(conftest)
    )
    suite.write(TESTS)
    return suite.run()


def right_or_explained(run, cause):
    assert run.code == 1, run.output
    assert run.outcomes.keys() == RIGHT.keys(), run.output
    assert run.outcomes["test_plain"] == "passed", run.output
    assert run.outcomes["test_crash"] == "failed", run.output
    assert "SIGSEGV" in run.text("test_crash") or cause in run.text("test_crash"), run.output
    for name in ("test_good", "test_ranks"):
        assert run.outcomes[name] == "passed" or cause in run.text(name), run.output


@pytest.mark.parametrize("call", ["mkdtemp", "mkstemp"])
def test_no_room_for_a_temporary_file(suite, call):
    conftest = f"""
        def full(*args, **kwargs): raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        tempfile.{call} = full
    """
    right_or_explained(run_with(suite, conftest), "No space left on device")


def test_no_room_for_what_a_test_writes(suite):
    conftest = """
        os.register_at_fork(after_in_child=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    """
    right_or_explained(run_with(suite, conftest), "File too large")


@pytest.mark.parametrize("spare", [2, 6, 12])
def test_few_descriptors(suite, spare):
    conftest = f"""
        @pytest.hookimpl(tryfirst=True)
        def pytest_collection_finish():
            limit = len(os.listdir("/proc/self/fd")) + {spare}
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    """
    right_or_explained(run_with(suite, conftest), "Too many open files")


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["pytest", "guardian", "template"])
def test_a_failing_fork(suite, depth):
    conftest = f"""
        real, depth = os.fork, 0
        def fork():
            global depth
            if depth == {depth}: raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            pid = real()
            depth += pid == 0
            return pid
        os.fork = fork
    """
    right_or_explained(run_with(suite, conftest), "Resource temporarily unavailable")


def obey_permissions():
    """Have root give up its right to write anywhere, from the next exec."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0)


def test_a_read_only_checkout(suite):
    checkout = suite.path / "checkout"
    checkout.mkdir()
    suite.write(TESTS, name="checkout/test_it")
    (checkout / "pytest.ini").touch()
    checkout.chmod(0o555)
    popen = {"cwd": checkout, "preexec_fn": obey_permissions}
    try:
        if subprocess.run(["touch", "probe"], capture_output=True, **popen).returncode == 0:
            pytest.skip("this user can write to a read-only directory")
        suite.start(popen=popen).wait().expect(**RIGHT)
    finally:
        checkout.chmod(0o755)


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs unprivileged")
def test_an_unprivileged_user():
    popen = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    probe = [sys.executable, "-c", "import pytest_xla_isolate"]
    try:
        subprocess.run(probe, check=True, capture_output=True, cwd="/", **popen)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("an unprivileged user cannot reach this interpreter or the plugin")
    with tempfile.TemporaryDirectory() as path, Suite(Path(path)) as suite:
        for directory in (suite.path, suite.tmp):
            os.chown(directory, NOBODY, NOBODY)
        suite.write(TESTS)
        suite.start(popen=popen).wait().expect(**RIGHT)
