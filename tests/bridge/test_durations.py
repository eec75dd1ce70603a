"""A test's durations cover its processes from their start to their exit."""

import pytest

RECORD = """
    os.environ.setdefault("PYTEST_PID", str(os.getpid()))
    if os.environ["PYTEST_PID"] != str(os.getpid()): time.sleep(0.3)
    os.register_at_fork(after_in_child=lambda: time.sleep(0.3))
    def pytest_runtest_logreport(report):
        note("times", report.head_line, report.when, report.duration, report.start, report.stop)
"""


def durations(suite):
    found = {}
    for name, when, *numbers in map(str.split, suite.notes("times")):
        duration, start, stop = map(float, numbers)
        assert stop - start == pytest.approx(duration, abs=0.001)
        found[name, when] = duration
    return found


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_setup_has_the_start_and_teardown_the_exit(suite, start):
    suite.write(RECORD, name="conftest")
    suite.write("@xla_isolated\ndef test_it(): atexit.register(time.sleep, 0.5)")
    run = suite.run(f"--xla-start={start}").expect(test_it="passed")
    seconds = durations(suite)
    assert seconds["test_it", "setup"] >= 0.3
    assert seconds["test_it", "teardown"] >= 0.5
    assert float(run.cases[0].get("time")) == pytest.approx(sum(seconds.values()), abs=0.01)


def test_other_ranks_and_other_endings(suite):
    suite.write(RECORD, name="conftest")
    suite.write("""
        @xla_spawn(2)
        def test_ranks(xla_rank): time.sleep(xla_rank)
        @xla_isolated
        def test_crash(): time.sleep(0.5); segfault()
        @xla_isolated
        def test_exit(): atexit.register(os.abort); atexit.register(time.sleep, 0.5)
    """)
    suite.run().expect(test_ranks="passed", test_crash="failed", test_exit="failed")
    seconds = durations(suite)
    assert sum(n for (name, _), n in seconds.items() if name == "test_ranks") >= 1
    assert seconds["test_crash", "call"] >= 0.5
    assert seconds["test_exit", "teardown"] >= 0.5
