"""What pytest and its usual plugins do for a test, they do for an isolated one."""

import json
import re
import subprocess
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.harness import slow


@pytest.fixture(params=["fork", slow("fresh")])
def suite(suite, request):
    suite.env["PYTEST_ADDOPTS"] += f" --xla-isolate=all --xla-start={request.param}"
    return suite


def test_the_terminal_output_is_that_of_plain_pytest(suite):
    suite.write("""
        import logging
        logging.getLogger("early").addHandler(logging.StreamHandler())
        class Odd(UserWarning):
            def __init__(self, a, b): super().__init__(f"{a} and {b}")
        @pytest.fixture
        def noisy():
            print("up"); yield; print("down")
        @pytest.fixture
        def broken(): raise OSError("no disk")
        @pytest.fixture
        def sloppy():
            yield
            raise OSError("late")
        def test_diff(noisy):
            os.write(2, b"raw \\xff\\n"); logging.getLogger("early").warning("logged")
            assert {"a": 1} == {"a": 2}
        def test_setup(broken): pass
        def test_teardown(sloppy): pass
        @pytest.mark.skipif(True, reason="never")
        def test_skipif(): pass
        @pytest.mark.xfail(reason="maybe")
        def test_xpass(): pass
        def test_warns(): warnings.warn(Odd(1, 2))
        @pytest.mark.filterwarnings("error")
        def test_strict(): warnings.warn("no")
        def test_capsys(capfd, caplog):
            print("hi"); logging.error("bad")
            assert (capfd.readouterr().out, caplog.messages) == ("hi\\n", ["bad"])
        class Case(unittest.TestCase):
            def test_sub(self):
                for i in range(3):
                    with self.subTest(i=i): self.assertNotEqual(i, 1)
    """)

    def output(*args):
        text = suite.run("-ra", "--tb=short", *args).output.partition("[100%]")[2]
        assert "Differing items" in text
        return re.sub(
            r"(?m)in \d+\.\d+s.*|^.*generated xml.*|^\n?.*xla-isolate.*\n|^  1: never\n|^=+ ",
            "",
            text,
        )

    assert output() == output("--xla-isolate=off")


@pytest.mark.parametrize("capture", ["fd", "sys", "tee-sys", "no"])
def test_output_before_a_crash_is_kept(suite, capture):
    suite.write(
        "def test_bad(): print('last', 'words', flush=True); segfault()\ndef test_b(): 1 / 0"
    )
    run = suite.run(f"--capture={capture}")
    assert run.output.count("last words") == 1
    assert ("last words" in run.text("test_bad")) == (capture != "no")
    assert run.output.count("test session starts") == 1


def test_a_flood_of_output_is_cut_in_a_crash_report(suite):
    suite.write("""
        def flood():
            print("first")
            for _ in range(100): print("x" * 99_999)
            print("final")
        def test_in_call(): flood(); segfault()
        def test_at_exit(): flood(); atexit.register(segfault)
    """)
    run = suite.run().expect(test_in_call="failed", test_at_exit="failed")
    assert len(run.output) < 50_000
    assert run.output.count("  first\n") == run.output.count("  final\n") == 2


def test_live_logs_and_the_log_file(suite):
    suite.write("""
        import logging
        @pytest.mark.parametrize("i", "ab")
        def test_it(i): logging.warning("from %s", i)
    """)
    run = suite.run("-o", "log_cli=true", "--log-file=all.log")
    for text in (run.output, (suite.path / "all.log").read_text()):
        assert re.findall("from [ab]", text) == ["from a", "from b"]


def test_temporary_directories_are_kept_and_distinct(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def data(tmp_path_factory): return tmp_path_factory.mktemp("data", numbered=False)
        @pytest.mark.parametrize("i", "ab")
        def test_it(i, data, tmp_path): (tmp_path / "kept").touch()
    """)
    assert suite.run("--basetemp=base").code == 0
    assert len({path.resolve() for path in (suite.path / "base").rglob("kept")}) == 2


def test_exitfirst_and_last_failed(suite):
    suite.write("def test_a(): pass\ndef test_b(): segfault()\ndef test_c(): pass")
    suite.run("-x").expect(test_a="passed", test_b="failed")
    assert re.search(
        r"s call +test_it.py::test_b",
        suite.run("--lf", "--durations=0", "-vv").expect(test_b="failed").output,
    )


@pytest.mark.parametrize(("asked", "code"), [(0, pytest.ExitCode.INTERRUPTED), (7, 7)])
def test_pytest_exit_ends_the_run_red(suite, asked, code):
    suite.write(f"def test_a(): pytest.exit('enough', returncode={asked})\ndef test_b(): pass")
    run = suite.run()
    assert (run.outcomes, run.code) == ({"test_a": "failed"}, code)


def test_junit_records_survive_odd_values_and_crashes(suite):
    suite.write(r"""
        class Unprintable(Exception):
            def __str__(self): raise ValueError
        def test_crash(record_property, record_testsuite_property):
            record_property("model", "resnet"); record_testsuite_property("arch", "x")
            segfault()
        def test_odd(record_property):
            record_property("lock", threading.Lock()); record_property("bad", Unprintable())
            loop = {}; loop.update(a=loop, b=loop); record_property('loop', loop)
            raise Unprintable
        @pytest.mark.parametrize("x", ["a/../b c::<&>'\"$(é)\0\n"])
        def test_id(x): raise ValueError("\udcff")
    """)
    run = suite.run()
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert run.properties("test_crash")["model"] == "resnet"
    assert "lock" in run.properties("test_odd")
    assert run.xml.find("testsuite/properties/property").attrib == {"name": "arch", "value": "x"}


def test_fixtures_left_up_in_the_pytest_process_are_torn_down(suite):
    suite.write("""
        @pytest.fixture(scope="module")
        def shared():
            yield
            note("down", os.getpid())
            if "plain" in os.environ: raise OSError("sloppy")
        def test_a(shared): os.environ["plain"] = "1"
        @xla_isolated
        def test_b(shared): pass
    """)
    suite.write("def test_c(): pass", name="test_later")
    run = suite.run("--xla-isolate=marked").expect(test_a="passed", test_b="error", test_c="passed")
    assert "sloppy" in run.text("test_b")
    assert len(set(suite.notes("down"))) == len(suite.notes("down")) == 2


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="older ones do not look for it")
def test_an_error_in_the_finalizer_of_a_cycle(suite):
    suite.write("""
        class Cycle:
            def __del__(self): raise ValueError("sloppy")
        def test_it(): cycle = Cycle(); cycle.itself = cycle
    """)
    run = suite.run("-Werror")
    assert run.code == 1
    assert "sloppy" in run.text("test_it")


def test_setup_only(suite):
    suite.write("@pytest.fixture\ndef f(): note('up')\ndef test_it(f): note('ran')")
    assert suite.run("--setup-only").code == 0
    assert (suite.notes("up"), suite.notes("ran")) == ([""], [])


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_coverage(suite, workers):
    (suite.path / "lib.py").write_text("def f():\n    return 1\ndef g():\n    return 2\n")
    suite.write("import lib\ndef test_f(): lib.f()\ndef test_g(): lib.g()")
    assert (
        suite.run("-p", "pytest_cov", "-p", "xdist", workers, "--cov=lib", "--cov-report=json").code
        == 0
    )
    assert (
        json.loads((suite.path / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    )


def test_each_rerun_has_a_new_process(suite):
    suite.write("""
        class Odd(KeyError): pass
        def attempt(name):
            note(name, os.getpid())
            return len(Path(name + ".txt").read_text().split())
        def test_crash(request): attempt("crash") == request.node.execution_count == 2 or segfault()
        @pytest.mark.flaky(reruns=1, only_rerun="Odd")
        def test_matches():
            if attempt("matches") == 1: raise Odd
        @pytest.mark.flaky(reruns=1, only_rerun="Odd")
        def test_other(): attempt("other"); raise OSError
    """)
    run = suite.run("-p", "rerunfailures", "--reruns=1")
    run.expect(test_crash="passed", test_matches="passed", test_other="failed")
    assert [len(set(suite.notes(name))) for name in ("crash", "matches", "other")] == [2, 2, 1]


@pytest.mark.skipif(
    Version(version("pytest-rerunfailures")) < Version("15.1"),
    reason="it matches the report's first line, which has no exception's name",
)
def test_a_rerun_can_be_chosen_by_the_name_of_a_crash(suite):
    suite.write("""
        @pytest.mark.flaky(reruns=1, only_rerun="ProcessCrashed")
        def test_matches(request): request.node.execution_count == 2 or segfault()
        @pytest.mark.flaky(reruns=1, only_rerun="ProcessHung")
        def test_other(request): request.node.execution_count == 2 or segfault()
    """)
    suite.run("-p", "rerunfailures").expect(test_matches="passed", test_other="failed")


@pytest.mark.parametrize(("option", "body"), [("-q", "breakpoint()"), ("--pdb", "assert 0")])
def test_pdb_works_in_the_tests_process(suite, option, body):
    suite.write(f"def test_it():\n    secret = 6 * 7\n    {body}\n    pass")
    run = suite.start(option, popen={"stdin": subprocess.PIPE})
    run.process.communicate(b"p secret + 1000\nc\n")
    assert "1042" in run.wait().output
    run.expect(test_it="failed" if option == "--pdb" else "passed")


def test_each_attempt_tears_down_its_wider_fixtures(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def wide(): note("steps", "up"); yield; note("steps", "down")
        @xla_isolated
        def test_it(wide, request): assert request.node.execution_count == 2
    """)
    suite.run("-p", "rerunfailures", "--reruns=1").expect(test_it="passed")
    assert suite.notes("steps") == ["up", "down", "up", "down"]
