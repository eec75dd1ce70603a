"""A test may use process groups and sessions, and still leaves nothing behind."""

import os
import pty
import signal

import pytest

from tests.harness import until

MODES = ["--xla-start=fork", "--xla-start=fresh", "--xla-isolate=imports"]


@pytest.mark.parametrize("mode", MODES)
def test_a_test_may_change_and_signal_its_group(suite, mode):
    suite.write("""
        def stray(): return subprocess.Popen(["sleep", "999"])
        def stop_the_group():
            child = stray()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(os.getpgrp(), signal.SIGTERM)
            assert child.wait() == -signal.SIGTERM
        @xla_isolated
        def test_group(): os.setpgrp(); os.setpgid(0, 0); stop_the_group(); stray()
        @xla_isolated
        def test_session(): os.setsid(); stray(); segfault()
        @xla_spawn(2)
        def test_ranks(xla_rank):
            if xla_rank: stop_the_group(); note("signalled")
            await_note("signalled")
    """)
    run = suite.run(mode).expect(test_group="passed", test_session="failed", test_ranks="passed")
    assert "SIGSEGV during call" in run.text("test_session")
    assert not suite.processes()


def test_a_hang_in_a_new_group_is_stopped(suite):
    suite.write("""
        @xla_isolated(timeout=1)
        def test_it(): os.setpgrp(); subprocess.Popen(["sleep", "999"]); hang()
    """)
    assert "timed out" in suite.run().expect(test_it="failed").text("test_it")
    assert not suite.processes()


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_new_group_ends_with_pytests(suite, name):
    suite.write("""
        @xla_isolated
        def test_it(request):
            request.addfinalizer(lambda: note("torn"))
            os.setpgrp(); subprocess.Popen(["sleep", "999"]); note("up"); hang()
    """)
    run = suite.start()
    until(lambda: suite.notes("up") or run.process.poll() is not None, "the test")
    assert suite.notes("up"), run.output
    os.killpg(run.process.pid, getattr(signal, name))
    assert run.wait().code != 0
    suite.wait_until_quiet()
    assert len(suite.notes("torn")) == (name == "SIGINT")


def test_the_debugger_reads_pytests_terminal_from_a_new_group(suite):
    suite.write("@xla_isolated\ndef test_it(): os.setpgrp(); secret = 7; assert 0")
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)

    def take_the_terminal():
        os.close(os.open(name, os.O_RDWR))

    try:
        run = suite.start("--pdb", popen={"stdin": terminal, "preexec_fn": take_the_terminal})
        until(lambda: "(Pdb)" in run.output, "the prompt")
        os.write(keyboard, b"p secret + 1000\nc\n")
        assert "1007" in run.wait().expect(test_it="failed").output
    finally:
        os.close(keyboard)
        os.close(terminal)
