"""The traces of jax.jit, on the real JAX."""

import pytest


@pytest.mark.jax
def test_traces_are_counted_and_explained(suite):
    suite.write("""
        import jax, jax.numpy as jnp, numpy as np
        pytestmark = xla_isolated
        ran = []
        def step(x, mode="a"):
            ran.append(1)
            return jnp.sin(x).sum()
        fast = jax.jit(step, static_argnames="mode")
        def test_as_often_as_the_body_runs():
            with xla_budget() as spent:
                for size in (2, 2, 3):
                    fast(jnp.ones(size)), fast(np.ones(size, "f")), jax.jit(step)(jnp.ones(size))
                    jax.grad(fast)(jnp.ones(size + 5))
            assert spent.traces == len(ran) >= 4
        def test_shape():
            fast(np.ones(4))
            with xla_budget(traces=0): fast(np.ones(5))
        def test_static():
            fast(np.ones(4), mode="first")
            with xla_budget(traces=0): fast(np.ones(4), mode="second")
        def test_defined_again():
            with xla_budget(traces=1):
                for _ in range(3): jax.jit(lambda x: x + 1)(np.ones(4))
    """)
    run = suite.run("--tb=short", JAX_PLATFORMS="cpu").expect(
        test_as_often_as_the_body_runs="passed",
        test_shape="failed",
        test_static="failed",
        test_defined_again="failed",
    )
    for name, parts in {
        "test_shape": ["1 trace, but", "1 x step at", "step was traced again", "f32[5]"],
        "test_static": ["step was traced again", "first"],
        "test_defined_again": ["3 x <lambda> at", "a new function object"],
    }.items():
        assert all(part in run.text(name) for part in parts), run.text(name)
    assert run.properties("test_shape")["xla_traces"] == "2"
