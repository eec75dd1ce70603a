"""An expected failure on one rank hides nothing that another would have had."""

import pytest

from pytest_xla_isolate._controller.waiting import Standstill, WaitDetector
from pytest_xla_isolate._process.snapshot import Glimpse


@pytest.mark.parametrize("host", [[], ["--xla-simulate=v3-8"]], ids=["processes", "threads"])
def test_the_others_go_on(suite, host):
    suite.write("""
        pytestmark = [xla_spawn(2, timeout=0), pytest.mark.xfail(raises=ValueError)]
        def later(rank):
            if rank == 0: raise ValueError
            time.sleep(1.5)  # longer than a rank that is being stopped is given
        def test_passes(xla_rank): later(xla_rank); note("done")
        def test_fails(xla_rank): later(xla_rank); raise KeyError
        def test_crashes(xla_rank): later(xla_rank); segfault()
        @xla_spawn(2, timeout=4)
        def test_hangs(xla_rank): later(xla_rank); hang()
    """)
    run = suite.run(*host)
    run.expect(
        test_passes="xfailed", test_fails="failed", test_crashes="failed", test_hangs="failed"
    )
    assert suite.notes("done") == [""]
    assert run.text("test_fails").startswith("rank 1: failed during call: KeyError")
    assert "rank 1: SIGSEGV during call" in run.text("test_crashes")
    assert "rank 1: timed out after 4 s" in run.text("test_hangs")
    assert run.text("test_hangs").count("in test_hangs") == 1


def test_nor_does_an_expected_crash(suite):
    suite.write("""
        pytestmark = [xla_spawn(2, timeout=0), pytest.mark.xfail(raises=ProcessCrashed)]
        def test_fails(xla_rank): xla_rank or segfault(); time.sleep(1.5); raise KeyError
        def test_waits(xla_rank): xla_rank or segfault(); wait_for_a_peer()
    """)
    run = suite.run().expect(test_fails="failed", test_waits="xfailed")
    assert run.text("test_fails").startswith("rank 1: failed during call: KeyError")


def test_threads_that_wait_are_stopped(suite):
    suite.write("""
        @pytest.mark.xfail
        @xla_spawn(4, timeout=0)
        def test_it(xla_rank): assert xla_rank; wait_for_a_peer()
    """)
    suite.run("--xla-simulate=v3-8").expect(test_it="xfailed")


@pytest.mark.xla
def test_a_rank_that_waits_in_the_real_torch_distributed(suite):
    suite.write(
        """
        @pytest.mark.xfail(raises=ValueError)
        @xla_spawn(2, timeout=0)
        def test_it(xla_rank, tmp_path):
            if xla_rank == 0: raise ValueError
            store = torch.distributed.FileStore(str(tmp_path / "store"), 2)
            torch.distributed.init_process_group("gloo", store=store, rank=1, world_size=2)
        """,
        xla=True,
    )
    suite.run(GLOO_SOCKET_IFNAME="lo").expect(test_it="xfailed")


@pytest.mark.parametrize(
    ("on_a_tpu", "seconds", "cpu", "stacks", "waits"),
    [
        (True, 31, 0.5, "here", Standstill.FOR_A_PEER),
        (True, 20, 0.5, "here", None),
        (True, 31, 25, "here", Standstill.UNEXPLAINED),  # it may be compiling
        (True, 31, 0.5, "further on", None),
        (False, 999, 0, "here", Standstill.UNEXPLAINED),
        (False, 1, 0, "here", Standstill.UNEXPLAINED),
        (False, 1, 1, "here", None),
    ],
)
def test_only_on_a_tpu_is_a_long_standstill_a_wait(on_a_tpu, seconds, cpu, stacks, waits):
    detector = WaitDetector(on_a_tpu)
    assert detector.standstill([Glimpse("here", 0)], 0) is None
    assert detector.standstill([Glimpse(stacks, cpu)], seconds) is waits
