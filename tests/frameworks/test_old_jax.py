"""A JAX that lacks a name which we use, as old releases do, gives a clear error."""

import pytest


@pytest.mark.jax
def test_what_an_old_release_cannot_do(suite):
    suite.write("""
        import jax
        jax.__version_info__, jax.__version__ = (0, 4, 30), "0.4.30"
        del jax._src.api.clean_up
        vars(jax._src.interpreters.partial_eval).pop("diff_tracing_cache_keys", None)

        @xla_isolated
        def test_traces_without_a_runtime():
            with xla_budget(traces=0):
                jax.jit(lambda x: x + 1).eval_shape(jax.ShapeDtypeStruct((3,), "float32"))

        @xla_spawn(2, framework="jax")
        def test_ranks(): pass
    """)
    run = suite.run().expect(test_traces_without_a_runtime="failed", test_ranks="failed")
    assert "cannot count traces with jax" in run.text("test_traces_without_a_runtime")
    assert "ranks need jax 0.4.38 or newer, not jax 0.4.30" in run.text("test_ranks")
