"""The xla_isolated marker: where it goes, and what its keywords do."""

import pytest

from tests.harness import slow

STARTS = pytest.mark.parametrize("start", ["--xla-start=fork", slow("--xla-start=fresh")])


@STARTS
def test_every_position_gets_a_process(suite, start):
    suite.write(
        """
        from absl.testing import parameterized
        def ran(): note("pid", os.getpid())
        def test_plain(): ran()
        @xla_isolated
        def test_bare(): ran()
        @pytest.mark.xla_isolated()
        def test_called(): ran()
        @pytest.mark.parametrize("x", [pytest.param(1, marks=xla_isolated)])
        def test_param(x): ran()
        @xla_isolated
        class TestClass:
            def test_method(self): ran()
        @xla_isolated
        class Absl(parameterized.TestCase):
            @parameterized.parameters(1, 2)
            def test_absl(self, x): ran()
        @xla_isolated
        @pytest.mark.asyncio
        async def test_async(): ran()
        def test_hooked(): ran()
        @pytest.mark.tpu
        def test_own_marker(): ran()
        """
    )
    suite.write(
        "pytestmark = xla_isolated\ndef test_module(): note('pid', os.getpid())", name="test_2"
    )
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                if item.name == "test_hooked": item.add_marker("xla_isolated")
        """,
        name="conftest",
    )
    suite.ini("xla_isolate_markers = forked, tpu,\nmarkers = tpu")
    assert suite.run(start, "-p", "asyncio").code == 0
    assert len(set(suite.notes("pid"))) == len(suite.notes("pid")) == 11


def test_keywords_merge_closest_first(suite):
    suite.write("""
        pytestmark = xla_isolated(env={"A": "module"}, exitcode=3)
        @xla_isolated(env={"A": "function", "GONE": None, "N": 4})
        def test_it():
            assert (os.environ["A"], os.environ["N"]) == ("function", "4")
            assert "GONE" not in os.environ
            sys.exit(3)
    """)
    suite.run(GONE="here").expect(test_it="passed")


def test_env_is_there_at_import_and_does_not_leak(suite):
    suite.write("""
        MODE = os.environ.get("MODE")
        def test_plain(): os.environ["LATE"] = "1"
        @xla_isolated(env={"MODE": "eager"})
        def test_with(): assert MODE == "eager" and "LATE" not in os.environ
        @xla_isolated
        def test_without(): assert not {"MODE", "LATE"} & set(os.environ)
    """)
    suite.run().expect(test_plain="passed", test_with="passed", test_without="passed")


@STARTS
def test_exitcode(suite, start):
    suite.write("""
        @pytest.fixture
        def early(): os._exit(3)
        @pytest.fixture
        def tidy():
            yield
            note("torn")
        @xla_isolated(exitcode=-signal.SIGSEGV)
        def test_signal(): segfault()
        @xla_isolated(exitcode=3)
        def test_sys_exit(tidy): sys.exit(3)
        @xla_isolated(exitcode=0)
        def test_zero(): sys.exit()
        @xla_isolated(exitcode=3)
        def test_other(): sys.exit(0)
        @xla_isolated(exitcode=3)
        def test_returns(): pass
        @xla_isolated(exitcode=3)
        def test_in_setup(early): pass
        @xla_isolated(exitcode=3)
        def test_asserts(): atexit.register(os._exit, 3); assert False
        @xla_isolated(exitcode=3)
        def test_in_teardown(request): request.addfinalizer(lambda: os._exit(3))
        @xla_isolated(exitcode=3)
        def test_at_exit(): atexit.register(os._exit, 3)
        @xla_isolated(exitcode=-signal.SIGTERM, timeout=2)
        def test_our_own_kill(): hang_in_c()
        @xla_isolated(exitcode=3)
        class Case(unittest.TestCase):
            def test_case(self): sys.exit(3)
            def test_in_a_cleanup(self): self.addCleanup(sys.exit, 3)
        @xla_isolated(exitcode=3)
        class Late(unittest.TestCase):
            def tearDown(self): sys.exit(3)
            def test_in_tear_down(self): pass
        @xla_isolated(exitcode=3)
        def test_out_of_a_loop():
            async def leave(): sys.exit(3)
            import asyncio; asyncio.run(leave())
        @xla_isolated(exitcode=3)
        def test_in_a_subtest(subtests):
            with subtests.test(): sys.exit(3)
        @pytest.mark.xfail(strict=True)
        @xla_isolated(exitcode=3)
        def test_strict_xfail(): os._exit(3)
    """)
    run = suite.run(start)
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    assert passed == {
        "test_signal",
        "test_sys_exit",
        "test_zero",
        "test_case",
        "test_out_of_a_loop",
    }
    assert "[XPASS(strict)]" in run.text("test_strict_xfail")
    assert run.text("test_other").startswith("exit code 0 during call")
    assert "expected exit code 3" in run.text("test_other")
    assert "returned normally" in run.text("test_returns")
    assert suite.notes("torn") == [""]


BAD = {
    "timeuot=3": "no keyword 'timeuot'",
    "3": "keywords only",
    "timeout=-1": "timeout=-1",
    "timeout=True": "timeout=True",
    "timeout=float('nan')": "timeout=nan",
    "env=['A']": "env=['A']",
    "env={'A=': '1'}": "'A='",
    "env={'A': True}": "value of A",
    "scope='package'": "one of function, class, module, session",
    "memory_limit=2": "'2GB'",
    "fresh='yes'": "fresh='yes'",
    "exitcode=300": "exitcode=300",
    "exitcode=signal.SIGSEGV": "-signal.SIGSEGV",
}


def test_bad_keywords_are_named_and_no_body_runs(suite):
    template = "@pytest.mark.xfail\n@xla_isolated({})\ndef test_{}(): note('ran')"
    suite.write(*(template.format(bad, i) for i, bad in enumerate(BAD)))
    run = suite.run().expect(**{f"test_{i}": "error" for i in range(len(BAD))})
    for i, fragment in enumerate(BAD.values()):
        assert f"test_it.py::test_{i}" in run.text(f"test_{i}")
        assert fragment in run.text(f"test_{i}")
    assert not suite.notes("ran")


def test_a_marker_that_comes_too_late_is_a_failure(suite):
    suite.write("""
        @pytest.fixture
        def late(request): request.applymarker(xla_isolated)
        def test_it(late): note("ran")
    """)
    assert "too late" in suite.run().expect(test_it="failed").text("test_it")
    assert not suite.notes("ran")


def test_off_runs_in_the_pytest_process(suite):
    suite.write("""
        PID = os.getpid()
        @xla_isolated(env={"A": "1"})
        def test_here(): assert (os.getpid(), os.environ["A"]) == (PID, "1")
        def test_after(): assert "A" not in os.environ
        @xla_isolated(exitcode=1)
        def test_would_kill_pytest(): os._exit(1)
    """)
    run = suite.run("--xla-isolate=off")
    run.expect(test_here="passed", test_after="passed", test_would_kill_pytest="skipped")


def test_all_isolates_unmarked_tests(suite):
    suite.write("def test_bad(): segfault()\ndef test_after(): pass")
    run = suite.run("--xla-isolate=all").expect(test_bad="failed", test_after="passed")
    assert "SIGSEGV during call" in run.text("test_bad")


def test_the_device_is_refused_to_the_pytest_process(suite):
    suite.write("def test_it(xla_device): pass")
    assert "@xla_isolated" in suite.run().expect(test_it="error").text("test_it")


@pytest.mark.parametrize("autoload", [None, "1"])
def test_loads_once_with_dash_p(suite, autoload):
    suite.write("@xla_isolated\ndef test_it(): segfault()")
    run = suite.run(PYTEST_DISABLE_PLUGIN_AUTOLOAD=autoload).expect(test_it="failed")
    assert "SIGSEGV during call" in run.text("test_it")


def test_an_unmarked_run_is_left_alone(suite):
    suite.write("""
        def test_it():
            with pytest.raises(ChildProcessError): os.waitpid(-1, os.WNOHANG)
            assert not {"torch", "psutil", "pytest_xla_isolate._model.events"} & set(sys.modules)
    """)
    assert "xla" not in suite.run("-q").expect(test_it="passed").output.replace(str(suite.path), "")
