"""--xla-isolate=shared: the less usual ways in which a suite fails its run, against plain pytest."""

import pytest

SHARED = "--xla-isolate=shared"


def compare(suite, *options):
    plain, ours = suite.run("--xla-isolate=off", *options), suite.run(SHARED, *options)
    assert (ours.code, ours.outcomes) == (plain.code, plain.outcomes)
    return ours


@pytest.mark.parametrize(
    "hook",
    [
        "@pytest.fixture(autouse=True)\ndef check(request): request.session.testsfailed += 1",
        "def pytest_collection_finish(session): session.testsfailed += 1",
        "def pytest_collection_modifyitems(session): raise session.Failed('no')",
        "def pytest_runtestloop(session): raise session.Failed('no')",
        "@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(): yield; pytest.exit('no', 7)",
        "ran = []\ndef pytest_runtest_call(): ran.append(1)\n"
        "@pytest.hookimpl(wrapper=True)\ndef pytest_cmdline_main(): return (yield) + len(ran)",
    ],
    ids=["fixture", "collection", "selection", "own loop", "after the loop", "main"],
)
def test_a_hook_fails_the_run_without_a_failed_test(suite, hook):
    suite.write(hook, name="conftest")
    suite.write("def test_it(): pass")
    assert compare(suite).code != 0


@pytest.mark.parametrize("body", ["return True", "runs(session.items[0])"])
def test_a_loop_that_replaces_pytests_is_refused(suite, body):
    suite.write(
        "def runs(item): item.ihook.pytest_runtest_protocol(item=item, nextitem=None)",
        f"def pytest_runtestloop(session): {body}",
        name="conftest",
    )
    suite.write("def test_it(): note('ran')")
    run = suite.run(SHARED)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "conftest.py: its pytest_runtestloop replaces" in run.output
    assert not suite.notes("ran")


def test_a_loop_that_only_prepares_reaches_the_tests(suite):
    suite.write("def pytest_runtestloop(session): session.ready = True", name="conftest")
    suite.write("def test_it(request): assert request.session.ready")
    compare(suite).expect(test_it="passed")


def test_a_plugin_that_a_test_registers_has_its_say(suite):
    suite.write("""
        class Strict:
            def pytest_sessionfinish(self, session): session.exitstatus = 9
        def test_it(request): request.config.pluginmanager.register(Strict())
        @xla_isolated
        def test_own(): pass
    """)
    assert compare(suite, "-k", "not own").code == 9
    run = suite.run(SHARED).expect(test_it="passed", test_own="passed", run="failed")
    assert "test_it.Strict would act at the session's end" in run.text("run")


def test_a_conftest_can_fail_the_run_for_warnings_and_skipped_modules(suite):
    suite.write(
        """
        def pytest_sessionfinish(session):
            stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
            for kind in ("warnings", "skipped", "error"):
                note("seen", kind, [entry.nodeid for entry in stats.get(kind, ())])
            session.exitstatus = 9 if "warnings" in stats else 0
        """,
        name="conftest",
    )
    suite.write("pytest.skip('no', allow_module_level=True)", name="test_skipped")
    suite.write("import nothing", name="test_broken")
    suite.write("def test_it(): warnings.warn('old')")
    assert compare(suite, "--continue-on-collection-errors").code == 9
    assert suite.notes("seen")[3:] == suite.notes("seen")[:3]


def test_a_conftest_adds_to_the_header_where_warnings_are_errors(suite):
    suite.write("def pytest_report_header(start_path): return 'said so'", name="conftest")
    suite.write("def test_it(): pass")
    run = suite.run(SHARED, "-v", "-W", "error::UserWarning").expect(test_it="passed")
    assert run.output.count("said so") == 1


def test_a_failure_counts_once(suite):
    suite.write("def test_a(): assert 0\ndef test_b(): assert 0\ndef test_c(): pass")
    suite.run(SHARED, "--maxfail=2").expect(test_a="failed", test_b="failed")


def test_a_file_that_is_named_twice_runs_twice(suite):
    suite.write(
        """
        @pytest.fixture
        def own(): note("ran", "up"); yield; note("ran", "down")
        def test_it(own): pass
        """
    )
    assert suite.run(SHARED, "--keep-duplicates", "test_it.py", "test_it.py").code == 0
    assert suite.notes("ran") == ["up", "down"] * 2


def test_a_test_that_is_added_during_the_run_is_not_lost_in_silence(suite):
    suite.write(
        """
        def test_it(request):
            late = pytest.Function.from_parent(request.node.parent, name="late", callobj=test_it)
            request.session.items.append(late)
        """
    )
    assert "cannot run: test_it.py::late" in suite.run(SHARED).text("test_it")


def test_a_test_that_stops_the_run_leaves_its_process_to_finish(suite):
    suite.write(
        """
        def pytest_configure(config): config.log = open("ran.txt", "w")
        def pytest_runtest_setup(item): print(item.name, file=item.config.log, flush=True)
        def pytest_unconfigure(config): config.log.close()
        """,
        name="conftest",
    )
    suite.write("def test_a(request): request.session.shouldstop = 'enough'\ndef test_b(): pass")
    assert suite.run(SHARED).code == pytest.ExitCode.INTERRUPTED
    assert suite.notes("ran") == ["test_a"]
