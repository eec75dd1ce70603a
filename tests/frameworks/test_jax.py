"""Isolated tests on the real JAX, on its CPU backend."""

import pytest

from tests.pods import start

pytestmark = pytest.mark.jax

JAX = "import jax, jax.numpy as jnp\ndef work(): assert jnp.ones(2).sum() == 2"

RANKS = """
    import numpy as np, psutil
    from jax.experimental.multihost_utils import process_allgather, sync_global_devices
    def ranks(*args, **keywords): return xla_spawn(*args, framework="jax", timeout=200, **keywords)
"""


def test_ranks(suite):
    """First in the file, so that the others run while it waits for its deadlines."""
    suite.write(
        JAX,
        RANKS,
        """
        @ranks(2, devices=2)
        def test_world(xla_rank, xla_device):
            assert (jax.process_index(), jax.process_count(), jax.device_count()) == (xla_rank, 2, 4)
            assert xla_device == jax.local_devices()[0]
            assert process_allgather(np.array(xla_rank)).tolist() == [0, 1]
            listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
            assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
            jax.set_mesh(jax.sharding.Mesh(jax.devices(), "left as the global mesh"))
        @ranks(2, devices=2, scope="module")
        @pytest.mark.parametrize("n", range(2))
        def test_shared(n): sync_global_devices("met")
        @ranks(2, fresh=True)
        def test_fresh(): sync_global_devices("met")
        @ranks(3)
        @pytest.mark.parametrize("victim", [0, 2])
        def test_crash(xla_rank, victim):
            sync_global_devices("met")
            if xla_rank == victim: segfault()
            sync_global_devices("never")
        @ranks(2)
        def test_failure(xla_rank):
            assert xla_rank, "the coordinator"
            sync_global_devices("never")
        @ranks(2)
        @pytest.mark.xfail(raises=KeyError)
        @pytest.mark.parametrize("victim", [0, 1])
        def test_expected(xla_rank, victim):
            sync_global_devices("met")
            if xla_rank == victim: raise KeyError
            sync_global_devices("never")
        @ranks(2)
        @pytest.mark.xfail(raises=KeyError)
        @pytest.mark.parametrize("victim", [0, 1])
        @pytest.mark.parametrize("waits", [False, True])
        def test_early(xla_rank, victim, waits):
            if xla_rank == victim: raise KeyError
            sync_global_devices("never") if waits else time.sleep(2)
        @ranks(2)
        @pytest.mark.xfail(raises=KeyError)
        def test_not_hidden(xla_rank):
            if xla_rank == 0: note("raised"); raise KeyError
            await_note("raised")
            for size in range(1, 20): jnp.ones(size).sum().block_until_ready()
            raise IndexError
        @xla_spawn(2, framework="jax", timeout=10)
        @pytest.mark.parametrize("each", [1, pytest.param(2, marks=xla_spawn(devices=2))])
        def test_unread_collective(xla_rank, each):
            mesh, Spec = jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec
            rows, whole = (jax.NamedSharding(mesh, Spec(*axes)) for axes in ("x", ""))
            matrix = jax.make_array_from_process_local_data(rows, np.ones((500, 1000), "f"))
            total = jax.jit(lambda a: (a @ a).sum(), out_shardings=whole)
            total(matrix).block_until_ready()
            if xla_rank == each - 1: total(matrix)
        @xla_spawn(2, framework="jax", devices=2, scope="module", timeout=10)
        @pytest.mark.parametrize("caller", [0, 1, None])
        def test_unread_in_a_shared_process(xla_rank, caller):
            if xla_rank == caller: jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(2))
        @xla_spawn(2, framework="jax", devices=2, timeout=10)
        def test_unread_without_jit(xla_rank):
            jax.config.update("jax_disable_jit", True)
            rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
            ones = jax.make_array_from_process_local_data(rows, np.ones(2))
            assert ones.sum() == 4
            if xla_rank == 1: ones.sum()
        @xla_spawn(2, devices=2)
        def test_not_named(): pass
        """,
    )
    run = suite.run(JAX_PLATFORMS="cpu")
    failed = {"test_crash[0]": "rank 0: SIGSEGV", "test_crash[2]": "rank 2: SIGSEGV"}
    failed["test_failure"] = "rank 0: failed during call: AssertionError: the coordinator"
    failed |= {f"test_unread_collective[{n}]": f"rank {n - 1}: timed out" for n in (1, 2)}
    failed |= {f"test_unread_in_a_shared_process[{n}]": f"rank {n}: timed out" for n in (0, 1)}
    failed["test_unread_without_jit"] = "rank 1: timed out"
    failed["test_not_hidden"] = "rank 1: failed during call: IndexError"
    run.expect(
        **dict.fromkeys(["test_world", "test_shared[0]", "test_shared[1]", "test_fresh"], "passed"),
        **dict.fromkeys(["test_expected[0]", "test_expected[1]"], "xfailed"),
        **{f"test_early[{waits}-{n}]": "xfailed" for waits in (False, True) for n in (0, 1)},
        **dict.fromkeys(failed, "failed"),
        **{"test_unread_in_a_shared_process[None]": "passed"},
        test_not_named="error",
    )
    assert {name: run.text(name)[: len(start)] for name, start in failed.items()} == failed
    assert "slower" not in run.output
    assert "Check failure" not in run.output.partition("= ERRORS =")[0]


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


def test_each_test_of_a_shared_process_proves_its_own_use(suite):
    suite.write(
        JAX,
        """
        import numpy as np
        pytestmark = xla_isolated(scope="module")
        double, HOST, KEPT = jax.jit(lambda x: x * 2), np.ones(3, "f"), []
        def test_copy(): np.asarray(jax.device_put(HOST))
        def test_compiles(): double(HOST)
        def test_idle(): pass
        def test_cached(): double(HOST)
        def test_idle_tracing(): jax.eval_shape(double, HOST)
        def test_nans_are_still_found():
            with jax.debug_nans(True), pytest.raises(FloatingPointError):
                double(HOST); double(HOST); double(HOST * np.nan)
        def test_cached_after_that(): double(HOST)
        def test_keeps(): KEPT.append(double(HOST))
        def test_reads(): jax.device_get(KEPT[0])
        def test_unproved(): np.asarray(KEPT.pop())
        @xla_spawn(2, framework="jax", devices=2, scope="module")
        class TestRanks:
            def test_ranks(self): double(HOST)
            def test_idle_ranks(self): pass
        """,
    )
    run = suite.run("--xla-strict", JAX_PLATFORMS="cpu")
    failed = {name: run.text(name) for name, got in run.outcomes.items() if got != "passed"}
    assert failed.pop("test_unproved").startswith("not proved to have used the device")
    assert list(failed) == ["test_idle", "test_idle_tracing", "test_idle_ranks"], run.output
    assert all("never used the device" in text for text in failed.values()), run.output
    run = suite.run("-k", "keeps or unproved", JAX_PLATFORMS="cpu")
    run.expect(test_keeps="passed", test_unproved="passed")
    assert "1 not proved to have used the device" in run.output


def test_a_filtered_traceback_has_only_the_users_frames(suite):
    suite.write(
        JAX,
        """
        @xla_isolated
        def test_it():
            jax.config.update("jax_traceback_filtering", "remove_frames")
            divide = jax.jit(lambda x: 0.0 / x)
            divide(2.0)
            with jax.debug_nans(True), pytest.raises(ZeroDivisionError) as caught:
                divide(0.0)
            assert {str(entry.path) for entry in caught.traceback} == {__file__}
        """,
    )
    suite.run(JAX_PLATFORMS="cpu").expect(test_it="passed")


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
        def test_deaf():
            with xla_budget(compiles=0): jax.monitoring.clear_event_listeners(); work()
        def test_transfers():
            with xla_budget(transfers=0): work()
        """,
    )
    run = suite.run(JAX_PLATFORMS="cpu")
    run.expect(
        test_steady="passed", test_shape="failed", test_deaf="failed", test_transfers="failed"
    )
    assert "f32[4] and is now f32[5]" in run.text("test_shape")
    assert "cannot count transfers with jax" in run.text("test_transfers")
    assert run.properties("test_steady")["xla_compiles"] == "1"
    assert "xla_graphs" not in run.properties("test_steady")


def test_ranks_draw_their_own_values_at_import(suite):
    suite.write(
        "import numpy as np\nDRAWN = np.random.rand()",
        JAX,
        "@xla_spawn(2, framework='jax')\ndef test_it(): note('drawn', DRAWN)",
    )
    suite.run(JAX_PLATFORMS="cpu").expect(test_it="passed")
    assert len(set(suite.notes("drawn"))) == 2


def test_a_pod(suite):
    suite.write(
        JAX,
        RANKS,
        """
        @ranks()
        def test_by_host(): assert (process_allgather(np.array(1)).sum(), jax.device_count()) == (2, 8)
        @ranks()
        def test_crash(xla_rank): segfault() if xla_rank else sync_global_devices("never")
        @ranks()
        @pytest.mark.xfail(raises=KeyError)
        @pytest.mark.parametrize("other", ["waits", "sleeps", "fails"])
        def test_expected(xla_rank, other):
            if xla_rank == 0: note(other); raise KeyError
            await_note(other)
            if other == "waits": sync_global_devices("never")
            if other == "sleeps": return time.sleep(2)
            for size in range(1, 20): jnp.ones(size).sum().block_until_ready()
            raise IndexError
        """,
    )
    expected = {f"test_expected[{n}]": "xfailed" for n in ("waits", "sleeps")}
    expected["test_expected[fails]"] = "failed"
    for run in start(suite, "", "", host="v4-8", JAX_PLATFORMS="cpu"):
        run.wait().expect(test_by_host="passed", test_crash="failed", **expected)
        assert run.text("test_crash").startswith("host 1 (127.0.0.1): rank 1: SIGSEGV")
