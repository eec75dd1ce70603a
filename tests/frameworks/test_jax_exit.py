"""The wait for JAX's unread computations, at a process's exit."""

import pytest

pytestmark = pytest.mark.jax


def test_the_exit_waits_for_computations_and_not_for_daemon_threads(suite):
    suite.write("""
        import multiprocessing.util
        import jax, jax.numpy as jnp, numpy as np
        from pytest_xla_isolate._frameworks import jax_exit

        def load_batches(has_begun):
            matrix = np.ones((200, 200))
            while True:
                matrix @ matrix  # its pool of threads then spins for a while
                has_begun.set()
                time.sleep(0.005)

        @xla_isolated(timeout=120)
        @pytest.mark.parametrize("has_a_daemon", [False, True])
        def test_it(has_a_daemon):
            jax_exit._LONGEST = 9999  # so that a wait in vain is a hang
            if has_a_daemon:
                has_begun = threading.Event()
                threading.Thread(target=load_batches, args=[has_begun], daemon=True).start()
                has_begun.wait()
            result = jax.jit(lambda a: a @ a @ a @ a @ a @ a @ a)(jnp.eye(1200))
            # In a fork, multiprocessing's exit handler runs after ours.
            multiprocessing.util.Finalize(None, lambda: note("ready", result.is_ready()), exitpriority=0)
    """)
    run = suite.run(OPENBLAS_NUM_THREADS="2")
    assert (run.code, suite.notes("ready")) == (0, ["True", "True"]), run.output
