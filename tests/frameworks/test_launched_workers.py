"""A worker of a test's own xmp.spawn that exits with 0, or skips, hides no failure."""

import pytest


@pytest.mark.xla
def test_a_worker_that_ends_early_hides_no_failure(suite):
    suite.write(
        """
        from pytest_xla_isolate._frameworks.torch_xla import tpu_launch

        on_two_ranks = xla_isolated(devices=2, exitcode=0)

        def launch(worker, *args):
            torch_xla.launch(worker, args, start_method="fork")

        def all_exit(rank):
            note("ended", rank)
            sys.exit(0)

        def one_fails_later(rank, ending):
            if rank == 0:
                raise ending
            with pytest.raises(RankLeft):
                xm.rendezvous("until rank 0 has ended")
            raise ValueError("rank 1 is wrong")

        def one_is_needed(rank):
            if rank == 0:
                sys.exit(0)
            xm.rendezvous("all")

        def one_skips(rank):
            raise unittest.SkipTest("rank 1 did not run") if rank else SystemExit(0)

        def a_closure_fails(rank):
            xm.add_step_closure(int, ("no number",))
            sys.exit(0)

        def one_fails(rank):
            raise ValueError("rank 1 is wrong") if rank else SystemExit(0)

        @on_two_ranks
        def test_all_exit(): launch(all_exit)
        @on_two_ranks
        def test_exit(): launch(one_fails_later, SystemExit(0))
        @on_two_ranks
        def test_skip(): launch(one_fails_later, unittest.SkipTest("not here"))
        @on_two_ranks
        def test_needed(): launch(one_is_needed)
        @on_two_ranks
        def test_one_skips(): launch(one_skips)
        @on_two_ranks
        def test_closure(): launch(a_closure_fails)

        # A TPU host wraps torch_xla's own launcher, which on the CPU has a thread for each rank.
        def launch_natively(worker):
            os.environ["CPU_NUM_DEVICES"] = "2"
            tpu_launch.install([{}])
            launch(worker)

        @xla_isolated(exitcode=0)
        def test_native_all_exit(): launch_natively(all_exit)
        @xla_isolated(exitcode=0)
        def test_native_exit(): launch_natively(one_fails)
        @xla_isolated(exitcode=0)
        def test_native_closure(): launch_natively(a_closure_fails)
        """,
        xla=True,
    )
    run = suite.run().expect(
        test_all_exit="passed",
        test_exit="failed",
        test_skip="failed",
        test_needed="failed",
        test_one_skips="skipped",
        test_closure="failed",
        test_native_all_exit="passed",
        test_native_exit="failed",
        test_native_closure="failed",
    )
    assert sorted(suite.notes("ended")) == ["0", "0", "1", "1"]
    for name in ("test_exit", "test_skip", "test_native_exit"):
        assert "ValueError: rank 1 is wrong" in run.text(name)
    assert "rank 0 finished its test" in run.text("test_needed")
    for name in ("test_closure", "test_native_closure"):
        assert "ValueError: invalid literal" in run.text(name)
