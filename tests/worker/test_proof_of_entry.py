"""Honest wrappers pass and forgetful ones fail, in a test's process and in pytest's own."""

import sys

import pytest

SOURCE = """
    import asyncio, cProfile, concurrent.futures, functools, multiprocessing
    from unittest import mock
    from absl.testing import parameterized
    from hypothesis import given, settings, strategies

    def by(how):
        def decorate(test):
            @functools.wraps(test)
            def wrapper(*args, **kwargs): how(functools.partial(test, *args, **kwargs))
            return wrapper
        return decorate
    def bare(how):
        def decorate(test):
            def wrapper(): how(test)
            return wrapper
        return decorate
    def drop(test):
        def wrapper(): pass
        return wrapper
    def run(worker): worker.start(); worker.join()
    def in_process(method, target, *args):
        run(multiprocessing.get_context(method).Process(target=target, args=args))
    def by_name(name): globals()[name].__wrapped__()
    forget = by(lambda test: None)

    @mock.patch("os.getlogin")
    def test_honest_patch(getlogin): pass
    @bare(lambda test: test())
    def test_honest_without_wraps(): pass
    @by(lambda test: run(threading.Thread(target=test)))
    def test_honest_thread(): pass
    @by(lambda test: in_process("fork", test))
    def test_honest_fork(): pass
    @by(lambda test: in_process("spawn", by_name, "test_honest_spawn"))
    def test_honest_spawn(): pass
    @by(lambda test: asyncio.run(test()))
    async def test_honest_coroutine(): pass
    @by(lambda test: next(test()))
    def test_honest_generator(): yield
    @pytest.mark.asyncio
    async def test_honest_asyncio(): pass
    @settings(max_examples=2, database=None)
    @given(strategies.integers())
    def test_honest_hypothesis(x): pass
    def make(): return lambda: None
    test_honest_made = make()
    def test_honest_and_then_unwatched(): assert sys.getprofile() is None
    def note_profile(path): path.write_text(str(sys.getprofile()))
    def test_honest_and_then_its_children_unwatched(tmp_path):
        in_process("spawn", note_profile, tmp_path / "profile")
        assert (tmp_path / "profile").read_text() == "None"
    class Base(parameterized.TestCase):
        @parameterized.named_parameters(("one", 1))
        def test_honest_absl(self, x): pass
        @parameterized.parameters([1])
        @forget
        def test_forgotten_absl(self, x): pass
    class Async(unittest.IsolatedAsyncioTestCase):
        async def test_honest_async_case(self): pass
    class Plain(unittest.TestCase):
        async def test_forgotten_coroutine_case(self): pass
    class NoRun(unittest.TestCase):
        def run(self, result=None): pass
        def test_forgotten_by_run(self): pass

    @forget
    def test_forgotten(): pass
    @pytest.mark.xfail
    @forget
    def test_forgotten_xpass(): pass
    @bare(lambda test: None)
    def test_forgotten_without_wraps(): pass
    @drop
    def test_forgotten_and_dropped(): pass
    @by(lambda test: test().close())
    async def test_forgotten_coroutine(): pass
    @by(lambda test: test())
    def test_forgotten_generator(): yield
    @by(lambda test: in_process("spawn", int))
    def test_forgotten_by_spawn(): pass
    @settings(max_examples=2, database=None)
    @given(strategies.integers())
    @forget
    def test_forgotten_hypothesis(x): pass

    @by(lambda test: subprocess.run([sys.executable, "-c", ""]))
    def test_unseen_program(): pass
    @by(lambda test: cProfile.Profile().runcall(test))
    def test_profiled(): pass
    @by(lambda test: subprocess.run(["true", "/tmp/pytest-0"]))
    def test_forgotten_beside_a_program(): pass
    class Deep(unittest.TestCase):
        def setUp(self):
            def recurse(): recurse()
            self.assertRaises(RecursionError, recurse)
        def test_after_a_recursion_error(self): pass
    @pytest.fixture
    def pool():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            yield pool
    @by(lambda test: test.keywords["pool"].submit(test).result())
    def test_old_thread(pool): pass
"""
MODES = {
    "isolated": ["--xla-isolate=all"],
    "in-process": ["--xla-strict", "-o", "xla_allow_unproved=test_it.py"],
    "coverage": ["--xla-isolate=all", "-p", "pytest_cov", "--cov=."],
}


@pytest.mark.parametrize("mode", MODES)
def test_wrappers(suite, mode):
    suite.write(SOURCE)
    run = suite.run("-p", "asyncio", *MODES[mode])
    assert len(run.outcomes) == 30
    for name, outcome in run.outcomes.items():
        assert outcome == ("failed" if "forgotten" in name else "passed"), name + run.text(name)
        assert ("never ran" in run.text(name)) == ("forgotten" in name)
    unproved = run.output.partition("not proved to have run\n")[2].partition("\n=")[0]
    assert "test_unseen_program: a wrapper started another program" in unproved
    assert ("test_old_thread" in unproved) == (sys.version_info < (3, 12))
    assert "honest" not in unproved


@pytest.mark.parametrize("host", [[], ["--xla-simulate=v3-8"]])
def test_every_rank_must_enter(suite, host):
    suite.write("""
        import functools
        def on_rank_0(test):
            @functools.wraps(test)
            def wrapper(xla_rank): xla_rank or test(xla_rank)
            return wrapper
        @xla_spawn(2)
        @on_rank_0
        def test_it(xla_rank): pass
    """)
    assert "rank 1: the test never ran" in suite.run(*host).expect(test_it="failed").text("test_it")


def test_an_expected_exit_must_come_from_the_body(suite):
    suite.write("""
        @xla_isolated(exitcode=3)
        class Case(unittest.TestCase):
            def setUp(self): os._exit(3)
            def test_it(self): pass
        @xla_isolated(exitcode=3)
        class Late(unittest.TestCase):
            def tearDown(self): os._exit(3)
            def test_asserts(self): assert False
        @xla_isolated(exitcode=3)
        class Good(unittest.TestCase):
            def test_sys_exit(self): sys.exit(3)
            def test_os_exit(self): os._exit(3)
    """)
    suite.run().expect(
        test_it="failed", test_asserts="failed", test_sys_exit="passed", test_os_exit="passed"
    )


@pytest.mark.parametrize("isolate", ["all", "marked"])
def test_strict_refuses_what_is_not_proved_unless_it_is_named(suite, isolate):
    suite.ini("xla_allow_unproved =\n  test_it.py::test_named,\n  *::test_some[1]")
    suite.write("""
        import functools
        def elsewhere(test):
            return functools.wraps(test)(lambda **_: subprocess.run([sys.executable, "-c", ""]) and None)
        @xla_isolated
        def test_good(): pass
        @elsewhere
        def test_named(): pass
        @elsewhere
        def test_named_alike(): pass
        @pytest.mark.parametrize("n", [1, 2])
        @elsewhere
        def test_some(n): pass
    """)
    run = suite.run("--xla-strict", f"--xla-isolate={isolate}")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "passed", "failed"]
    text = run.text("test_named_alike")
    assert "not proved to have run, which --xla-strict forbids: a wrapper started another" in text
    assert "xla_allow_unproved = test_it.py::test_named_alike" in text
