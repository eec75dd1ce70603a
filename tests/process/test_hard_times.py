"""On a machine that is short of something: a right result, or a message that names the cause."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from pytest_xla_isolate._process import tree
from tests.harness import Suite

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
        "import contextlib, errno, os, resource, tempfile, pytest\n" + textwrap.dedent(conftest)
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


def run_through(suite, *prefix):
    if (
        not shutil.which(prefix[0])
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip(f"{prefix[0]} is missing, or is not allowed here")
    suite.prefix = prefix


def on_a_small_disk(suite, directory):
    """Only the run's own mount namespace has it."""
    directory.mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o size=2m,nr_inodes=200 tmpfs "$0" && exec "$@"'
    run_through(suite, "unshare", "--map-root-user", "--mount", "sh", "-c", script, directory)


FILL = """
    def fill(directory, what):
        with contextlib.suppress(OSError):
            for number in range(1000):
                with open(f"{directory}/filler-{number}", "wb", 0) as file:
                    file.write(bytes(100_000 if what == "bytes" else 0))
"""


@pytest.mark.parametrize("what", ["bytes", "inodes"])
@pytest.mark.parametrize("variable", ["TMPDIR", "XLA_ISOLATE_LOCK_DIR"])
def test_a_full_disk(suite, variable, what):
    on_a_small_disk(suite, Path(suite.env[variable]))
    conftest = f"""{FILL}
    def pytest_collection_finish(): fill(os.environ["{variable}"], "{what}")
    """
    right_or_explained(run_with(suite, conftest), "No space left on device")


def test_a_test_that_fills_the_disk_with_output_costs_only_itself(suite):
    on_a_small_disk(suite, suite.tmp)
    suite.write(
        """
        @xla_isolated
        def test_flood():
            while True: print("x" * 1000)
        """,
        TESTS,
    )
    run = suite.run().expect(test_flood="failed", **RIGHT)
    assert "No space left on device" in run.text("test_flood")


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
def test_an_unprivileged_user_after_root():
    with tempfile.TemporaryDirectory() as path, Suite(Path(path)) as suite:
        suite.write(TESTS)
        suite.run("-pno:cacheprovider").expect(**RIGHT)  # so the lock files are root's
        for directory in (suite.path, suite.tmp):
            directory.chmod(0o1777)
        # It keeps the right to read alone, since this interpreter may be in root's home.
        read = "-all,+dac_read_search"
        identity = f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
        run_through(suite, "setpriv", *identity, f"--inh-caps={read}", f"--ambient-caps={read}")
        suite.write(TESTS, f"@xla_isolated\ndef test_user(): assert os.geteuid() == {NOBODY}")
        suite.run(LOGNAME="nobody").expect(test_user="passed", **RIGHT)


def test_descendants_are_found_though_another_users_process_is_unreadable(monkeypatch):
    def refuse(*_, **__):
        raise psutil.AccessDenied(1)

    monkeypatch.setattr(psutil.Process, "children", refuse)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in [each.pid for each in tree.descendants(os.getpid())]
