"""A new interpreter runs the parameters that were collected, or says that it cannot."""

import pytest

from tests.harness import slow

ELSEWHERE = """
    def shuffled(values):
        first = os.environ.setdefault("FIRST", str(os.getpid())) == str(os.getpid())
        return values if first else values[::-1]
    class Kind:
        def __init__(self, name, **more): self.name, self.more, self.lock = name, more, threading.Lock()
"""


@pytest.mark.parametrize("keywords", [slow("fresh=True"), "env={'A': 1}"])
def test_values_in_another_order(suite, keywords):
    suite.write(
        ELSEWHERE,
        f"pytestmark = xla_isolated({keywords})",
        """
        import asyncio, queue
        from absl.testing import parameterized
        KINDS = shuffled([Kind("good", tags={"a", "b", "c"}), Kind("bad")])
        @pytest.mark.parametrize("kind", KINDS)
        def test_object(kind): assert kind.name == "good"
        @pytest.fixture(params=KINDS)
        def given(request): return request.param
        def test_fixture(given): assert given.name == "good"
        @pytest.mark.parametrize("kind", KINDS, ids=["x", "y"])
        def test_listed_ids(kind): assert kind.name == "good"
        @pytest.mark.parametrize("f", shuffled([lambda a: a + a, lambda a: a - a]))
        def test_lambda(f): assert f(1)
        @pytest.mark.parametrize("kind", shuffled([Kind([0] * 300_000, last=n) for n in (1, 0)]))
        def test_large(kind): assert kind.more["last"]
        @pytest.mark.parametrize("cls", shuffled([[queue.Queue], [asyncio.Queue]]))
        def test_class(cls): assert cls == [queue.Queue]
        class Case(parameterized.TestCase):
            @parameterized.parameters(KINDS)
            def test_absl(self, kind): assert kind.name == "good"
        """,
    )
    run = suite.run()
    assert list(run.outcomes.values()) == ["passed", "failed"] * 7
    assert "test_object[kind0]" not in run.output


def test_values_that_differ_between_interpreters(suite):
    suite.write(
        ELSEWHERE,
        """
        import logging
        from unittest import mock
        pytestmark = xla_isolated(env={"A": 1})
        @pytest.mark.parametrize("x", [object(), object(), mock.MagicMock(return_value=2), Kind(logging.getLogger()), Path("a"), iter([])])
        def test_addresses(x): pass
        @pytest.mark.parametrize("x", [pytest.param(Kind(os.getpid()), id=name) for name in "ab"])
        def test_named(x): pass
        @pytest.mark.parametrize("x", shuffled([Kind(name, pid=os.getpid()) for name in "ab"]))
        def test_lost(x): note("ran")
        @mock.patch.dict(os.environ, B="1")
        def test_bf16(): pass
        @mock.patch.dict(os.environ, B="2")
        def test_bf32(): pass
        @pytest.mark.parametrize("x", [pytest.param(os.environ.get("A"), id="set"), pytest.param(None, id="none")])
        def test_from_the_environment(x): assert x is None
        """,
    )
    run = suite.run()
    assert list(run.outcomes.values()) == ["passed"] * 8 + ["failed"] * 2 + [
        "passed",
        "passed",
        "failed",
        "passed",
    ], run.output
    assert "other parameters for test_lost[x0]" in run.text("test_lost[x0]")
    assert not suite.notes("ran")


@pytest.mark.xla
def test_dtypes_tensors_and_models(suite):
    suite.write(
        ELSEWHERE,
        """
        pytestmark = xla_isolated(env={"A": 1})
        @pytest.mark.parametrize("dtype", shuffled([torch.float32, torch.bool]))
        def test_dtype(dtype): assert dtype is not torch.bool
        @pytest.mark.parametrize("x", shuffled([torch.ones(2), torch.zeros(2)]))
        def test_tensor(x): assert x.all()
        @pytest.mark.parametrize("layer", shuffled([torch.nn.Linear(2, 3), torch.nn.Linear(2, 4)]))
        def test_random_weights(layer): assert layer.out_features == 3
        """,
        xla=True,
    )
    assert list(suite.run().outcomes.values()) == ["passed", "failed"] * 3
