"""Who used the device: the body, only its fixtures, or nobody."""

import pytest


@pytest.mark.xla
def test_a_body_that_leaves_the_device_to_its_fixtures(suite):
    suite.write(
        """
        pytestmark = xla_isolated
        def compute():
            result = torch.ones(512, 512, device="xla").mm(torch.ones(512, 512, device="xla"))
            torch_xla.sync()  # it may still be running as the body begins
            return result
        @pytest.fixture
        def result(): return compute()
        @pytest.fixture
        def late(): yield; compute()
        def test_idle(result): pass
        def test_idle_before_teardown(late): pass
        @xla_spawn(2)
        def test_idle_ranks(result): pass
        class Case(unittest.TestCase):
            def setUp(self): compute()
            def tearDown(self): compute()
            def test_idle_case(self): pass
            def test_busy_case(self): compute()
        def test_busy_reading(result): result.cpu()
        @xla_spawn(2)
        def test_busy_rank(result, xla_rank): xla_rank and compute()
        @pytest.fixture
        def compiled(result):
            function = torch.compile(torch.sin, backend="openxla")
            function(result)
            return function
        def test_busy_compiled(compiled, result): compiled(result)
        @xla_isolated(idle_ok=True)
        def test_allowed(result): pass
        @xla_spawn(2)
        def test_busy_mesh_reduce(xla_rank): assert xm.mesh_reduce("n", xla_rank, sum) == 1
        """,
        xla=True,
    )
    run = suite.run("--xla-strict")
    assert set(run.outcomes.values()) == {"passed"}, run.output
    listed = run.output.partition("xla-isolate: 4 used the device only in fixtures")[2]
    assert {name for name in run.outcomes if f"{name}\n" in listed} == {
        name for name in run.outcomes if "idle" in name
    }, run.output
