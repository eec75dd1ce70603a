"""On a machine that is short of something: a right result, or a message that names the cause."""

import ctypes
import os
import re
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
        "import os, resource, pytest\n" + textwrap.dedent(conftest)
    )
    suite.write(TESTS)
    return suite.run()


def explained(run, cause, right=RIGHT):
    """The fault has cost some test, each such test names it, and the others are right."""
    hit = {name for name in run.outcomes if re.search(cause, run.text(name))}
    assert hit - {"test_crash"}, f"no good test met the fault:\n{run.output}"
    assert "test_plain" not in hit
    assert "Traceback (most" not in run.output.partition("= FAILURES =")[0]
    run.expect(**right | dict.fromkeys(hit, "failed"))
    assert "test_crash" in hit or "SIGSEGV" in run.text("test_crash"), run.output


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
        try:
            for number in range(1000):
                with open(f"{directory}/filler-{number}", "wb", 0) as file:
                    file.write(bytes(100_000 if what == "bytes" else 0))
        except OSError as error:
            with open("fault.txt", "w") as note:
                print(error.strerror, file=note)
"""


def run_on_a_full_disk(suite, variable, what):
    on_a_small_disk(suite, Path(suite.env[variable]))
    conftest = f"""{FILL}
    def pytest_collection_finish():
        if not os.path.exists("fault.txt"): fill(os.environ["{variable}"], "{what}")  # not again in a rank
    """
    run = run_with(suite, conftest)
    assert suite.notes("fault") == ["No space left on device"]
    return run


@pytest.mark.parametrize(
    ("variable", "what"),
    [("TMPDIR", "bytes"), ("TMPDIR", "inodes"), ("XLA_ISOLATE_LOCK_DIR", "inodes")],
)
def test_a_full_disk(suite, variable, what):
    explained(run_on_a_full_disk(suite, variable, what), "No space left on device")


def test_a_lock_needs_no_room_for_its_holders_name(suite):
    run_on_a_full_disk(suite, "XLA_ISOLATE_LOCK_DIR", "bytes").expect(**RIGHT)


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


@pytest.mark.parametrize("hash_seed", [None, "1"], ids=["in an interpreter", "in a fork of one"])
def test_no_room_for_what_a_test_writes(suite, hash_seed):
    suite.env["PYTHONHASHSEED"] = hash_seed
    conftest = """
        os.register_at_fork(after_in_child=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    """
    # A new interpreter meets it first in tempfile, which drops the reason.
    explained(run_with(suite, conftest), "File too large|No usable temporary directory")


@pytest.mark.parametrize("spare", [2, 6, 9])
def test_few_descriptors(suite, spare):
    conftest = f"""
        @pytest.hookimpl(tryfirst=True)
        def pytest_collection_finish():
            limit = len(os.listdir("/proc/self/fd")) + {spare}
            limit = min(limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])  # a rank loads this too
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    """
    explained(run_with(suite, conftest), "Too many open files")


# As sitecustomize, so that it is also in the layers that have loaded no conftest.py yet.
FAILING_FORK = """
import errno, os, sys
from importlib.machinery import PathFinder

if hidden := PathFinder.find_spec(__name__, [p for p in sys.path if p != os.path.dirname(__file__)]):
    exec(hidden.loader.get_code(__name__), {"__name__": __name__, "__file__": hidden.origin})

PYTEST = int(os.environ.setdefault("PID_OF_PYTEST", str(os.getpid())))

def depth(pid):
    if pid == PYTEST:
        return 0
    with open(f"/proc/{pid}/stat") as stat:
        return 1 + depth(int(stat.read().rpartition(")")[2].split()[1]))

def refuse(event, _):
    if event in ("os.fork", "subprocess.Popen") and depth(os.getpid()) == int(os.environ["DEPTH"]):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

sys.addaudithook(refuse)
"""
AT_EVERY_DEPTH = """
    from sitecustomize import depth
    @pytest.fixture(autouse=True)
    def note_the_depth(): note("depths", depth(os.getpid()))
    @xla_spawn(2)
    def test_more_ranks(): pass
"""
# Two tests make a layer of their file, and two files make one that they both start from.
ANOTHER_FILE = "@xla_spawn(2)\ndef test_other_ranks(): pass"
DEEP = RIGHT | {"test_more_ranks": "passed", "test_other_ranks": "passed"}
# A guardian and a fork server lie between each two of: pytest, an interpreter, a rank's session,
# its file and a test. Ranks share their interpreter only if they have one hash seed.
DEEPEST = 12


def run_with_a_failing_fork(suite, depth):
    (site := suite.path / "site").mkdir()
    (site / "sitecustomize.py").write_text(FAILING_FORK)
    suite.write(TESTS, AT_EVERY_DEPTH)
    suite.write(ANOTHER_FILE, name="test_other")
    path = os.pathsep.join(filter(None, [str(site), suite.env.get("PYTHONPATH")]))
    return suite.run(PYTHONPATH=path, DEPTH=str(depth), PYTHONHASHSEED="1")


@pytest.mark.parametrize("depth", range(DEEPEST))
def test_a_failing_fork(suite, depth):
    run = run_with_a_failing_fork(suite, depth)
    explained(run, "Resource temporarily unavailable", DEEP)


def test_no_process_is_deeper_than_the_forks_that_are_made_to_fail(suite):
    run_with_a_failing_fork(suite, DEEPEST).expect(**DEEP)
    assert max(map(int, suite.notes("depths"))) == DEEPEST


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
    refused = []

    def refuse(process, **_):
        refused.append(process.pid)
        raise psutil.AccessDenied(1)

    monkeypatch.setattr(psutil.Process, "children", refuse)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in [process.pid for process in tree.descendants(os.getpid())]
    assert refused == [os.getpid()]
