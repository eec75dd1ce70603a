"""The steps before a test, and the layers that are kept of them."""

import pytest

POOL = """
    import concurrent.futures
    pool = concurrent.futures.ThreadPoolExecutor(1, "loader")
    pool.submit(int).result()
    @xla_isolated
    def test_pool(): assert pool.submit(int, "3").result(20) == 3
"""


def test_a_fork_sees_the_state_that_collection_left(suite):
    suite.write("""
        import multiprocessing, random, tempfile
        note("import")
        random.seed(7)
        seen = []
        directory = tempfile.TemporaryDirectory()
        def test_plain(): seen.append(random.random())
        @xla_isolated
        def test_forked():
            assert not seen and random.random() == random.Random(7).random()
            multiprocessing.set_start_method("spawn")
        def test_after(): assert os.path.isdir(directory.name)
    """)
    suite.run().expect(test_plain="passed", test_forked="passed", test_after="passed")
    assert len(suite.notes("import")) == 1


def test_files_opened_at_import(suite):
    (suite.path / "data").write_text("content")
    suite.write("""
        vars(os).pop("memfd_create", None)  # as in conda's Python
        source, log = open("data"), open("log", "w")
        log.write("0")
        @pytest.mark.parametrize("i", "12")
        @xla_isolated
        def test_it(i):
            assert source.read() == "content"
            log.write(i)
    """)
    assert suite.run().code == 0
    assert (suite.path / "log").read_text() == "012"


def test_a_thread_started_at_import_is_named(suite):
    suite.write(POOL)
    assert (
        "test_it.py started the thread 'loader_0'" in suite.run().expect(test_pool="passed").output
    )


def test_threads_of_other_plugins_do_not_prevent_a_fork(suite):
    suite.write("PID = os.getpid()\n@xla_isolated\ndef test_it(): assert os.getpid() != PID")
    for workers in ("-n0", "-n1"):
        suite.run("-p", "xdist", "-p", "rerunfailures", workers).expect(test_it="passed")


def test_a_test_that_a_new_interpreter_cannot_find_fails(suite):
    suite.write("""
        pytestmark = xla_isolated(fresh=True)
        @pytest.mark.parametrize("kind", [type(f"Of{os.getpid()}", (), {})])
        def test_it(kind): pass
    """)
    run = suite.run()
    [(name, outcome)] = run.outcomes.items()
    assert outcome == "failed"
    assert "collected 0 tests" in run.text(name)


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ("segfault()", "SIGSEGV during import"),
        ("1 / 0", "ZeroDivisionError"),
        ("pytest.importorskip('no_')", "no_"),
    ],
)
def test_trouble_while_a_new_interpreter_imports(suite, trouble, says):
    suite.write(
        f"if 'BAD' in os.environ: {trouble}", "@xla_isolated(env={'BAD': 1})\ndef test_it(): pass"
    )
    assert says in suite.run().expect(test_it="failed").text("test_it")


@pytest.mark.parametrize("marker", ["xla_isolated(fresh=True)", "xla_spawn(2)"])
def test_an_import_that_draws_other_parameters_gets_the_listed_ones(suite, marker):
    suite.write(f"""
        @pytest.mark.parametrize("n", [os.getpid(), -os.getpid()])
        @pytest.mark.parametrize("config", [{{"at": time.time_ns()}}, {{"at": 0}}])
        @{marker}
        def test_it(request, n, config): note("seen", request.node.name, n, config["at"])
    """)
    run = suite.run()
    assert [*run.outcomes.values()] == ["passed"] * 4, run.output
    seen = {tuple(line.split()) for line in suite.notes("seen")}
    assert sorted(name for name, _, _ in seen) == sorted(run.outcomes)
    assert all(
        name.endswith(f"-{n}]") and ("config1" in name) == (at == "0") for name, n, at in seen
    )


def test_a_crash_while_a_layer_is_made_fails_the_test_that_waits_for_it(suite):
    suite.write("""
        if "A" in os.environ and not Path("crashed.txt").exists(): note("crashed"); segfault()
        pytestmark = xla_isolated(env={"A": 1})
        def test_first(): pass
        def test_second(): pass
    """)
    run = suite.run().expect(test_first="failed", test_second="passed")
    assert run.text("test_first").startswith("SIGSEGV during import")


def test_a_slow_import_is_not_taken_from_the_tests_deadline(suite):
    suite.write("time.sleep(2)\n@xla_spawn(2, timeout=1.5)\ndef test_it(): pass")
    suite.run().expect(test_it="passed")


def test_a_new_interpreter_has_no_variable_from_another_files_import(suite):
    suite.write(
        "os.environ['FROM_CONFTEST'] = os.environ.get('FROM_CONFTEST', '') + 'x'", name="conftest"
    )
    suite.write("os.environ['FROM_A'] = '1'", name="test_a")
    suite.write("""
        @xla_isolated(fresh=True)
        def test_it(): assert "FROM_A" not in os.environ and os.environ["FROM_CONFTEST"] == "xx"
    """)
    suite.run().expect(test_it="passed")


@pytest.mark.parametrize("mode", ["all", "imports"])
def test_an_exit_check_runs_after_each_test(suite, mode):
    suite.write("""
        open_handles = []
        atexit.register(lambda: open_handles and os._exit(3))
        def test_tidy(): pass
        def test_leaks(): open_handles.append(1)
        def test_tidy_again(): pass
    """)
    run = suite.run(f"--xla-isolate={mode}")
    run.expect(test_tidy="passed", test_leaks="failed", test_tidy_again="passed")
    assert run.text("test_leaks").startswith("exit code 3 at exit")


@pytest.mark.parametrize("marker", ["xla_isolated", "xla_isolated(fresh=True)"])
def test_the_error_of_a_thread_that_outlives_its_test(suite, marker):
    suite.write(f"""
        def upload():
            threading.main_thread().join()
            raise OSError("no" + " route")
        @{marker}
        def test_it(): threading.Thread(target=upload).start()
    """)
    assert "OSError: no route" in suite.run().expect(test_it="passed").output
    strict = suite.run("-W", "error::pytest.PytestUnhandledThreadExceptionWarning")
    assert "OSError: no route" in strict.expect(test_it="failed").text("test_it")


@pytest.mark.parametrize("marker", ["xla_spawn(2)", "xla_isolated(env={'A': 1})"])
def test_a_conftest_cleans_up_only_after_the_last_test(suite, marker):
    suite.write(
        """
        def pytest_sessionfinish(): note("log", "finish")
        def pytest_unconfigure(): note("log", "unconfigure")
        """,
        name="conftest",
    )
    suite.write(f"@{marker}\ndef test_it(): pass\ndef test_last(): note('log', 'last')")
    suite.run().expect(test_it="passed", test_last="passed")
    log = suite.notes("log")
    assert (log[0], log.count("finish"), log[-2:]) == ("last", 1, ["finish", "unconfigure"])


def test_a_conftests_finish_hook_undoes_its_start_in_every_process(suite):
    suite.write(
        """
        done = threading.Event()
        def pytest_sessionstart(): threading.Thread(target=done.wait).start()
        def pytest_sessionfinish(): done.set()
        """,
        name="conftest",
    )
    suite.write("@xla_spawn(2, timeout=60)\ndef test_it(): pass")
    suite.run().expect(test_it="passed")


def test_new_interpreters_agree_on_the_order_of_a_set(suite):
    suite.write("""
        @pytest.mark.parametrize("x", list({(c,) for c in "abcde"}))
        @xla_isolated(fresh=True)
        def test_it(x): note("x", *x)
    """)
    assert suite.run(PYTHONHASHSEED=None).code == 0
    assert sorted(suite.notes("x")) == list("abcde")


def test_a_nested_pytest_isolates_too(suite):
    suite.write("@xla_isolated\ndef test_inner(): segfault()", name="inner")
    suite.write("""
        @xla_isolated
        def test_it():
            assert subprocess.run([sys.executable, "-m", "pytest", "inner.py"]).returncode == 1
    """)
    suite.run().expect(test_it="passed")
