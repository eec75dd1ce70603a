"""pdb among ranks."""

import subprocess
import sys

import pytest

from tests.harness import until


def answer(suite, *options):
    """Start a run, and type at its prompt once the test's deadline has surely passed."""
    run = suite.start(*options, popen={"stdin": subprocess.PIPE})
    until(lambda: "(Pdb)" in run.output, "the prompt")
    suite.await_note("late")
    run.process.communicate(b"p secret + 1000\nc\n")
    return run.wait()


LATE = """
    def note_late(): time.sleep(3); note("late")
    @pytest.fixture(autouse=True)
    def clock(): threading.Thread(target=note_late, daemon=True).start()
    pytestmark = xla_spawn(2, timeout=2)
"""


@pytest.mark.parametrize("host", [[], ["--xla-simulate=v3-8"]], ids=["processes", "threads"])
def test_the_first_rank_to_ask_gets_the_terminal(suite, host):
    suite.write(
        LATE,
        """
        def test_it(xla_rank):
            secret = 40 + xla_rank
            if xla_rank == 0: await_note("late")
            breakpoint()
            note("past", xla_rank)
        """,
    )
    run = answer(suite, *host).expect(test_it="passed")
    assert "rank 1 (Pdb)" in run.output
    assert "1041" in run.output
    assert "rank 0 (Pdb)" not in run.output
    assert sorted(suite.notes("past")) == ["0", "1"]


def test_the_deadline_comes_back(suite):
    suite.write(LATE, "def test_it(xla_rank, secret=0): xla_rank and breakpoint(); hang()")
    assert "timed out after 2 s" in answer(suite).expect(test_it="failed").text("test_it")


def test_the_end_of_the_input_leaves_the_prompt(suite):
    suite.write("""
        @pytest.fixture
        def stuck(): yield; hang()
        @xla_spawn(2, timeout=2)
        def test_it(xla_rank, stuck): xla_rank and breakpoint()
    """)
    run = suite.run("--pdb")
    # As in plain pytest: since Python 3.14 it means "quit", which ends the run.
    code, says = (2, "Quitting debugger") if sys.version_info >= (3, 14) else (1, "BdbQuit")
    assert (run.code, run.outcomes) == (code, {"test_it": "failed"}), run.output
    assert says in run.text("test_it")


def test_a_threads_failure_waits_for_its_siblings_prompt(suite):
    suite.write(
        LATE,
        """
        def test_it(xla_rank, secret=7):
            if xla_rank: breakpoint(); return
            time.sleep(1); assert False
        """,
    )
    assert "1007" in answer(suite, "--xla-simulate=v3-8").expect(test_it="failed").output


def test_another_ranks_failure_waits_for_the_prompt(suite):
    suite.write(
        LATE,
        """
        def test_it(xla_rank, secret=7):
            if xla_rank: breakpoint(); return
            await_note("late"); segfault()
        """,
    )
    run = answer(suite).expect(test_it="failed")
    assert "1007" in run.output
    assert run.text("test_it").startswith("rank 0: SIGSEGV")


def test_post_mortem(suite):
    suite.write(LATE, "def test_it(xla_rank, secret=7): assert not xla_rank; hang()")
    run = answer(suite, "--pdb").expect(test_it="failed")
    assert "rank 1 (Pdb) 1007" in run.output
