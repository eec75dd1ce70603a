"""Tests that share their processes, and templates for tests with env=."""

import pytest

from tests.harness import slow


def pids(suite):
    """Each note's pid as a letter: the first is "a", the next new one "b"."""
    notes = suite.notes("pid")
    return "".join(chr(ord("a") + list(dict.fromkeys(notes)).index(pid)) for pid in notes)


HERE = "def here(): note('pid', os.getpid())"


@pytest.mark.parametrize("options", ["--xla-start=fork", slow("--xla-start=fresh"), "-p xdist -n1"])
def test_who_shares(suite, options):
    suite.write(
        HERE,
        """
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture(scope="module", autouse=True)
        def model():
            yield
            note("torn")
        def test_1(): here(); print("first's")
        @pytest.mark.skip
        def test_skipped(): pass
        @xla_isolated(timeout=99)
        def test_2(): here(); print("second's"); assert False
        def test_3(): here(); segfault()
        def test_4(): here()
        @xla_isolated(scope="class")
        class TestClass:
            def test_5(self): here()
            def test_6(self): here(); atexit.register(os._exit, 3)
            def test_7(self): here()
        @xla_isolated(env={"A": 1})
        def test_8(): here()
        """,
    )
    suite.write(HERE, "@xla_isolated(scope='module')\ndef test_9(): here()", name="test_other")
    run = suite.run(*options.split())
    assert pids(suite) == "aaabcccde"
    assert [name for name, outcome in run.outcomes.items() if outcome == "failed"] == [
        "test_2",
        "test_3",
        "test_7",
    ]
    assert "exit code 3 at exit" in run.text("test_7")
    assert "second's\n" in run.output
    assert "first's\n" not in run.output
    assert len(suite.notes("torn")) == 3


def test_ranks_go_on_in_new_processes_after_a_failure(suite):
    suite.write("""
        pytestmark = xla_spawn(2, scope="module")
        @pytest.mark.parametrize("i", range(4))
        def test_it(i, xla_rank, tmp_path):
            note("tmp", tmp_path)
            if xla_rank: note("pid", os.getpid()); assert i != 1
    """)
    assert list(suite.run().outcomes.values()) == ["passed", "failed", "passed", "passed"]
    assert pids(suite) == "aabb"
    assert len(set(suite.notes("tmp"))) == 4


SLOPPY = """
    pytestmark = xla_isolated(scope="module")
    @pytest.fixture(scope="module", autouse=True)
    def sloppy():
        yield
        os.abort()
"""


def test_exitfirst_still_awaits_the_exit(suite):
    suite.write(SLOPPY, "def test_a(): assert False\ndef test_b(): pass")
    assert "SIGABRT during teardown" in suite.run("-x").expect(test_a="failed").text("test_a")


def test_a_rerun_does_not_hide_an_earlier_tests_doing(suite):
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        def test_a(): atexit.register(os.abort)
        def test_b(): pass
    """)
    run = suite.run("-p", "rerunfailures", "--reruns=1").expect(test_a="passed", test_b="failed")
    assert "Earlier tests in the same process: 1" in run.text("test_b")


def test_a_run_that_stops_early_still_awaits_the_exit(suite):
    suite.write(
        "def pytest_collection_finish(session): global S; S = session\ndef pytest_runtest_logfinish(): S.shouldstop = 'enough'",
        name="conftest",
    )
    suite.write(SLOPPY, "def test_a(): pass\ndef test_b(): pass")
    run = suite.run()
    assert run.outcomes == {"test_a": "error"}
    assert "SIGABRT during teardown" in run.text("test_a")


def test_the_lease_lasts_as_long_as_the_process(suite):
    suite.write(
        "def pytest_runtest_logfinish(): note('between'); await_note('go')", name="conftest"
    )
    suite.write(
        "pytestmark = xla_isolated(scope='module', resets_tpu=True)\ndef test_a(): pass\ndef test_b(): pass"
    )
    suite.write("@xla_isolated\ndef test_rival(): pass", name="rival")
    run = suite.start()
    suite.await_note("between")
    rival = suite.run("rival.py", "--noconftest", "--xla-lock-timeout=0")
    assert f"pid {run.process.pid}" in rival.expect(test_rival="failed").text("test_rival")
    suite.note("go")
    run.wait().expect(test_a="passed", test_b="passed")


def test_one_import_per_env_and_only_sessions_outlast_their_tests(suite):
    suite.write("""
        import tempfile
        note("import", os.environ.get("NUMBER"))
        directory = tempfile.TemporaryDirectory(prefix="made-at-import")
        @pytest.mark.parametrize("i", range(2))
        @pytest.mark.parametrize("n", [pytest.param(n, marks=xla_isolated(env={"NUMBER": n})) for n in range(6)])
        def test_it(n, i): assert os.environ["NUMBER"] == str(n)
        def test_last(): assert not list(Path(directory.name).parent.glob("made-at-import*"))[1:]
    """)
    assert suite.run().code == 0
    assert suite.notes("import") == ["None", *"012345"]
    assert not list(suite.tmp.glob("made-at-import*"))


def test_an_unsafe_module_slows_down_only_itself(suite):
    tests = "note('{}')\n@xla_isolated\n@pytest.mark.parametrize('i', range(3))\ndef test_it(i): {}"
    suite.write(
        "thread = threading.Thread(target=hang, daemon=True); thread.start()", name="starter"
    )
    suite.write(
        "from starter import thread", tests.format("a", "assert thread.is_alive()"), name="test_a"
    )
    suite.write(tests.format("b", "assert threading.active_count() == 1"), name="test_b")
    # It imports the same module, so it looks innocent in the pytest process.
    suite.write(
        "from starter import thread", tests.format("c", "assert thread.is_alive()"), name="test_c"
    )
    run = suite.run()
    assert (run.code, len(run.cases)) == (0, 9)
    assert len(suite.notes("a")) == 1 + 1 + 3  # in pytest, for a layer, and in each test
    assert len(suite.notes("b")) == 1 + 1
    assert "test_c.py started the thread" in run.output


@pytest.mark.parametrize("start", ["--xla-start=fork", "--xla-start=fresh"])
def test_a_memory_limit_counts_what_earlier_tests_kept(suite, start):
    suite.write("""
        pytestmark = xla_isolated(scope="module", memory_limit="200MB")
        KEPT = []
        def test_1(): KEPT.append(b"x" * 120_000_000)
        def test_2(): KEPT.append(b"x" * 120_000_000)
        def test_3(): KEPT.append(b"x" * 120_000_000)
    """)
    run = suite.run(start).expect(test_1="passed", test_2="failed", test_3="passed")
    assert run.text("test_2").startswith("out of memory")


def test_an_xfail_mark_does_not_cover_an_earlier_tests_crash(suite):
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        def test_1(): atexit.register(os.abort)
        @pytest.mark.xfail(raises=ProcessCrashed)
        def test_2(): pass
    """)
    run = suite.run().expect(test_1="passed", test_2="failed")
    assert "SIGABRT at exit" in run.text("test_2")


@pytest.mark.parametrize("marker", ["xla_isolated(", "xla_spawn(2, "])
def test_an_xfail_mark_covers_only_its_own_teardown(suite, marker):
    suite.write(f"""
        @pytest.fixture(scope="class")
        def wide(): yield; raise OSError("in its " + "teardown")
        @pytest.fixture
        def own(): yield; raise KeyError
        @{marker}scope="class")
        class TestWide:
            def test_1(self, wide): pass
            @pytest.mark.xfail
            def test_2(self): assert False
        @{marker}scope="class")
        class TestOwn:
            def test_3(self): pass
            @pytest.mark.xfail
            def test_4(self, own): assert False
    """)
    run = suite.run().expect(test_1="passed", test_2="error", test_3="passed", test_4="xfailed")
    assert "in its teardown" in run.text("test_2")


def test_a_rerun_does_not_erase_a_wider_fixtures_error(suite):
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture(scope="module")
        def wide(): yield; raise OSError("in its " + "teardown")
        def test_1(wide): pass
        @pytest.mark.flaky(reruns=1)
        def test_2(request): assert request.node.execution_count == 2
    """)
    run = suite.run("-p", "rerunfailures")
    assert run.code == 1
    assert "in its teardown" in run.output


@pytest.mark.parametrize(
    ("mark", "lenient"),
    [("xfail(raises=ProcessCrashed)", "xfailed"), ("flaky(reruns=1)", "passed")],
)
def test_an_excused_crash_that_skips_a_shared_teardown_is_named(suite, mark, lenient):
    suite.write(f"""
        pytestmark = xla_isolated(scope="module")
        def test_1(): atexit.register(os.abort)
        @pytest.mark.{mark}
        @pytest.mark.parametrize("place", ["later", "first"])
        def test_2(request, place):
            if getattr(request.node, "execution_count", 1) == 1: segfault()
    """)
    args = "-p", "rerunfailures", "-k", "not first"
    run = suite.run(*args).expect(test_1="passed", **{"test_2[later]": lenient})
    assert "test_2[later] ended a shared process" in run.output
    run = suite.run(*args[:2], "--xla-strict")
    run.expect(test_1="passed", **{"test_2[later]": "failed", "test_2[first]": lenient})
    assert "no xfail mark or rerun covers this" in run.text("test_2[later]")
    assert "ended a shared process" not in run.output


RANK_1_FAILS_ONCE = """
    pytestmark = xla_spawn(2, scope="module")
    @pytest.fixture(scope="module", autouse=True)
    def checked(request):
        yield
        assert os.environ["RANK"] == "1" or not USED, "the shared " + "check"
    USED = []
    def test_1(): USED.append(1)
    @pytest.mark.{mark}
    def test_2(request, xla_rank):
        if getattr(request.node, "execution_count", 1) > 1: return
        if xla_rank: await_note("waits"); assert False
        {prepare}; note("waits"); wait_for_a_peer()
    def test_3(): pass
"""


@pytest.mark.parametrize("mark", ["xfail", "flaky(reruns=1)"])
def test_a_stopped_rank_still_answers_for_a_shared_teardown(suite, mark):
    suite.write(RANK_1_FAILS_ONCE.format(mark=mark, prepare="pass"))
    run = suite.run("-p", "rerunfailures").expect(test_1="passed", test_2="failed", test_3="passed")
    assert "the shared check" in run.text("test_2")


@pytest.mark.parametrize("mark", ["xfail", "flaky(reruns=1)"])
def test_a_rank_that_had_to_be_killed_skips_a_shared_teardown(suite, mark):
    deaf = "signal.signal(signal.SIGRTMAX, signal.SIG_IGN)"
    suite.write(RANK_1_FAILS_ONCE.format(mark=mark, prepare=deaf))
    run = suite.run("-p", "rerunfailures")
    assert (run.code, "test_2 ended a shared process" in run.output) == (0, True), run.output
    (suite.path / "waits.txt").unlink()
    run = suite.run("-p", "rerunfailures", "--xla-strict")
    run.expect(test_1="passed", test_2="failed", test_3="passed")


def test_no_xfail_covers_a_shared_teardown_wherever_it_falls(suite):
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture(scope="class")
        def wide(): yield; raise OSError("in its " + "teardown")
        @pytest.fixture(scope="class")
        def threaded():
            yield
            thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()
        class TestNotLast:
            def test_1(self, wide): pass
            @pytest.mark.xfail
            def test_2(self): assert False
        class TestItsOwn:
            @pytest.mark.xfail
            def test_3(self, wide): assert False
        class TestItsOwnCase(unittest.TestCase):
            def tearDown(self): raise OSError
            @pytest.mark.xfail
            def test_case(self): assert False
        class TestItsOwnFinalizer:
            @pytest.mark.xfail
            def test_finalizer(self, request): request.addfinalizer(lambda: 1 / 0); assert False
        class TestThread:
            def test_4(self, threaded): pass
            @pytest.mark.xfail
            def test_5(self): assert False
        class TestMarkedLate:
            def test_6(self, wide): pass
            def test_7(self, request): request.applymarker(pytest.mark.xfail); assert False
    """)
    run = suite.run("-W", "error::pytest.PytestUnhandledThreadExceptionWarning").expect(
        **dict.fromkeys(["test_1", "test_4", "test_6"], "passed"),
        **dict.fromkeys(["test_2", "test_5", "test_7"], "error"),
        **dict.fromkeys(["test_3", "test_case", "test_finalizer"], "xfailed"),
    )
    assert "in its teardown" in run.text("test_2")
    assert "ZeroDivisionError" in run.text("test_5")


@pytest.mark.parametrize("mark", ["xfail", "flaky(reruns=1)"])
def test_nothing_excuses_the_teardown_of_an_earlier_parameter(suite, mark):
    suite.write(f"""
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.{mark})])
        def wide(request):
            yield
            assert request.param == 2, "in its " + "teardown"
        def test_it(wide): pass
    """)
    run = suite.run("-p", "rerunfailures").expect(**{"test_it[1]": "passed", "test_it[2]": "error"})
    assert "in its teardown" in run.text("test_it[2]")


def test_the_rerun_of_a_refused_test_has_a_new_process(suite):
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        @pytest.mark.flaky(reruns=1)
        def test_1(): note("pid", os.getpid()); pytest.skip("cold")
        def test_2(): pass
    """)
    suite.run("-p", "rerunfailures", "--xla-strict").expect(test_1="failed", test_2="passed")
    assert pids(suite) == "ab"


def test_a_stopped_rank_that_exits_with_0_skips_a_shared_teardown(suite):
    leave = "request.addfinalizer(lambda: os._exit(0))"
    suite.write(RANK_1_FAILS_ONCE.format(mark="flaky(reruns=1)", prepare=leave))
    run = suite.run("-p", "rerunfailures", "--xla-strict")
    run.expect(test_1="passed", test_2="failed", test_3="passed")


@pytest.mark.xla
def test_ranks_must_agree_in_a_shared_teardown(suite):
    suite.write(
        """
        @pytest.fixture(scope="class")
        def loss():
            yield
            total = xm.all_reduce("sum", torch.ones(1, device="xla"))
            total.item()
            if os.environ["RANK"] == "0": total.item()
        @xla_spawn(2, scope="class")
        class TestLast:
            def test_1(self, loss): pass
            @pytest.mark.xfail(False, reason="not here")
            def test_2(self): pass
        @xla_spawn(2, scope="class")
        class TestCutShort:
            def test_3(self, loss): pass
            @pytest.mark.xfail
            def test_4(self): assert False
            def test_5(self): pass
        """,
        xla=True,
    )
    suite.run().expect(
        test_1="passed", test_2="error", test_3="passed", test_4="failed", test_5="passed"
    )
