"""Isolated tests on the real JAX, on its CPU backend."""

import pytest

pytestmark = pytest.mark.jax

JAX = "import jax, jax.numpy as jnp\ndef work(): assert jnp.ones(2).sum() == 2"


def test_devices_and_proofs(suite):
    suite.write(
        JAX,
        """
        pytestmark = xla_isolated
        def test_one(): work(); assert jax.device_count() == 1 and "torch" not in sys.modules
        @xla_isolated(devices=8)
        def test_eight(): work(); assert jax.device_count() == 8
        def test_crash(): work(); segfault()
        def test_guarded():
            if jax.default_backend() == "tpu": work()
        @xla_isolated(scope="module")
        @pytest.mark.parametrize("i", "ab")
        def test_cached(i): work()
        """,
    )
    run = suite.run("--xla-strict", JAX_PLATFORMS="cpu")
    assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == [
        "test_crash",
        "test_guarded",
    ]
    assert "never used the device" in run.text("test_guarded")
    assert run.properties("test_one")["xla_backend"] == "CPU"
    assert "slower" not in run.output


def test_imported_in_the_test_on_a_simulated_host(suite):
    suite.write(
        "@xla_isolated(devices=2)\ndef test_it(): import jax; assert jax.device_count() == 2"
    )
    suite.run("--xla-simulate=v4-8", JAX_PLATFORMS="cpu").expect(test_it="passed")


def test_a_runtime_started_at_import(suite):
    suite.write(JAX, "work()\n@xla_isolated\ndef test_it(): work()")
    run = suite.run("--xla-strict", JAX_PLATFORMS="cpu").expect(test_it="passed")
    assert "test_it.py started the jax runtime" in run.output
    run = suite.run("--xla-simulate=v4-8", JAX_PLATFORMS="cpu").expect(test_it="failed")
    assert "test_it.py started the jax runtime" in run.text("test_it")


def test_budgets_count_compiles_and_refuse_the_rest(suite):
    suite.write(
        JAX,
        """
        import numpy as np
        pytestmark = xla_isolated
        double = jax.jit(lambda x: x * 2)
        def test_steady():
            with xla_budget(compiles=1) as spent:
                for _ in range(3): double(np.ones(4))
            assert spent.compiles == 1
            with pytest.raises(RuntimeError, match="cannot count graphs with jax"): spent.graphs
        def test_shape():
            double(np.ones(4))
            with xla_budget(compiles=0): double(np.ones(5))
        def test_transfers():
            with xla_budget(transfers=0): work()
        """,
    )
    run = suite.run(JAX_PLATFORMS="cpu")
    run.expect(test_steady="passed", test_shape="failed", test_transfers="failed")
    assert "f32[4] and is now f32[5]" in run.text("test_shape")
    assert "cannot count transfers with jax" in run.text("test_transfers")
    assert run.properties("test_steady")["xla_compiles"] == "1"
    assert "xla_graphs" not in run.properties("test_steady")
