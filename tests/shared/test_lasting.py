"""--xla-isolate=shared: which process runs what, and what a crash costs."""

import signal

import pytest

SHARED = "--xla-isolate=shared"
RAN = "def ran(request): note('ran', request.node.name, os.getpid())\nran = pytest.fixture(ran, autouse=True)"


def processes(suite):
    """The names of the tests, by process."""
    found = {}
    for name, pid in map(str.split, suite.notes("ran")):
        found.setdefault(pid, []).append(name)
    return list(found.values())


def rules(suite, text):
    (suite.path / "rules.toml").write_text(text)
    return "--xla-rules=rules.toml"


def test_one_process_imports_and_runs_everything(suite):
    suite.write(
        RAN,
        """
        def pytest_configure(): note("configured", os.getpid())
        @pytest.fixture(scope="session", autouse=True)
        def once(): note("fixture", "up"); yield; note("fixture", "down")
        """,
        name="conftest",
    )
    for name in "ab":
        suite.write(
            f"note('imported', os.getpid())\ndef test_{name}(): assert {name!r} == 'b'",
            name=f"test_{name}",
        )
    run = suite.run(SHARED).expect(test_a="failed", test_b="passed")
    assert processes(suite) == [["test_a", "test_b"]]
    assert suite.notes("fixture") == ["up", "down"]
    [ours, lasting] = suite.notes("configured")
    assert int(ours) == run.process.pid
    assert suite.notes("imported") == [lasting, lasting]


def test_a_crash_a_hang_and_a_memory_kill_each_cost_one_test_and_one_start(suite):
    suite.write(
        RAN,
        """
        note("imported")
        def test_a(): pass
        def test_crash(): print("last words"); segfault()
        @pytest.mark.timeout(1)
        def test_hang(): hang_in_c()
        def test_b(): pass
        def test_fat(): kept = b"x" * 600_000_000; hang()
        def test_c(): pass
        """,
    )
    run = suite.run(SHARED, rules(suite, '[[rule]]\nmatch = "*"\nmemory_limit = "400MB"'))
    run.expect(
        **dict.fromkeys(["test_a", "test_b", "test_c"], "passed"),
        **dict.fromkeys(["test_crash", "test_hang", "test_fat"], "failed"),
    )
    assert "SIGSEGV during call" in run.text("test_crash")
    assert "last words" in run.text("test_crash")
    assert "timed out after 1 s during call" in run.text("test_hang")
    assert "out of memory" in run.text("test_fat")
    assert len(suite.notes("imported")) == len(processes(suite)) == 4


@pytest.mark.parametrize("has_end_hooks", [False, True])
def test_a_crash_at_exit_is_red(suite, has_end_hooks):
    suite.write("def pytest_sessionfinish(): pass" * has_end_hooks, name="conftest")
    suite.write("def test_a(): atexit.register(os.abort)\ndef test_b(): pass")
    run = suite.run(SHARED)
    assert run.code == 1
    assert "SIGABRT at exit" in run.output


def test_a_module_that_ends_its_import_has_the_error(suite):
    suite.write("segfault()", name="test_crash")
    suite.write("hang()", name="test_hang")
    suite.write("sys.exit(0)", name="test_leave")
    suite.write("def test_a(): segfault()\ndef test_b(): pass", name="test_fine")
    option = rules(suite, '[[rule]]\nmatch = "test_hang.py"\ntimeout = 1')
    run = suite.run(SHARED, option, "--continue-on-collection-errors")
    errors = dict.fromkeys(["test_crash", "test_hang", "test_leave"], "error")
    run.expect(test_a="failed", test_b="passed", **errors)
    assert "SIGSEGV during import" in run.text("test_crash")
    assert "timed out" in run.text("test_hang")
    assert suite.run(SHARED, "test_crash.py", "test_fine.py").code == pytest.ExitCode.INTERRUPTED


def test_tests_with_equal_settings_run_together_and_marked_ones_last(suite):
    suite.write(
        RAN,
        """
        @xla_isolated
        def test_own(): pass
        def test_a(): assert "MODE" not in os.environ
        def test_x1(): assert os.environ["MODE"] == "x"
        def test_alone(): pass
        @xla_spawn(2)
        def test_ranks(): pass
        def test_b(): pass
        def test_x2(): pass
        """,
    )
    option = rules(
        suite,
        '[[rule]]\nmatch = "*::test_x*"\nenv = { MODE = "x" }\n'
        '[[rule]]\nmatch = "*::test_alone"\nscope = "function"',
    )
    assert suite.run(SHARED, option, "--xla-simulate=v4-8").code == 0
    together = [["test_a", "test_b"], ["test_x1", "test_x2"]]
    assert processes(suite) == [*together, ["test_own"], ["test_alone"], *[["test_ranks"]] * 2]


def test_an_import_that_gets_on_after_its_deadline_has_the_error(suite):
    late = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX, signal.SIGTERM])
        signal.sigwait([signal.SIGRTMAX])  # with which it is asked to leave
    """
    suite.write(late, name="test_a")
    suite.write("def test_next(): pass", name="test_b")
    option = rules(suite, '[[rule]]\nmatch = "test_a.py"\ntimeout = 0.1')
    run = suite.run(SHARED, option, "--continue-on-collection-errors")
    assert "timed out" in run.expect(test_a="error", test_next="passed").text("test_a")


def test_a_file_is_imported_only_under_the_env_that_a_rule_gives_it(suite):
    suite.write("assert 'MODE' not in os.environ\ndef test_usual(): pass", name="test_a")
    suite.write(
        """
        MODE = os.environ["MODE"]
        def test_both(): note("modes", MODE)
        if MODE == "y":
            def test_only(): pass
        """,
        name="test_b",
    )
    option = rules(suite, '[[rule]]\nmatch = "test_b.py"\nenv = [{ MODE = "x" }, { MODE = "y" }]')
    run = suite.run(SHARED, option)
    names = ["test_usual", "test_both[MODE=x]", "test_both[MODE=y]", "test_only[MODE=y]"]
    run.expect(**dict.fromkeys(names, "passed"))
    assert suite.notes("modes") == ["x", "y"]
    assert "collected 4 items" in run.output
    assert suite.run(SHARED, option, "test_a.py::test_usual", "test_b.py").outcomes == run.outcomes


def test_a_conftest_gets_the_cpu_only_in_the_pytest_process(suite):
    suite.write("note('platforms', os.environ['JAX_PLATFORMS'])", name="conftest")
    suite.write("def test_it(): assert 'XLA_ISOLATE_USERS_VARIABLES' not in os.environ")
    suite.run(SHARED, JAX_PLATFORMS="mine").expect(test_it="passed")
    assert suite.notes("platforms") == ["cpu", "mine"]
    suite.run(SHARED, "-p", "xdist", "-n1", JAX_PLATFORMS="mine").expect(test_it="passed")
    assert suite.notes("platforms")[2:] == ["cpu", "cpu", "mine"]


@pytest.mark.parametrize("extra", ["", "env={'A': 'b'}", "fresh=True"])
def test_scope_session_in_a_marker(suite, extra):
    for name in "ab":
        suite.write(
            RAN,
            f"""
            @xla_isolated(scope="session", {extra})
            def test_{name}(): pass
            @xla_isolated
            def test_{name}_alone(): pass
            """,
            name=f"test_{name}",
        )
    assert suite.run().code == 0
    assert processes(suite) == [["test_a", "test_b"], ["test_a_alone"], ["test_b_alone"]]


def test_scope_session_is_refused_where_files_are_kept_apart(suite):
    suite.write("@xla_isolated(scope='session')\ndef test_it(): pass")
    run = suite.run("--xla-isolate=imports").expect(test_it="error")
    assert "Use --xla-isolate=shared" in run.text("test_it")


def test_ranks_from_a_rule_last_from_file_to_file(suite):
    for name in "ab":
        suite.write(
            RAN, f"def test_{name}(xla_world_size): assert xla_world_size == 2", name=f"test_{name}"
        )
    option = rules(suite, '[[rule]]\nmatch = "*"\nnprocs = 2')
    suite.run(SHARED, option).expect(test_a="passed", test_b="passed")
    assert processes(suite) == [["test_a", "test_b"]] * 2


@pytest.mark.jax
def test_only_a_marker_or_a_rule_makes_a_test_use_the_device(suite):
    suite.write(
        "import jax\ndef test_free(): pass\ndef test_ruled(): pass\n@xla_isolated\ndef test_marked(): pass"
    )
    option = rules(
        suite,
        '[[rule]]\nmatch = "*"\ntimeout = 99\n[[rule]]\nmatch = "*::test_ruled"\nidle_ok = false',
    )
    run = suite.run(SHARED, option, "--xla-strict")
    run.expect(test_free="passed", test_ruled="failed", test_marked="failed")


def test_a_rerun_gets_a_new_process(suite):
    suite.write(
        RAN,
        """
        STATE = []
        def test_a(): STATE.append(1)
        @pytest.mark.flaky(reruns=1)
        def test_b(): assert not STATE
        def test_c(): pass
        """,
    )
    assert suite.run(SHARED, "-p", "rerunfailures").code == 0
    assert processes(suite) == [["test_a", "test_b"], ["test_b", "test_c"]]


def test_jobs_keep_files_together(suite):
    """The jobs keep in step, or one would run out and take over from the other."""
    for name, begun in {"a": 2, "b": 2, "c": 4, "d": 4}.items():
        suite.write(
            RAN,
            f"""
            def test_{name}1(): note("begun"); await_note("begun", {begun})
            def test_{name}2(): pass
            """,
            name=f"test_{name}",
        )
    assert suite.run(SHARED, "--xla-jobs=2").code == 0
    found = processes(suite)
    assert len(found) == 2
    for name in "abcd":
        assert any({f"test_{name}1", f"test_{name}2"} <= {*names} for names in found)


def test_one_file_is_cut_so_that_no_chip_is_idle(suite):
    suite.write(
        RAN,
        """
        @pytest.mark.parametrize("n", range(8))
        def test_it(n): note("begun"); await_note("begun", 4)
        """,
    )
    option = rules(suite, '[[rule]]\nmatch = "*"\ndevices = 1')
    assert suite.run(SHARED, option, "--xla-simulate=v4-8", "--xla-jobs=auto").code == 0
    assert [*map(len, processes(suite))] == [2] * 4


def test_jobs_that_each_need_the_whole_host_start_one_process(suite):
    for name in "ab":
        suite.write(RAN, f"def test_{name}(): pass", name=f"test_{name}")
    assert suite.run(SHARED, "--xla-simulate=v4-8", "--xla-jobs=4").code == 0
    assert processes(suite) == [["test_a", "test_b"]]


def test_xdists_workers_take_turns_on_a_tpu(suite):
    suite.write("@pytest.mark.parametrize('n', range(6))\ndef test_it(n): n == 3 and segfault()")
    run = suite.run(SHARED, "-p", "xdist", "-n2", "--xla-simulate=v4-8")
    assert sorted(run.outcomes.values()) == ["failed", *["passed"] * 5]


@pytest.mark.parametrize("where", ["wait()", "def test_it(fixture): wait()"])
def test_ctrl_c(suite, where):
    suite.write(
        """
        def wait(): note("waiting"); hang()
        @pytest.fixture(scope="session")
        def fixture(): yield; note("freed")
        """,
        where,
    )
    run = suite.start(SHARED)
    suite.await_note("waiting")
    run.process.send_signal(signal.SIGINT)
    assert run.wait().code == pytest.ExitCode.INTERRUPTED
    assert len(suite.notes("freed")) == ("fixture" in where)
