"""A budget counts also where no runtime is running as its block ends."""

import pytest


@pytest.mark.jax
def test_a_budget_holds_without_a_runtime(suite):
    suite.write("""
        import jax, jax.extend.backend, numpy as np
        pytestmark = xla_isolated

        def test_only_traces():
            with xla_budget(traces=0):
                jax.jit(lambda x: x + 1).eval_shape(jax.ShapeDtypeStruct((3,), "float32"))

        def test_stops_the_runtime():
            with xla_budget(compiles=0):
                jax.jit(lambda x: x + 1)(np.ones(3))
                jax.extend.backend.clear_backends()

        def test_only_imports():
            with xla_budget(compiles=0, graphs=0, traces=0):
                pass
    """)
    run = suite.run().expect(
        test_only_traces="failed", test_stops_the_runtime="failed", test_only_imports="passed"
    )
    assert "1 trace, but the budget allows 0" in run.text("test_only_traces")
    assert "1 compile, but the budget allows 0" in run.text("test_stops_the_runtime")


@pytest.mark.jax
def test_a_baseline_holds_without_a_runtime(suite):
    suite.write("""
        import jax, jax.extend.backend, numpy as np

        @xla_isolated
        def test_it():
            for size in range(1, int(os.environ["COMPILES"]) + 1):
                jax.jit(lambda x: x + 1)(np.ones(size))
            if size > 1:
                jax.extend.backend.clear_backends()
    """)
    baseline = "--xla-baseline=costs.json"
    suite.run(baseline, "--xla-baseline-update", COMPILES="1").expect(test_it="passed")
    run = suite.run(baseline, COMPILES="5").expect(test_it="failed")
    assert "5 compiles, but costs.json records 1" in run.text("test_it")


@pytest.mark.parametrize("module", ["jax", "torch_xla"])
def test_a_mocked_framework_spends_nothing(suite, module):
    suite.write(f"""
        from unittest.mock import MagicMock

        @xla_isolated(idle_ok=True)
        def test_it():
            sys.modules["{module}"] = MagicMock()
    """)
    assert "xla_compiles" not in suite.run().expect(test_it="passed").properties("test_it")
