"""Runs that take turns on one host, real or simulated."""

import signal

import pytest

from tests.harness import until

V4 = "--xla-simulate=v4-8"
HOLDER = """
    @xla_isolated(resets_tpu=True)
    def test_holder():
        note("holder", subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
        await_note("release")
"""


@pytest.fixture
def holder(suite):
    suite.write(HOLDER, name="test_holder")
    run = suite.start("test_holder.py")
    suite.await_note("holder")
    yield run
    suite.note("release")
    run.wait()


def test_a_wait_is_shown_and_counts_against_no_deadline(suite, holder):
    suite.write("@xla_isolated\ndef test_it(): assert Path('release.txt').exists()")
    run = suite.start("test_it.py", "-p", "timeout", "--timeout=2")
    until(lambda: f"held by pid {holder.process.pid}" in run.output, "the notice")
    suite.note("release")
    assert "test_holder.py::test_holder" in run.wait().expect(test_it="passed").output


def test_a_wait_ends_at_its_limit_and_skips_do_not_wait(suite, holder):
    suite.write("""
        pytestmark = xla_isolated
        def test_it(): note("ran")
        @pytest.mark.skipif(True, reason="no")
        def test_skipped(): pass
    """)
    run = suite.run("test_it.py", "--xla-lock-timeout=0.1")
    run.expect(test_it="failed", test_skipped="skipped")
    assert f"pid {holder.process.pid}" in run.text("test_it")
    off = suite.run("test_it.py", "--xla-lock-timeout=0", "--xla-isolate=off")
    off.expect(test_it="error", test_skipped="error")
    assert not suite.notes("ran")
    suite.run("test_it.py", "--xla-lock-timeout=0", V4).expect(
        test_it="passed", test_skipped="skipped"
    )


def test_ctrl_c_ends_a_wait(suite, holder):
    suite.write("@xla_isolated\ndef test_it(): pass")
    run = suite.start("test_it.py")
    until(lambda: list(suite.path.glob("locks/*/*/wait-*")), "a ticket")
    run.process.send_signal(signal.SIGINT)
    assert run.wait().code == pytest.ExitCode.INTERRUPTED
    assert not list(suite.path.glob("locks/*/*/wait-*"))


def test_a_killed_pytests_lease_lasts_until_its_processes_are_gone(suite, holder):
    suite.write("""
        @xla_isolated
        def test_it(): assert not os.path.exists("/proc/" + Path("holder.txt").read_text().strip())
    """)
    run = suite.start("test_it.py")
    until(lambda: list(suite.path.glob("locks/*/*/wait-*")), "a ticket")
    holder.process.kill()
    run.wait().expect(test_it="passed")


def test_tests_on_different_chips_run_side_by_side(suite):
    suite.write("""
        @pytest.mark.parametrize("i", range(2))
        @xla_isolated(devices=2)
        def test_it(i):
            note("chips", os.environ["TPU_VISIBLE_CHIPS"])
            await_note("chips", 2)
            assert host().chips == 4
    """)
    runs = [
        suite.start(V4, f"-k {i}", f"--xla-start={start}")
        for i, start in enumerate(["fork", "fresh"])
    ]
    assert [run.wait().code for run in runs] == [0, 0]
    assert sorted(suite.notes("chips")) == ["0,1", "2,3"]


def test_what_does_not_fit_the_host(suite):
    suite.write("assert host().name == 'v5e-4'", name="conftest")
    suite.write("""
        @xla_spawn(8)
        def test_ranks(): pass
        @xla_isolated(devices=5)
        def test_devices(): pass
        @xla_spawn(3)
        def test_no_mesh(): pass
    """)
    run = suite.run("--xla-simulate=V5litepod_4")
    run.expect(test_ranks="skipped", test_devices="skipped", test_no_mesh="failed")
    assert "needs 8 ranks, and this v5e-4 has 4 devices" in run.text("test_ranks")
    assert "nprocs can be 1, 2, 4" in run.text("test_no_mesh")
    assert "the host is CPU, simulating a v5e-4" in run.output


def test_an_unusable_lock_directory_runs_nothing(suite):
    suite.write("@xla_isolated\ndef test_it(): note('ran')")
    run = suite.run("--xla-lock-dir=pytest.ini/locks").expect(test_it="failed")
    assert "--xla-lock-dir" in run.text("test_it")
    assert not suite.notes("ran")


def test_only_a_busy_chip_is_retried(suite):
    suite.write("""
        pytestmark = xla_isolated
        BUSY = "TPU initialization failed: open(/dev/vfio/0): Device or resource busy"
        def test_first(): note("first"); raise RuntimeError(BUSY)
        def test_busy_once():
            note("once", os.getpid())
            if len(Path("once.txt").read_text().split()) == 1: raise RuntimeError(BUSY)
        def test_always_busy(): note("always", time.monotonic()); raise RuntimeError(BUSY)
        def test_still_busy(): note("still"); raise RuntimeError(BUSY)
        def test_crashes(): note("crashes"); print(BUSY, file=sys.stderr); segfault()
        def test_quotes_it(): note("quotes"); print(BUSY, file=sys.stderr); assert not BUSY
    """)
    run = suite.run(V4).expect(
        test_first="failed",
        test_busy_once="passed",
        test_always_busy="failed",
        test_still_busy="failed",
        test_crashes="failed",
        test_quotes_it="failed",
    )
    tries = {
        name: len(suite.notes(name)) for name in ("first", "once", "still", "quotes", "crashes")
    }
    assert tries == {"first": 1, "once": 2, "still": 1, "quotes": 1, "crashes": 1}
    assert float(suite.notes("always")[-1]) - float(suite.notes("always")[0]) > 28
    assert "test_busy_once: the chip was still busy" in run.output


@pytest.mark.xla
def test_the_test_that_took_the_runtime_in_the_pytest_process_is_named(suite):
    suite.write(
        """
        @xla_isolated
        def test_before(): pass
        def test_greedy(): torch_xla.device()
        def test_innocent(): pass
        @xla_isolated
        def test_after(): note("ran")
        """,
        xla=True,
    )
    run = suite.run(V4)
    assert (run.outcomes["test_before"], run.outcomes["test_after"]) == ("passed", "failed")
    assert "test_it.py::test_greedy started the torch_xla runtime" in run.text("test_after")
    assert not suite.notes("ran")
