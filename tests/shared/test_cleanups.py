"""A conftest's cleanups, exit handlers and exits, though the pytest process loads it too."""

import pytest


def test_a_cleanup_keeps_its_results_and_checks_only_them(suite):
    suite.write(
        """
        results = []
        def save():
            Path("results").write_text(str(results))
            assert results
        def pytest_configure(config): config.add_cleanup(save)
        @pytest.fixture
        def record(): return results.append
        """,
        name="conftest",
    )
    suite.write("def test_it(record): record(1)")
    suite.run("--xla-isolate=shared").expect(test_it="passed")
    assert (suite.path / "results").read_text() == "[1]"


@pytest.mark.parametrize("leave", ["os._exit", "_exit", "sys.exit"])
def test_an_unconfigure_that_ends_the_process_is_refused(suite, leave):
    suite.write(f"from os import _exit\ndef pytest_unconfigure(): {leave}(0)", name="conftest")
    suite.write("def test_it(): assert 0")
    run = suite.run("--xla-isolate=shared")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "a pytest_unconfigure hook ends the process" in run.output


def test_an_exit_that_a_conftest_has_wrapped_is_refused(suite):
    suite.write(
        """
        os._exit = lambda status, leave=os._exit: leave(status)
        def pytest_unconfigure(): os._exit(0)
        """,
        name="conftest",
    )
    suite.write("def test_it(): assert 0")
    assert suite.run("--xla-isolate=shared").code == pytest.ExitCode.USAGE_ERROR


def test_a_watchdog_for_the_exit_does_not_end_the_run(suite):
    suite.write(
        """
        def watch():
            await_note("begun")
            try: os._exit(0)
            finally: note("over")
        def pytest_unconfigure():
            if not Path("begun.txt").exists(): threading.Thread(target=watch, daemon=True).start()
        """,
        name="conftest",
    )
    suite.write("def test_it(): note('begun'); await_note('over'); assert 0")
    run = suite.run("--xla-isolate=shared").expect(test_it="failed")
    assert "SystemExit" not in run.output  # as a warning, which -Werror would raise


def test_an_exit_handler_keeps_its_results(suite):
    suite.write(
        """
        results = []
        def save(name): Path(name).write_text(str(results))
        def pytest_configure():
            atexit.register(os._exit, 0)
            atexit.register(save, "results")
            atexit.unregister(atexit.register(lambda: note("withdrawn", 1)))
        @pytest.fixture
        def record(): return results.append
        """,
        name="conftest",
    )
    suite.write("def test_it(record): record(1); assert 0")
    suite.run("--xla-isolate=shared").expect(test_it="failed")
    assert (suite.path / "results").read_text() == "[1]"
    assert not suite.notes("withdrawn")


def test_an_exit_handler_of_a_plugin_does_not_choose_the_exit_code(suite):
    suite.write(
        """
        status = [0]
        def pytest_sessionfinish(exitstatus): status[0] = exitstatus
        atexit.register(lambda: os._exit(status[0]))
        """,
        name="hasty",
    )
    suite.write("def test_it(): assert 0")
    run = suite.run("--xla-isolate=shared", "-ppytest_xla_isolate", PYTEST_ADDOPTS="-phasty")
    assert run.outcomes["test_it"] == "failed"
    assert run.code == 1


@pytest.mark.parametrize("later", ["atexit.register", "config.add_cleanup"])
def test_a_log_of_the_terminal_stays_open(suite, later):
    suite.write(
        f"""
        class Tee:
            def __init__(self, *files): self.files = files
            def write(self, text): return [file.write(text) for file in self.files][0]
            def __getattr__(self, name): return getattr(self.files[0], name)
        def pytest_configure(config):
            log = open("log.txt", "a")
            {later}(log.close)
            sys.stdout = Tee(sys.stdout, log)
        """,
        name="conftest",
    )
    suite.write("def test_it(): pass")
    suite.run("--xla-isolate=shared").expect(test_it="passed")
    assert " 1 passed " in suite.notes("log")[-1]


@pytest.mark.parametrize("later", ["atexit.register", "config.add_cleanup"])
def test_a_text_file_that_is_locked_or_a_pipe_is_closed_before_the_tests(suite, later):
    suite.write(
        f"""
        import fcntl
        def pytest_configure(config):
            lock = open("lock", "w")
            {later}(lock.close)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pipe = open(os.pipe()[1], "w")
            {later}(lambda: note("closed", pipe.closed))
            {later}(pipe.close)
        """,
        name="conftest",
    )
    suite.write("def test_it(): pass")
    suite.run("--xla-isolate=shared").expect(test_it="passed")
    assert suite.notes("closed") == ["True", "True"]
