"""TPU v2 and v3, where each process runs the body from two threads."""

import pytest

V3 = "--xla-simulate=v3-8"


def test_each_rank_runs_the_body_with_its_own_fixtures(suite):
    suite.write("""
        pytestmark = xla_spawn(4)
        @pytest.fixture
        def shared(): note("shared")
        @pytest.fixture(scope="module")
        def double(xla_rank):
            yield 2 * xla_rank
            note("torn", xla_rank)
        def test_function(shared, double, xla_rank): note("function", xla_rank, double)
        @pytest.mark.asyncio
        async def test_async(xla_rank): note("async", xla_rank)
        class Case(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def place(self, xla_rank): self.rank = xla_rank
            def test_case(self): note("case", self.rank)
    """)
    suite.run(V3, "-p", "asyncio").expect(
        test_function="passed", test_async="passed", test_case="passed"
    )
    assert sorted(suite.notes("function")) == ["0 0", "1 2", "2 4", "3 6"]
    assert len(suite.notes("shared")) == 2
    for topic in ("torn", "async", "case"):
        assert sorted(suite.notes(topic)) == list("0123")


def test_one_thread_decides_the_verdict(suite):
    suite.write("""
        pytestmark = xla_spawn(2, timeout=0)
        def test_fails(xla_rank): assert xla_rank == 0; hang()
        def test_one_skips(xla_rank): xla_rank and pytest.skip("odd")
        def test_both_skip(): pytest.skip("no")
        class Case(unittest.TestCase):
            def test_case(self): self.assertEqual(threading.current_thread().name, "rank 0")
    """)
    run = suite.run(V3)
    run.expect(
        test_fails="failed", test_one_skips="failed", test_both_skip="skipped", test_case="failed"
    )
    for name in ("test_fails", "test_one_skips", "test_case"):
        assert run.text(name).startswith("rank 1: ")


@pytest.mark.xla
def test_devices_and_collectives(suite):
    suite.write(
        """
        @pytest.fixture
        def total(xla_rank, xla_device):
            return xm.all_reduce("sum", torch.tensor([xla_rank], device=xla_device)).item()
        @xla_spawn
        def test_it(total, xla_rank, xla_device):
            assert (total, xr.global_ordinal(), xla_device.index) == (28, xla_rank, xla_rank % 2)
        @xla_isolated(devices=1)
        def test_one_chip(): assert xr.global_runtime_device_count() == 2
        @xla_spawn(2)
        def test_deserter(xla_rank): xla_rank or xm.rendezvous("alone")
        """,
        xla=True,
    )
    suite.run(V3).expect(test_it="passed", test_one_chip="passed", test_deserter="failed")


def test_nothing_hides_a_threads_failure(suite):
    suite.write("""
        pytestmark = xla_spawn(2)
        @pytest.fixture
        def asks(request): return request.getfixturevalue("xla_rank")
        @pytest.fixture
        def skips_late(xla_rank): yield; pytest.skip()
        @pytest.fixture
        def yields_twice(xla_rank): yield; yield
        def test_dynamic(request): assert request.getfixturevalue("xla_rank") != 1
        def test_dynamic_in_a_fixture(asks): assert asks != 1
        def test_late_skip(skips_late): assert False
        def test_twice(yields_twice): pass
        @pytest.mark.xfail(raises=ValueError)
        def test_xfail(xla_rank, barrier=threading.Barrier(2)):
            barrier.wait()
            raise (ValueError, OSError)[xla_rank]
        class Case(unittest.TestCase):
            def tearDown(self): raise OSError
            def test_skip(self): self.skipTest("no")
    """)
    run = suite.run(V3)
    assert run.outcomes.pop("test_dynamic_in_a_fixture") == "error"
    assert list(run.outcomes.values()) == ["failed"] * 5
    assert "assert 1 != 1" in run.text("test_dynamic")


def test_xfail_covers_no_more_than_it_does_among_processes(suite):
    suite.write("""
        pytestmark = xla_spawn(2)
        @pytest.mark.xfail
        def test_one_skips(xla_rank): xla_rank and pytest.skip()
        @pytest.mark.xfail(raises=getattr(pytest, "RaisesExc", lambda cls: cls)(KeyError))
        def test_another_error(xla_rank, raised=threading.Event()):
            if xla_rank: raised.wait(); raise OSError
            raised.set(); raise KeyError
    """)
    suite.run(V3).expect(test_one_skips="failed", test_another_error="failed")
