"""--xla-jobs: several isolated tests at once, from one collection."""

import itertools
import signal

import pytest

from pytest_xla_isolate._devices import leases, topology
from pytest_xla_isolate._model import hosts

V4 = "--xla-simulate=v4-8"


@pytest.mark.parametrize("mode", ["all", "imports"])
def test_neighbours_keep_their_own_verdict_output_and_leftovers(suite, mode):
    suite.write("""
        def meet(name): print("from", name, flush=True); note("began"); await_note("began", 4)
        def test_calm():
            child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            meet("calm"); await_note("hung")
            assert child.poll() is None
            child.communicate()
        def test_crash(): meet("crash"); segfault()
        def test_litter(): meet("litter"); subprocess.Popen(["sleep", "999"])
        @xla_isolated(timeout=5)
        def test_hang(request): request.addfinalizer(lambda: note("hung")); meet("hang"); hang()
    """)
    run = suite.run("--xla-jobs=4", f"--xla-isolate={mode}")
    run.expect(test_calm="passed", test_crash="failed", test_litter="passed", test_hang="failed")
    assert [*run.outcomes] == ["test_calm", "test_crash", "test_litter", "test_hang"]
    for name, other in itertools.permutations(["crash", "hang"]):
        assert f"from {name}" in run.text(f"test_{name}")
        assert f"from {other}" not in run.text(f"test_{name}")
    assert run.output.count("left processes behind") == 1


@pytest.mark.parametrize("host", [V4, "--xla-simulate=tpu7x-8"])
def test_chips_are_filled_and_the_rest_run_alone_in_their_place(suite, host):
    suite.write("""
        @pytest.fixture(autouse=True)
        def logged(request):
            note("log", "+", request.node.name); yield; note("log", "-", request.node.name)
        @xla_isolated(devices=1)
        @pytest.mark.parametrize("n", range(4))
        def test_small(n): note("chips", os.environ["TPU_VISIBLE_CHIPS"]); await_note("chips", 4)
        @xla_isolated
        def test_whole(): pass
        @xla_isolated(devices=1)
        def test_before(): pass
        def test_here(): pass
        @xla_isolated(devices=1)
        def test_after(): pass
    """)
    run = suite.run(host, "--xla-jobs=auto", "--xla-lock-timeout=0")
    assert set(run.outcomes.values()) == {"passed"}, run.output
    assert sorted(suite.notes("chips")) == [*"0123"]
    log = suite.notes("log")
    for name in ("test_whole", "test_here"):
        at = log.index(f"+ {name}")
        assert log[at + 1] == f"- {name}"
        assert sum(line[0] == "+" for line in log[:at]) * 2 == at
    assert log[-4:] == ["+ test_here", "- test_here", "+ test_after", "- test_after"]


def test_batches_stay_together_and_reruns_get_new_processes(suite):
    suite.write("""
        class Shared:
            pytestmark = xla_isolated(scope="class")
            def test_a(self): note("began"); await_note("began", 2); type(self).pid = os.getpid()
            def test_b(self): assert self.pid == os.getpid()
        class TestOne(Shared): pass
        class TestTwo(Shared): pass
        @xla_isolated
        @pytest.mark.flaky(reruns=2)
        def test_flaky(request):
            note("tries", request.node.execution_count)
            if request.node.execution_count < 3: segfault()
    """)
    run = suite.run("--xla-jobs=2", "-p", "rerunfailures")
    run.expect(test_a="passed", test_b="passed", test_flaky="passed")
    assert suite.notes("tries") == [*"123"]


STOPPED = """
    pytestmark = xla_isolated(devices=1)
    @pytest.fixture
    def resource(): yield; note("down")
    @xla_isolated(timeout=5 if os.environ.get("HANG") else 0)
    def test_first():
        await_note("began", 2); note("ready")
        assert not os.environ.get("FAIL")
        hang()
    @pytest.mark.parametrize("n", range(2))
    def test_beside(n, resource): note("began"); hang()
    @xla_isolated(devices=4)
    def test_waiting(): note("too late")
"""


@pytest.mark.parametrize(
    ("args", "env", "number"),
    [
        (["-x"], {"FAIL": "1"}, None),
        (["--xla-max-hangs=1"], {"HANG": "1"}, None),
        ([], {}, signal.SIGINT),
        ([], {}, signal.SIGKILL),
    ],
    ids=["-x", "max-hangs", "ctrl-c", "kill"],
)
def test_a_stop_reaches_them_all(suite, args, env, number):
    suite.write(STOPPED)
    run = suite.start(V4, "--xla-jobs=4", *args, **env)
    suite.await_note("ready")
    if number:
        run.process.send_signal(number)
    assert run.wait().code != 0
    suite.wait_until_quiet()
    assert "passed" not in [run.outcomes[name] for name in run.outcomes if name]
    assert len(suite.notes("down")) == (0 if number == signal.SIGKILL else 2)
    assert not suite.notes("too late")
    host = hosts.simulate("v4-8")
    plan, wait = topology.plan_isolated(host, None, False), leases.Wait(5, print)
    leases.acquire(str(suite.path / "locks"), host, plan, "next", wait).release()


@pytest.mark.parametrize(("most", "ran"), [(1, 1), (2, 4)])
def test_the_rest_of_a_batch_waits_to_learn_if_the_run_goes_on(suite, most, ran):
    suite.write("""
        @xla_isolated(scope="module")
        @pytest.mark.parametrize("n", range(4))
        def test_it(n): note("ran"); assert n
    """)
    suite.write(
        "def pytest_runtest_logfinish(): time.sleep(0.3)  # a slow reporter", name="conftest"
    )
    assert suite.run("--xla-jobs=2", f"--maxfail={most}").code == 1
    assert len(suite.notes("ran")) == ran


def test_kills_never_leave_two_holders_of_a_chip(suite):
    """Each process holds a lock of its own on each of its chips, until it is gone."""
    suite.write("""
        import fcntl, random
        draw = random.Random(int(os.environ["SEED"]))
        CASES = [pytest.param(draw.randrange(5), marks=xla_isolated(devices=draw.choice([1, 1, 1, 2, 4]))) for _ in range(40)]
        @pytest.mark.parametrize("how", CASES)
        def test_it(how):
            for chip in os.environ.get("TPU_VISIBLE_CHIPS", "0,1,2,3").split(","):
                try: fcntl.flock(os.open("chip" + chip, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError: note("shared", chip)
            note("ran" + os.environ["SEED"])
            if how == 0 and not os.fork(): hang()
            if how == 1: os.kill(os.getpid(), signal.SIGKILL)
            if how == 2: os.kill(os.getppid(), signal.SIGKILL); hang()
    """)
    killed, *others = (suite.start(V4, "--xla-jobs=4", SEED=seed) for seed in "012")
    suite.await_note("ran0", 15)
    killed.process.kill()
    assert killed.wait().code < 0, "it had ended before the kill"
    assert [len(run.wait().cases) for run in others] == [40, 40]
    assert [len(suite.notes(f"ran{seed}")) for seed in "12"] == [40, 40]
    assert not suite.notes("shared")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--xla-jobs=0"], "expected a whole number from 1 to 128, or auto"),
        (["--xla-jobs=2", "-p", "xdist", "-n2"], "xdist already runs tests at once"),
        (["--xla-jobs=2", "--xla-pod=127.0.0.1,127.0.0.1", "--xla-pod-index=0"], "a pod runs one"),
    ],
)
def test_usage_errors(suite, args, message):
    run = suite.run(*args)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output
