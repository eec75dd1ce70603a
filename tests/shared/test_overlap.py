"""What the lasting process saves time by: it runs a test while the one before is reported."""

import signal

import pytest

SHARED = "--xla-isolate=shared"

# It passes for one of pytest's own plugins, which stay in the pytest process.
SLOW_REPORTER = """
    class Reporter:
        __module__ = "_pytest.reporter"
        def pytest_runtest_logfinish(self, nodeid):
            if nodeid.endswith("test_first"):
                note("reporting")
                await_note("go")
    def pytest_configure(config): config.pluginmanager.register(Reporter())
    """


def test_a_crash_during_the_reports_of_the_test_before_is_its_own(suite):
    suite.write(SLOW_REPORTER, name="conftest")
    suite.write(
        """
        def test_first(): print("words of the first")
        def test_second(): print("last words", flush=True); note("go"); segfault()
        def test_third(): pass
        """
    )
    run = suite.run(SHARED).expect(test_first="passed", test_second="failed", test_third="passed")
    assert "SIGSEGV" in run.text("test_second")
    assert "last words" in run.output
    assert "words of the first" not in run.output


def test_ctrl_c_during_those_reports_tears_down_the_test_that_has_begun(suite):
    suite.write(SLOW_REPORTER, name="conftest")
    suite.write(
        """
        @pytest.fixture
        def resource(): yield; note("torn down")
        def test_first(): pass
        def test_second(resource): note("begun"); hang()
        def test_third(): note("third")
        """
    )
    run = suite.start(SHARED)
    suite.await_note("reporting")
    suite.await_note("begun")
    run.process.send_signal(signal.SIGINT)
    assert run.wait().code == pytest.ExitCode.INTERRUPTED
    assert suite.notes("torn down")
    assert not suite.notes("third")


@pytest.mark.parametrize("option", ["-x", "--stepwise"])
def test_nothing_begins_after_a_failure_that_stops_the_run(suite, option):
    suite.write(
        """
        @pytest.fixture
        def broken(): yield; raise ValueError
        def test_first(): note("ran", 1)
        def test_second(broken): note("ran", 2)
        def test_third(): note("ran", 3)
        """
    )
    suite.run(SHARED, option)
    assert suite.notes("ran") == ["1", "2"]


def test_only_a_test_that_may_be_called_idle_pays_for_an_audit_hook(suite):
    suite.write(
        """
        hooks = []
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and hooks.append(event))
        def test_unmarked(): assert not hooks
        @xla_isolated(scope="session")
        def test_marked(): assert hooks
        """
    )
    suite.run(SHARED).expect(test_unmarked="passed", test_marked="passed")
