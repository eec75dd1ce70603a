"""Nothing outlives its test or pytest. The suite fixture checks that after every test, too."""

import signal

import psutil
import pytest

from tests.harness import until

LONG = """
    @pytest.fixture
    def tidy():
        yield
        note("torn")
    @xla_isolated
    def test_long(tidy):
        subprocess.Popen(["sleep", "999"], start_new_session=True)
        note("up")
        hang()
"""


@pytest.mark.parametrize("start", ["fork", "fresh"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_to_pytest(suite, name, start):
    suite.write(LONG)
    run = suite.start(f"--xla-start={start}")
    suite.await_note("up")
    run.process.send_signal(getattr(signal, name))
    assert run.wait().code != 0
    suite.wait_until_quiet()
    assert len(suite.notes("torn")) == (name == "SIGINT")


def test_leftovers_are_named_and_gone_before_the_next_test(suite):
    suite.write("""
        import multiprocessing
        @xla_isolated
        def test_leaks(): note("pid", subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
        def test_next(): assert not os.path.exists("/proc/" + Path("pid.txt").read_text().strip())
        @xla_isolated
        def test_tidy():
            with multiprocessing.get_context("spawn").Pool(1) as pool: pool.apply(int)
    """)
    run = suite.run("-W", "error::pytest.PytestWarning")
    run.expect(test_leaks="passed", test_next="passed", test_tidy="passed")
    assert f"pid {suite.notes('pid')[0]}: sleep 999" in run.output
    assert run.output.count("left processes behind") == 1


def test_a_killed_template_costs_one_test(suite):
    suite.write("""
        state = []
        def test_plain(): state.append(1)
        @xla_isolated
        def test_killer():
            subprocess.Popen(["sleep", "999"], start_new_session=True)
            os.kill(os.getppid(), signal.SIGKILL)
            hang()
        @xla_isolated
        def test_after(): assert not state
    """)
    run = suite.run().expect(test_plain="passed", test_killer="failed", test_after="passed")
    assert "template" in run.text("test_killer")


def test_a_stopped_template_costs_nothing(suite):
    suite.write("""
        @xla_isolated(timeout=0)
        def test_freezer(): os.kill(os.getppid(), signal.SIGSTOP)
        @xla_isolated
        def test_after(): pass
    """)
    suite.run().expect(test_freezer="passed", test_after="passed")


def test_a_template_killed_between_tests_costs_none(suite):
    suite.write("""
        @xla_isolated
        def test_first(): note("template", os.getppid())
        def test_between(): await_note("killed")
        @xla_isolated
        def test_last(): pass
    """)
    run = suite.start("-v")
    until(lambda: "test_between" in run.output, "the second test")
    template = psutil.Process(int(suite.notes("template")[0]))
    template.kill()
    until(lambda: template not in suite.processes(), "the template's end")
    suite.note("killed")
    run.wait().expect(test_first="passed", test_between="passed", test_last="passed")


def test_a_hung_test_still_tears_down(suite):
    suite.write("""
        @xla_isolated(timeout=1)
        class Case(unittest.TestCase):
            def tearDown(self): note("torn")
            def test_it(self): hang()
    """)
    assert "timed out" in suite.run().expect(test_it="failed").text("test_it")
    assert len(suite.notes("torn")) == 1


def test_no_descriptors_pile_up(suite):
    suite.write("""
        @pytest.mark.parametrize("i", [pytest.param(i, marks=[xla_isolated] if i % 9 else []) for i in range(1, 19)])
        def test_it(i):
            note("there" if i % 9 else "here", len(os.listdir("/proc/self/fd")))
            if i % 2 == 0 and i % 9: segfault()
    """)
    outcomes = list(suite.run().outcomes.values())
    assert (outcomes.count("passed"), outcomes.count("failed")) == (10, 8)
    assert (len(suite.notes("here")), len(suite.notes("there"))) == (2, 16)
    assert len(set(suite.notes("here"))) == len(set(suite.notes("there"))) == 1


def test_a_crash_after_a_worker_leaves_no_file(suite):
    suite.write("""
        import multiprocessing
        @xla_isolated
        def test_it():
            worker = multiprocessing.get_context("spawn").Process()
            worker.start(), worker.join(), os.abort()
    """)
    assert "SIGABRT during call" in suite.run().expect(test_it="failed").text("test_it")
    assert not list(suite.tmp.glob("xla-isolate-*"))
