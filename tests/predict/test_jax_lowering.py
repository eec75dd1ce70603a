"""``--xla-predict=lowering``: what a TPU refuses fails, and nothing else does."""

import re

import pytest

pytestmark = pytest.mark.jax

LOWERING, SHARED = "--xla-predict=lowering", "--xla-isolate=shared"
JAX = """
    import functools
    import jax, jax.numpy as jnp, numpy as np
    from jax import P
    from jax.experimental import io_callback, pallas as pl
    from jax.experimental.pallas import tpu as pltpu
    from jax.lax import platform_dependent
    X, EYE = np.arange(16 * 256, dtype="float32").reshape(16, 256), np.eye(4, dtype="float32")
    def twice(x, out): out[...] = x[...] * 2
    def call(x, kernel=twice, block=(8, 128), **options):
        spec, grid = pl.BlockSpec(block, lambda i, j: (i, j)), (16 // block[0], 256 // block[1])
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, shape, grid=grid, in_specs=[spec], out_specs=spec, **options)(x)
    def eigenvalues(a): return jnp.linalg.eigvals(a).real
    def with_a_semaphore(use, **options):
        def kernel(x, out, semaphore):
            use(semaphore)
            twice(x, out)
        return call(X, kernel, scratch_shapes=[pltpu.SemaphoreType.REGULAR], **options).block_until_ready()
    def cores(): return (getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh)(axis_name="core")
    def on_all(function):
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))
"""
REFUSED = """
    def test_eager(): jnp.linalg.eig(EYE)
    def test_eager_again(): jnp.linalg.eig(EYE)
    def test_nested(): jax.jit(lambda a: jax.lax.map(eigenvalues, a))(EYE[None])
    def test_sharded(): on_all(eigenvalues)(np.stack([EYE] * 4))
    def test_block(): call(X, block=(4, 64), interpret=True)
    def test_block_in_the_tpu_interpreter(): call(X, block=(4, 64), interpret=pltpu.InterpretParams())
    def test_operation():
        def kernel(x, out):
            out[...] = jnp.sort(x[...])
        call(X, kernel, interpret=True)
    def test_ffi():
        jnp.linalg.cholesky(EYE)  # registers LAPACK's targets
        jax.ffi.ffi_call("lapack_sgeqrf_ffi", [EYE, EYE[0]], input_output_aliases={0: 0})(EYE)
    def test_tpu_branch(): jax.jit(lambda a: platform_dependent(a, cpu=jnp.diag, tpu=eigenvalues))(EYE)
    def test_no_tpu_branch(): platform_dependent(EYE, cpu=jnp.diag)
    def test_out_of_bounds():
        def past_the_end(x, out): out[...] = x[pl.ds(8 * pl.program_id(0) + 8, 8), :]
        call(X, past_the_end).block_until_ready()
    def test_block_on_one_device(): call(jax.device_put(X, jax.devices()[0]), block=(4, 64), interpret=True)
    def test_beside_a_kernel_on_one_device():
        jax.jit(lambda x: (eigenvalues(x[:4, :4]), call(x)))(jax.device_put(X, jax.devices()[0]))
    def test_out_of_bounds_by_a_scalar():
        @jax.jit
        def pick(x, i):
            def body(x, out): pltpu.sync_copy(x.at[i], out)
            return pl.kernel(body, jax.ShapeDtypeStruct(X.shape, X.dtype), mesh=cores())(x)
        pick(X[None], 5).block_until_ready()
    def test_left_signalled(): with_a_semaphore(pl.semaphore_signal)
    def test_deadlock(): with_a_semaphore(pl.semaphore_wait)
    def test_out_of_bounds_on_each_device():
        def asks_its_place(x, out): out[...] = x[pl.ds(8 * jax.lax.axis_index("x") + 8, 8), :]
        on_all(lambda x: call(x, asks_its_place))(np.tile(X, (4, 1))).block_until_ready()
"""
# A TPU would pass these.
BEYOND_THE_INTERPRETER = """
    def test_not_implemented(): with_a_semaphore(lambda semaphore: pl.semaphore_wait(semaphore, pl.semaphore_read(semaphore)))
    def test_not_implemented_on_each_device():
        def kernel(x, out, semaphore): out[...] = x[...] + pl.semaphore_read(semaphore) + jax.lax.axis_index("x")
        on_all(lambda x: call(x, kernel, scratch_shapes=[pltpu.SemaphoreType.REGULAR]))(np.tile(X, (4, 1)))
    def noise(x, out):
        pltpu.prng_seed(jax.lax.axis_index("x"))
        out[...] = pltpu.prng_random_bits(out.shape).astype("float32")
    noisy = on_all(lambda x: call(x, noise))
    def test_random(): assert noisy(np.tile(X, (4, 1))).any()
    def test_random_again(): assert noisy(np.tile(X, (4, 1))).any()
"""
ALLOWED = """
    def test_kernel(): assert (call(X) == 2 * X).all()
    def test_kernels_side_by_side():
        results = jax.jit(lambda x: [call(x + n) for n in range(3)])(X)
        assert all((result == 2 * (X + n)).all() for n, result in enumerate(results))
    def test_kernel_under_checkpoint():
        double = jax.custom_vjp(lambda x: call(x))
        double.defvjp(lambda x: (call(x), None), lambda _, g: (call(g),))
        assert (jax.grad(lambda x: jax.checkpoint(double)(x).sum())(X) == 2).all()
    def test_kernel_on_each_device(): assert (on_all(call)(np.tile(X, (4, 1))) == np.tile(2 * X, (4, 1))).all()
    def test_kernel_that_sends():
        def kernel(x, out, sent, received):
            right = jax.lax.rem(jax.lax.axis_index("x") + 1, 4)
            copy = pltpu.make_async_remote_copy(x, out, sent, received, device_id=(right,))
            copy.start()
            copy.wait()
        spec, semaphores = pl.BlockSpec(memory_space=pl.ANY), [pltpu.SemaphoreType.DMA] * 2
        send = pl.pallas_call(kernel, X[:8], in_specs=[spec], out_specs=spec, scratch_shapes=semaphores)
        whole = np.concatenate([X, -X])
        side_by_side = on_all(lambda x: send(x) + jax.jit(send)(pl.pallas_call(twice, x)(x)))
        assert (side_by_side(whole) == np.roll(3 * whole, 8, 0)).all()
    def test_kernel_on_a_core():
        def body(x, out, buffer):
            pltpu.sync_copy(x, buffer)
            pltpu.sync_copy(buffer, out)
        copy = lambda x, out: pl.run_scoped(functools.partial(body, x, out), pltpu.VMEM(X.shape, X.dtype))
        assert (jax.jit(pl.kernel(copy, jax.ShapeDtypeStruct(X.shape, X.dtype), mesh=cores()))(X) == X).all()
    def test_kernel_that_closes_over_scalars():
        @functools.partial(jax.jit, static_argnums=0)
        def pick(own_place, x, i, j):
            def body(x, out): pltpu.sync_copy(x.at[i - j + (jax.lax.axis_index("core") if own_place else 0)], out)
            return pl.kernel(body, jax.ShapeDtypeStruct(X.shape, X.dtype), mesh=cores())(x)
        for own_place in (False, True):
            assert (pick(own_place, np.stack([X, -X]), 3, 2) == -X).all()
    def test_kernel_with_an_input_in_vmem():
        tied = lambda x: pl.pallas_call(twice, X)(pltpu.with_memory_space_constraint(x, pltpu.VMEM))
        assert (jax.jit(tied)(X) == 2 * X).all()
    def test_semaphore(): with_a_semaphore(lambda s: (pl.semaphore_signal(s), pl.semaphore_wait(s)))
    def test_unchecked_semaphore():
        with_a_semaphore(pl.semaphore_signal, compiler_params=pltpu.CompilerParams(disable_semaphore_checks=True))
    def test_interpreted(): assert (call(X, interpret=pltpu.InterpretParams()) == 2 * X).all()
    def test_callbacks():
        seen = []
        @jax.jit
        def program(a):
            io_callback(seen.append, None, a, ordered=True)
            jax.debug.print("{}", a, ordered=True)
            return jax.pure_callback(lambda a: eigenvalues(a[:3, :3]), EYE[0, :3], a)
        assert program(EYE).sum() == 3 and len(seen) == 1
    def test_cpu_branch(): jax.jit(lambda a: platform_dependent(a, cpu=eigenvalues, default=jnp.diag))(EYE)
    def test_eager_cpu_branch(): platform_dependent(EYE, cpu=jnp.linalg.eig, default=jnp.diag)
    def test_kernel_in_an_eager_cpu_branch():
        platform_dependent(X, cpu=lambda x: call(x, block=(4, 64), interpret=True), default=call)
    def test_put_on_the_cpu(): jnp.linalg.eig(jax.device_put(EYE, jax.devices("cpu")[0]))
    def test_cpu_by_default():
        with jax.default_device("cpu"): jnp.linalg.eig(EYE)
    def test_on_the_host():
        from jax._src import compute_on as module
        on = getattr(module, "compute_on2", module.compute_on)
        on_the_host = on(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
        jax.jit(on_the_host(jnp.linalg.cholesky)).lower(EYE)
    def test_exported(): assert jax.export.export(jax.jit(eigenvalues))(EYE).call(EYE).sum() == 4
    def test_expected():
        with pytest.raises(NotImplementedError, match="platform tpu"): jax.scipy.linalg.schur(EYE)
    def test_budget():
        with xla_budget(compiles=2, traces=2):
            jax.jit(lambda a: jnp.linalg.eigh(a))(EYE)
            jax.jit(lambda x: call(x) + 1)(X).block_until_ready()
    def test_no_tpu_was_started():
        assert list(jax.extend.backend.backends()) == ["cpu"] and "libtpu" not in sys.modules
"""


def section(run, name):
    return run.text(name).partition("- TPU lowering -")[2].partition("\n")[2]


def outcomes(source, outcome):
    return dict.fromkeys(re.findall(r"def (test_\w+)", source), outcome)


def test_in_a_shared_process_each_test_gets_its_own_verdict_and_lines(suite):
    unrelated = """
    def test_wrong(): assert jnp.ones(2).sum() == 3
    def test_wrong_everywhere(): jax.jit(lambda a: jax.experimental.checkify.check(a > 0, "no"))(1)
    """
    # What was allowed must not hide a refusal, nor a failed kernel harm the next.
    after = "def test_kernel_afterwards(): assert (call(X + 1) == 2 * X + 2).all()"
    imports = "import jax.extend, jax.experimental.checkify"
    suite.write(JAX, imports, ALLOWED, REFUSED, BEYOND_THE_INTERPRETER, unrelated, after)
    run = suite.run(SHARED, LOWERING, "--xla-simulate=v5e-4", JAX_PLATFORMS="cpu")
    failing = REFUSED + BEYOND_THE_INTERPRETER + unrelated
    run.expect(**outcomes(ALLOWED + after, "passed"), **outcomes(failing, "failed"))
    for name, words in {
        "test_eager": ["lower eig for a TPU v5e", "def test_eager()", "not found for platform tpu"],
        "test_eager_again": ["def test_eager_again()"],
        "test_nested": ["def test_nested()", "def eigenvalues("],
        "test_sharded": ["lower eig "],
        "test_block": ["lower pallas_call ", "def test_block()", "block shape"],
        "test_block_in_the_tpu_interpreter": ["block shape"],
        "test_operation": ["lower sort ", "out[...] = jnp.sort(x[...])"],
        "test_ffi": ["lapack_sgeqrf_ffi is registered for the CPU"],
        "test_tpu_branch": ["lower eig "],
        "test_no_tpu_branch": ["platform_index"],
        "test_out_of_bounds": ["a fault", "past_the_end at ", "Out-of-bounds read"],
        "test_out_of_bounds_on_each_device": ["a fault", "asks_its_place", "Out-of-bounds read"],
        "test_block_on_one_device": ["block shape"],
        "test_beside_a_kernel_on_one_device": ["lower eig "],
        "test_out_of_bounds_by_a_scalar": ["a fault", "test_it.py:", "reading [(5,"],
        "test_left_signalled": ["a fault", "semaphore that is not zero"],
        "test_deadlock": ["a fault", "nothing will signal"],
        "test_not_implemented": ["kernel at ", "limit of the interpreter"],
        "test_not_implemented_on_each_device": ["kernel at ", "limit of the interpreter"],
        "test_random": ["noise at ", "random bits"],
        "test_random_again": ["noise at ", "random bits"],
    }.items():
        assert all(word in section(run, name) for word in words), run.text(name)
    assert "def test_eager()" not in section(run, "test_eager_again")
    assert not section(run, "test_wrong") + section(run, "test_wrong_everywhere")
    [unchecked] = [line for line in run.output.splitlines() if "could not predict" in line]
    for what in ("meant as the CPU", "exported programs", "outside jit", "interpreter cannot"):
        assert what in unchecked


def test_forks_and_ranks_have_the_default_generation_and_both_predictions(suite):
    suite.write(
        JAX,
        """
    def test_generation(): assert pltpu.get_tpu_info().generation == 6 and call(X).sum() > 0
    @xla_spawn(2, framework="jax")
    def test_ranks(): jnp.linalg.eig(EYE)
    @xla_spawn(2, framework="jax")
    def test_kernel_across_ranks():
        def kernel(x, out): out[...] = x[...] + jax.lax.axis_index("x")
        on_all(lambda _: call(jnp.asarray(X), kernel))(np.ones(jax.device_count())).block_until_ready()
    """,
    )
    run = suite.run("--xla-isolate=all", "--xla-predict=all", JAX_PLATFORMS="cpu")
    run.expect(test_generation="passed", test_ranks="failed", test_kernel_across_ranks="failed")
    assert "JAX cannot lower eig for a TPU v6e" in run.text("test_ranks")
    assert "must be in one process\nThis is a limit" in run.text("test_kernel_across_ranks")


def test_a_refusal_at_import_names_the_prediction(suite):
    suite.write(JAX, "jnp.linalg.eig(EYE)", "def test_it(): pass")
    run = suite.run(SHARED, LOWERING, JAX_PLATFORMS="cpu")
    assert run.code == pytest.ExitCode.INTERRUPTED, run.output
    assert "TPU lowering: JAX cannot lower eig" in run.output


def test_a_missing_private_name_is_a_usage_error(suite):
    suite.write(
        "from jax._src.lib import xla_client; del xla_client._custom_callback", name="conftest"
    )
    suite.write("def test_it(): pass")
    run = suite.run("--xla-isolate=all", LOWERING, JAX_PLATFORMS="cpu")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert re.search(r"lowering does not work with jax \d", run.output, re.IGNORECASE)
