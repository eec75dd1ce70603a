"""@xla_prefork: fixtures that are built once, before the forks."""

import importlib.metadata
import signal

import pytest

DEFINE = """
    def prefork(scope, **keywords):
        return lambda function: pytest.fixture(scope=scope, **keywords)(xla_prefork(function))
    def lifetime(name, value):
        note("log", "+" + name)
        try: yield value
        finally: note("log", "-" + name)
"""


@pytest.mark.parametrize("args", [[], ["--xla-jobs=3"], ["--xla-isolate=imports"]], ids=str)
def test_each_test_and_rank_gets_a_copy(suite, args):
    suite.write(
        DEFINE,
        """
        pytestmark = xla_isolated
        @prefork("session")
        def weights(tmp_path_factory): yield from lifetime("weights", [1, 2])
        @prefork("module")
        def model(weights): yield from lifetime("model", {"weights": weights})
        @prefork("session")
        def nothing(): yield from lifetime("nothing", None)
        def test_spoils(weights): weights.clear()
        def test_crashes(model): segfault()
        @xla_spawn(2)
        def test_ranks(model, weights): assert model["weights"] is weights and weights.pop() == 2
        def test_last(model, nothing): assert (model, nothing) == ({"weights": [1, 2]}, None)
        """,
    )
    run = suite.run(*args)
    run.expect(test_spoils="passed", test_crashes="failed", test_ranks="passed", test_last="passed")
    assert " ".join(suite.notes("log")) == "+weights +nothing +model -model -nothing -weights"


def test_scopes_and_parameters_from_a_conftest(suite):
    suite.write(
        DEFINE,
        """
        @prefork("module")
        def per_module(request): yield from lifetime(request.node.name, request.node.name)
        @prefork("session")
        def late(): yield from lifetime("late", 0)
        @prefork("module")
        def given(request): yield from lifetime(f"given{request.param[0]}", request.param)
        """,
        name="conftest",
    )
    for name in "ab":
        tests = f"""
            pytestmark = xla_isolated
            def test_{name}1(per_module): assert per_module == "test_{name}.py"
            def test_{name}2(per_module, late): assert per_module == "test_{name}.py"
        """
        suite.write(tests, name=f"test_{name}")
    suite.write(
        """
        pytestmark = xla_isolated
        @pytest.mark.parametrize("given", [[1]], indirect=True)
        def test_one(given): assert given == [1]
        @pytest.mark.parametrize("given", [[2]], indirect=True)
        def test_two(given): assert given == [2]
        """,
        name="test_c",
    )
    run = suite.run()
    assert [*run.outcomes.values()] == ["passed"] * 6, run.output
    assert " ".join(suite.notes("log")) == (
        "+late +test_a.py -test_a.py +test_b.py -test_b.py +given1 -given1 +given2 -given2 -late"
    )


def test_a_bad_one_fails_only_its_users(suite):
    suite.write(
        DEFINE,
        """
        pytestmark = xla_isolated(timeout=5)
        @prefork("session")
        def good(): yield from lifetime("good", 1)
        @pytest.fixture(scope="session")
        def crashes(): note("log", "crash"); segfault()
        @prefork("module")
        def hangs(): hang()
        @prefork("module")
        def raises(): note("log", "raise"); raise KeyError("no data")
        @prefork("module")
        def skips(): pytest.skip("no data")
        @pytest.fixture(scope="session")
        def plain(): pass
        @prefork("module")
        def mixed(plain): pass
        @prefork("function")
        def narrow(): pass
        def test_first(good, raises): pass
        def test_raises(raises): pass
        def test_crash(good, crashes): pass
        def test_crash_again(crashes): pass
        def test_hang(hangs): pass
        def test_skip(skips): pass
        def test_mixed(mixed): pass
        def test_narrow(narrow): pass
        def test_good(good): assert good == 1
        """,
    )
    run = suite.run("-o", "xla_prefork=crashes,")
    errors = dict.fromkeys(["test_first", "test_raises", "test_mixed", "test_narrow"], "error")
    failures = dict.fromkeys(["test_crash", "test_crash_again", "test_hang"], "failed")
    run.expect(**errors, **failures, test_skip="skipped", test_good="passed")
    assert sorted(suite.notes("log")) == ["+good", "-good", "crash", "raise"]
    assert run.text("test_crash_again").startswith("the prefork fixture crashes failed: SIGSEGV")
    assert run.text("test_hang").startswith("the prefork fixture hangs failed: timed out")
    assert 'raise KeyError("no data")' in run.text("test_raises")
    assert "fixture mixed depends on the ordinary fixture plain" in run.text("test_mixed")
    assert "narrow needs scope=" in run.text("test_narrow")


@pytest.mark.parametrize("ending", ["raise KeyError", "segfault()"])
def test_a_bad_teardown_fails_the_run(suite, ending):
    suite.write(
        DEFINE,
        f"@prefork('session')\ndef data(): yield; {ending}\n@xla_isolated\ndef test_it(data): pass",
    )
    run = suite.run().expect(test_it="error")
    assert run.text("test_it").startswith("the prefork fixture data ended badly")


def test_ctrl_c_does_not_wait_for_a_teardown_that_hangs(suite):
    suite.write(
        DEFINE,
        """
        @prefork("session")
        def data(): yield; note("down"); hang()
        @xla_isolated(timeout=0)
        def test_it(data): note("began"); hang()
        """,
    )
    run = suite.start()
    suite.await_note("began")
    run.process.send_signal(signal.SIGINT)
    assert (run.wait().code, suite.notes("down")) == (pytest.ExitCode.INTERRUPTED, [""])


def test_it_is_torn_down_when_the_run_stops_early(suite):
    suite.write(
        DEFINE,
        """
        @prefork("session")
        def data(): yield from lifetime("data", 1)
        @xla_isolated
        @pytest.mark.parametrize("n", range(9))
        def test_it(data, n): assert n < 5
        """,
    )
    assert suite.run("-x").code == 1
    assert suite.notes("log") == ["+data", "-data"]


def test_what_a_fork_would_get_wrong_is_built_in_the_test(suite):
    suite.write(
        DEFINE,
        """
        import random
        @prefork("session")
        def worker():
            thread = threading.Thread(target=hang, daemon=True); thread.start(); return thread
        @prefork("session")
        def noise(): return random.random()
        @prefork("session")
        def pid(): return os.getpid()
        @xla_isolated
        def test_thread(worker): assert worker.is_alive()
        @xla_spawn(2)
        def test_unseeded(noise): note("noise", noise)
        @xla_isolated(fresh=True)
        def test_fresh(pid): assert pid == os.getpid()
        """,
    )
    run = suite.run().expect(test_thread="passed", test_unseeded="passed", test_fresh="passed")
    assert len(set(suite.notes("noise"))) == 2
    assert "themselves: the prefork fixture worker started the thread" in run.output
    assert "themselves: the prefork fixture noise drew from random without a seed" in run.output


def test_a_slow_session_fixture_is_pointed_out(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def model(): time.sleep(0.6)
        @xla_isolated
        @pytest.mark.parametrize("n", range(3))
        def test_it(model, n): pass
    """)
    run = suite.run()
    assert run.code == 0
    assert "builds a session fixture once)\n  model: 3 times" in run.output


@pytest.mark.xla
def test_with_torch(suite):
    suite.write(
        DEFINE,
        """
        @prefork("session")
        def model(): torch.manual_seed(0); torch.ones(500, 500).sum(); return torch.nn.Linear(2, 1)
        @prefork("session")
        def on_device(): return torch.ones(1).to("xla")
        @xla_spawn(2)
        def test_ranks(model, xla_device):
            assert torch.ones(500, 500).sum() == 250_000
            both = xm.all_gather(model.to(xla_device).bias.detach()).tolist()
            assert both[0] == both[1]
        @xla_isolated
        def test_runtime(on_device): pass
        """,
        xla=True,
    )
    run = suite.run().expect(test_ranks="passed", test_runtime="failed")
    assert "on_device failed: it started the torch_xla runtime" in run.text("test_runtime")
    keeps_its_threads = importlib.metadata.version("torch").startswith("2.6.")  # those of OpenMP
    assert ("themselves" in run.output) == keeps_its_threads


def test_a_bad_teardown_under_xdist(suite):
    suite.write(
        DEFINE,
        """
        @prefork("module")
        def data(): yield; raise KeyError
        @xla_isolated
        def test_first(data): pass
        @xla_isolated
        def test_last(data): pass
        """,
    )
    run = suite.run("-p", "xdist", "-n1").expect(test_first="passed", test_last="error")
    assert run.text("test_last").startswith("the prefork fixture data ended badly")


def test_the_verdicts_are_those_of_plain_pytest(suite):
    suite.write(
        DEFINE,
        """
        @pytest.fixture(scope="session", params=["f32", "bf16"])
        def dtype(request): return request.param
        @prefork("session")
        def model(size): return size
        """,
        name="conftest",
    )
    suite.write(
        DEFINE,
        """
        @prefork("module")
        def lenient():
            with pytest.MonkeyPatch.context() as patch: patch.setenv("LENIENT", "1"); yield
        def test_sets(lenient, dtype): pass
        """,
        name="test_a",
    )
    suite.write(
        DEFINE,
        """
        @prefork("module")
        def other(): pass
        def test_leak(other, dtype): assert "LENIENT" in os.environ
        @prefork("module")
        def model(model): return model
        @pytest.mark.parametrize("size", [1, 2], scope="session")
        def test_override(model, size): assert model == 1
        @prefork("module")
        def warns(): warnings.warn("old")
        @pytest.mark.filterwarnings("error")
        def test_warning(warns): pass
        """,
        name="test_b",
    )
    plain = suite.run("--xla-isolate=off").outcomes
    assert sorted(plain.values()) == ["error"] + ["failed"] * 3 + ["passed"] * 3
    suite.run("--xla-isolate=all").expect(**plain)


def test_a_teardown_has_no_lease_so_it_is_kept_off_the_tpu(suite):
    suite.write(
        DEFINE,
        """
        @prefork("session")
        def data(): yield; note("backend", os.environ["PJRT_DEVICE"], os.environ["JAX_PLATFORMS"])
        @xla_isolated
        def test_it(data): pass
        """,
    )
    suite.run(PJRT_DEVICE=None, JAX_PLATFORMS=None).expect(test_it="passed")
    assert suite.notes("backend") == ["CPU cpu"]


def test_a_teardown_is_held_to_the_warning_filters(suite):
    suite.write(
        DEFINE,
        """
        pytestmark = xla_isolated
        @prefork("module")
        def threaded():
            yield
            thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()
        def test_it(threaded): pass
        @prefork("module")
        def old(): yield; warnings.warn("old")
        @pytest.mark.filterwarnings("error")
        def test_strict(old): pass
        def test_lenient(old): pass
        """,
    )
    run = suite.run("-W", "error::pytest.PytestUnhandledThreadExceptionWarning")
    run.expect(test_it="error", test_strict="passed", test_lenient="passed")
    assert "ZeroDivisionError" in run.text("test_it")


def test_a_fixture_whose_forks_freeze_does_not_end_the_run(suite):
    suite.write(
        DEFINE,
        """
        @prefork("module")
        def data(): os.register_at_fork(after_in_child=lambda: time.sleep(999))
        @xla_isolated(timeout=5)
        def test_it(data): pass
        @xla_isolated
        def test_next(): pass
        """,
    )
    run = suite.run().expect(test_it="failed", test_next="passed")
    assert "timed out" in run.text("test_it")
