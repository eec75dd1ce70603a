"""A test's verdict and deadline do not depend on how far other ranks or jobs have got."""

import pytest

APART = """
    def lag(rank):
        if rank: time.sleep(0.6)  # longer than ranks are given to fail alike
"""


def test_a_failed_teardown_is_an_error_once_every_call_has_ended(suite):
    suite.write(
        APART,
        """
        pytestmark = xla_spawn(2)
        @pytest.fixture
        def broken(): yield; raise OSError("in its " + "teardown")
        @pytest.fixture
        def late(xla_rank): yield; lag(xla_rank); raise OSError
        @pytest.fixture
        def on_one(xla_rank): yield; assert not xla_rank
        @pytest.fixture
        def stuck(xla_rank): yield; assert xla_rank; hang()

        def test_late_call(broken, xla_rank): lag(xla_rank)
        def test_late_teardown(late): pass
        def test_one_teardown(on_one): pass
        def test_stuck_teardown(stuck): pass
        def test_late_failure(broken, xla_rank): lag(xla_rank); assert not xla_rank
        def test_late_crash(broken, xla_rank): lag(xla_rank); xla_rank and segfault()
        @xla_spawn(2, timeout=2)
        def test_endless_call(broken, xla_rank): xla_rank and hang()
        """,
    )
    errors = ["test_late_call", "test_late_teardown", "test_one_teardown", "test_stuck_teardown"]
    failures = ["test_late_failure", "test_late_crash", "test_endless_call"]
    run = suite.run().expect(**dict.fromkeys(errors, "error"), **dict.fromkeys(failures, "failed"))
    assert "3 failed, 4 passed, 4 errors" in run.output
    assert run.text("test_one_teardown").startswith("rank 1: failed during teardown")
    assert "rank 1: failed during call" in run.text("test_late_failure")
    assert "rank 1: timed out after 2 s during call" in run.text("test_endless_call")


def test_so_it_is_for_ranks_that_are_threads(suite):
    suite.write("""
        @pytest.fixture
        def broken(): yield; raise OSError
        @xla_spawn(2)
        def test_it(broken): pass
    """)
    assert "1 passed, 1 error" in suite.run("--xla-simulate=v3-8").expect(test_it="error").output


@pytest.mark.parametrize(("name", "code"), [("test_overruled", 0), ("test_also_fails", 1)])
def test_a_hooks_failure_under_an_xfail_mark_counts_as_in_plain_pytest(suite, name, code):
    """pytest shows a failed report that has ``wasxfail``, but leaves it out of its exit code."""
    hook = """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(call):
            report = yield
            if call.when == "call" and report.passed:
                report.outcome, report.longrepr = "failed", "overruled"
            return report
    """
    suite.write(hook, name="conftest")
    suite.write(
        APART,
        """
        pytestmark = [xla_spawn(2), pytest.mark.xfail(raises=KeyError)]
        def test_overruled(xla_rank): lag(xla_rank)
        def test_also_fails(xla_rank): lag(xla_rank); assert not xla_rank
        """,
    )
    run = suite.run("-k", name)
    assert (run.code, "1 failed" in run.output) == (code, True), run.output


def test_other_deadlines_are_kept_while_pystack_runs(suite):
    tool = """
        if sys.argv[-1] == Path("first.txt").read_text().strip():
            await_note("torn_down")
        sys.exit(1)
    """
    suite.write(tool, name="pystack")
    suite.write("""
        from pytest_xla_isolate._process import snapshot
        snapshot._NATIVE_LIMITS = snapshot._NATIVE_LIMITS._replace(still=60, wall=60)
        @pytest.fixture
        def noted(): yield; note("torn_down")
        @xla_isolated(timeout=2)
        def test_first(): note("first", os.getpid()); hang()
        @xla_isolated(timeout=3)
        def test_second(noted): hang()
    """)
    run = suite.run("--xla-jobs=2").expect(test_first="failed", test_second="failed")
    assert "it exited and printed nothing" in run.text("test_first")
