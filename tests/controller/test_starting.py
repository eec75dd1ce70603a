"""The template, the fresh start, and the choice between them."""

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
        atexit.register(note, "exit")
        def test_plain(): seen.append(random.random())
        @xla_isolated
        def test_forked():
            assert not seen and random.random() == random.Random(7).random()
            multiprocessing.set_start_method("spawn")
        def test_after(): assert os.path.isdir(directory.name)
    """)
    suite.run().expect(test_plain="passed", test_forked="passed", test_after="passed")
    assert len(suite.notes("import")) == len(suite.notes("exit")) == 1


def test_files_opened_at_import(suite):
    (suite.path / "data").write_text("content")
    suite.write("""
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
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(pid): pass
    """)
    run = suite.run()
    [(name, outcome)] = run.outcomes.items()
    assert outcome == "failed"
    assert "collected 0 tests" in run.text(name)


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ("segfault()", "SIGSEGV at start-up"),
        ("1 / 0", "ZeroDivisionError"),
        ("pytest.importorskip('no_')", "no_"),
    ],
)
def test_trouble_while_a_new_interpreter_imports(suite, trouble, says):
    suite.write(
        f"if 'BAD' in os.environ: {trouble}", "@xla_isolated(env={'BAD': 1})\ndef test_it(): pass"
    )
    assert says in suite.run().expect(test_it="failed").text("test_it")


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
