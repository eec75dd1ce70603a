"""Isolated tests on the real torch_xla. An import is slow, so each run checks several things."""

import pytest

pytestmark = pytest.mark.xla


def test_forks_of_a_process_that_has_used_openmp(suite):
    suite.write(
        """
        torch.set_num_threads(2)
        torch.ones(2**16).add(1)
        PID = os.getpid()
        def work(device): assert torch.ones(2**16).add(1).to(device).sum().item() == 2**17
        def test_in_process(): work("xla")
        @xla_isolated
        def test_spmd():
            assert os.getpid() != PID or torch.__version__ < "2.7"
            assert not torch_xla._XLAC._xla_runtime_is_initialized()
            xr.use_spmd()
            work("xla")
        @xla_isolated
        def test_not_spmd(xla_device, xla_rank, xla_world_size):
            assert not xr.is_spmd() and (xla_rank, xla_world_size) == (0, 1)
            work(xla_device)
        @xla_isolated
        def test_error_in_the_exit_hook(xla_device):
            def fail(): raise RuntimeError("late" + " error")
            torch_xla._XLAC._prepare_to_exit = fail
        """,
        xla=True,
    )
    run = suite.run().expect(
        test_in_process="passed",
        test_spmd="passed",
        test_not_spmd="passed",
        test_error_in_the_exit_hook="failed",
    )
    assert "exit code 1 at exit" in run.text("test_error_in_the_exit_hook")
    assert "late error" in run.text("test_error_in_the_exit_hook")


def test_an_openmp_pool_that_cannot_be_ended_is_named(suite):
    suite.write("""
        import torch
        from pytest_xla_isolate._process import openmp
        openmp.end_pools = lambda: None  # as with torch 2.6
        torch.set_num_threads(2)
        torch.ones(2**16).add(1)
        @xla_isolated(timeout=100)
        def test_it(): assert torch.ones(2**16).add(1).sum().item() == 2**17
    """)
    run = suite.run().expect(test_it="passed")
    assert "test_it.py started the native thread" in run.output


def test_a_runtime_started_at_import_is_named(suite):
    suite.write(
        """
        DEVICE = torch_xla.device()
        @xla_isolated
        def test_it(): assert torch.ones(2, device=DEVICE).sum().item() == 2
        """,
        xla=True,
    )
    assert "test_it.py started the torch_xla runtime" in suite.run().expect(test_it="passed").output


def test_torch_xla_imported_by_the_fixture_alone(suite):
    suite.write("""
        @xla_isolated
        def test_it(xla_device):
            import torch
            assert torch.ones(2, device=xla_device).sum().item() == 2
        def test_pytest_process(): assert "torch" not in sys.modules
    """)
    suite.run().expect(test_it="passed", test_pytest_process="passed")


def test_a_release_that_is_too_old_is_refused(suite):
    suite.write(
        """
        torch_xla.__version__ = "2.5.1"
        @xla_isolated
        def test_isolated(): note("ran")
        def test_plain(): pass
        """,
        xla=True,
    )
    run = suite.run().expect(test_isolated="error", test_plain="passed")
    assert "torch_xla 2.5.1 is too old" in run.text("test_isolated")
    assert "2.6 to 2.9" in run.text("test_isolated")
    assert not suite.notes("ran")


def test_a_newer_release_runs_as_far_as_it_can(suite):
    suite.write(
        """
        torch_xla.__version__ = "2.10.0+git1234"
        del torch_xla._XLAC._xla_all_to_all
        @xla_isolated
        def test_isolated(xla_device): assert torch.ones(1, device=xla_device).item() == 1
        @xla_spawn(2)
        def test_ranks(): pass
        """,
        xla=True,
    )
    run = suite.run().expect(test_isolated="passed", test_ranks="failed")
    assert "torch_xla 2.10.0+git1234 is newer than the 2.9" in run.output
    assert "_XLAC has no _xla_all_to_all" in run.text("test_ranks").partition("\n")[0]


def test_inductors_compile_pool_is_no_excuse(suite):
    """Importing torch_xla 2.7 or 2.8 starts it: a thread, and another Python program."""
    suite.write(
        """
        from torch._inductor.async_compile import AsyncCompile
        torch._inductor.config.compile_threads = 2
        def forget(test):
            def wrapper(): AsyncCompile.process_pool()
            return wrapper
        @xla_isolated
        @forget
        def test_forgotten(): pass
        @xla_isolated
        def test_idle(): AsyncCompile.process_pool()
        @xla_isolated(memory_limit="100MB", idle_ok=True)
        def test_not_charged(): AsyncCompile.process_pool().submit(int).result()
        """,
        xla=True,
    )
    run = suite.run("--xla-strict").expect(
        test_forgotten="failed", test_idle="failed", test_not_charged="passed"
    )
    assert "never ran" in run.text("test_forgotten")
    assert "never used the device" in run.text("test_idle")
    assert "left processes behind" not in run.output


def test_pt_xla_debug_has_a_file_for_each_fork_and_sees_no_frame_of_ours(suite):
    suite.write(
        """
        @pytest.mark.parametrize("n", range(2))
        def test_it(n): note("file", os.environ["XLA_FNTRACKER_FILE"])
        def test_the_cause_of_a_compile(capfd):
            torch.compile(lambda x: x * 100, backend="openxla")(torch.ones(2, device="xla"))
            assert "dynamo is compiling a FX graph to HLO" in capfd.readouterr().err
        """,
        xla=True,
    )
    run = suite.run("--xla-isolate=imports", PT_XLA_DEBUG="1")
    assert (run.code, len(set(suite.notes("file")))) == (0, 2), run.output
    assert not list(suite.tmp.glob("*.ptxla"))


def test_work_in_a_bare_fork_counts(suite):
    suite.write(
        """
        def in_a_fork(work):
            if (pid := os.fork()) == 0:
                work()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        @xla_isolated
        def test_computes(): in_a_fork(lambda: (torch.ones(2, device="xla") * 2).cpu())
        @xla_isolated
        def test_idle(): in_a_fork(int)
        """,
        xla=True,
    )
    run = suite.run("--xla-strict").expect(test_computes="passed", test_idle="failed")
    assert "never used the device" in run.text("test_idle")
