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
