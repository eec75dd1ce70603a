"""Workers from multiprocessing's ``forkserver``, the default since Python 3.14, are followed."""

import re

import pytest

WORKERS = """
    import functools, multiprocessing
    def start(target, *args):
        worker = multiprocessing.get_context("forkserver").Process(target=target, args=args)
        worker.start()
        return worker
    def run(target, *args):
        (worker := start(target, *args)).join()
        assert worker.exitcode == 0
"""


def test_a_workers_fate_is_reported(suite):
    suite.write(
        WORKERS,
        """
        def call(name): globals()[name].__wrapped__()
        def in_a_worker(target):
            return lambda test: functools.wraps(test)(lambda: run(target, test.__name__))
        def waits(): note("waits"); hang_in_c()
        def stays(): note("left", os.getpid()); hang()
        pytestmark = xla_isolated
        @in_a_worker(call)
        def test_entered(): pass
        @in_a_worker(str)
        def test_not_entered(): pass
        def test_crash(): run(segfault)
        @pytest.fixture
        def waiting(): start(waits); await_note("waits")
        @pytest.mark.timeout(0.5, func_only=True)
        def test_hang(waiting): hang_in_c()
        def test_leaves():
            multiprocessing.process._children.discard(start(stays)); await_note("left")
        def test_tidy(): run(int)
        """,
    )
    run = suite.run("-p", "pytest_timeout").expect(
        **dict.fromkeys(["test_entered", "test_leaves", "test_tidy"], "passed"),
        **dict.fromkeys(["test_not_entered", "test_crash", "test_hang"], "failed"),
    )
    assert re.match(
        r"SIGSEGV.*a process that the test started.*in segfault", run.text("test_crash"), re.S
    )
    assert re.search(r"A process that it started, pid \d+:.*in waits", run.text("test_hang"), re.S)
    assert re.search(rf"pid {suite.notes('left')[0]}: \S+ \(a worker of multi", run.output)
    assert "test_tidy left" not in run.output


def test_a_server_that_pytest_has_started_is_not_the_tests(suite):
    suite.write(WORKERS, "def pytest_configure(): run(int)", name="conftest")
    suite.write(WORKERS, "@xla_isolated\ndef test_it(): run(int)")
    suite.run("--xla-start=fork").expect(test_it="passed")


@pytest.mark.jax
def test_a_workers_use_of_the_device_counts(suite):
    suite.write(
        WORKERS,
        """
        import jax
        pytestmark = xla_isolated
        def compute(): (jax.numpy.ones(2) + 1).block_until_ready()
        def test_busy(): run(compute)
        def test_idle(): run(int)
        def in_a_thread(): threading.Timer(0.1, compute).start()
        def test_late_thread():
            (worker := multiprocessing.get_context("spawn").Process(target=in_a_thread)).start()
            worker.join()
        """,
    )
    suite.run("--xla-strict").expect(
        test_busy="passed", test_idle="failed", test_late_thread="passed"
    )
