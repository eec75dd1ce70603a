"""``--xla-predict=precision`` on the real JAX."""

import importlib.metadata

import pytest

pytestmark = pytest.mark.jax

PREDICT = ("--xla-isolate=shared", "--xla-predict=precision")
JAX = """
import jax, jax.export, jax.numpy as jnp, ml_dtypes, numpy as np
from jax import lax

random = np.random.default_rng(0)
A, B, C = random.normal(size=(3, 16, 16)).astype("float32")

def bf16(x):
    if np.iscomplexobj(x):
        return bf16(x.real) + 1j * bf16(x.imag)
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype("float64")

def wide(x):
    return np.asarray(x).astype("float64")

def close(found, wanted, atol=1e-5):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=atol)
"""


def has_lowering():
    return tuple(map(int, importlib.metadata.version("jax").split(".")[:2])) >= (0, 9)


def all_pass(run, count):
    assert list(run.outcomes.values()) == ["passed"] * count, run.output
    assert run.code == 0, run.output


def test_products_give_what_a_tpu_gives(suite):
    suite.write(
        JAX,
        """
        def test_results_published_from_tpus():
            # jax-ml/jax 9973, and 16349, where one row at a time is not rounded.
            x = jnp.array([[0.3744, 0.1656], [0.4707, 0.1663]])
            y = jnp.array([[0.3946, 0.1186], [0.1569, 0.3145]])
            close(x @ y, [[0.17405128, 0.09669876], [0.21180916, 0.10805416]], 3e-8)
            with jax.threefry_partitionable(False):
                _, one, two = jax.random.split(jax.random.PRNGKey(0), 3)
                x, y = jax.random.normal(one, (1, 2, 4)), jax.random.normal(two, (4, 2))
            close(x @ y, [[[0.31184387, 5.3089447], [0.5985794, 3.6086464]]], 1e-6)
            close(x[:, :1] @ y, [[[0.31908777, 5.3246055]]], 1e-4)

        def test_eager_jitted_and_in_a_loop():
            looped = lambda a, b: lax.fori_loop(0, 1, lambda _, x: x @ b, a)
            for product in jnp.dot, jax.jit(jnp.matmul), looped:
                close(product(A, B), bf16(A) @ bf16(B))
                close(product(A, B), bf16(A) @ bf16(B))
            with jax.disable_jit():
                close(jnp.einsum("ij,kj", A, B), bf16(A) @ bf16(B).T)

        def test_backward():
            close(jax.vjp(lambda a: a @ B, A)[1](C)[0], bf16(C) @ bf16(B).T)

        def test_vectors_are_not_rounded():
            for a, b in (A, B[0]), (A[:1], B), (A[0], B[0]), (A[:, :1], B[:1]):
                close(jnp.matmul(a, b), wide(a) @ b)
            close(jnp.einsum("bi,bi->b", A, B), (wide(A) * B).sum(1))
            close(jax.vmap(lambda row: B @ row)(jnp.array(A)), bf16(A) @ bf16(B).T)

        def test_precisions():
            a, b = A.copy(), B.copy()
            a[1:], a[:, 1:] = 0, 0  # one term, so that no sum hides the last bits
            cut = lambda x: wide((x.view("int32") & -65536).view("float32"))
            rest = lambda x: bf16(x - cut(x))
            three = cut(a) @ cut(b) + cut(a) @ rest(b) + rest(a) @ cut(b)
            for precision, wanted in [
                ("high", three),
                ("BF16_BF16_F32_X3", three),
                ("BF16_BF16_F32", bf16(a) @ bf16(b)),
                ("BF16_BF16_F32_X6", wide(a) @ b),
                ("F32_F32_F32", wide(a) @ b),
                ("highest", wide(a) @ b),
                (("highest", "default"), wide(a) @ bf16(b)),
                (("default", "high"), bf16(a) @ (cut(b) + rest(b))),
            ]:
                found = [jnp.dot(a, b, precision=precision)]
                if isinstance(precision, str):
                    with jax.default_matmul_precision(precision):
                        found.append(jnp.dot(a, b))
                np.testing.assert_allclose(found, [wanted] * len(found), rtol=2e-7)
            close(jnp.dot(A, B[0], precision="BF16_BF16_F32"), bf16(A) @ bf16(B[0]))

        def test_infinity_stays():
            ones = jnp.ones((2, 2))
            assert (jnp.dot(ones * jnp.inf, ones, precision="high") == jnp.inf).all()

        def test_types():
            z = A + 1j * B
            close(jnp.dot(z, z), bf16(z) @ bf16(z))
            assert 1e-5 < abs(jnp.dot(z, z, precision="high") - z.astype(complex) @ z).max() < 1e-3
            narrow = lambda a: jnp.dot(*[a.astype("bfloat16")] * 2, preferred_element_type="float32")
            close(jax.jit(narrow)(A), bf16(A) @ bf16(A))
            whole = np.full((2, 2), 1001)
            assert (jnp.dot(whole, whole) == whole @ whole).all()
            with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
                close(jnp.dot(wide(A), wide(B)), wide(A) @ B, 1e-12)

        @pytest.mark.parametrize("groups", [1, 4])
        def test_convolutions(groups):
            x, kernel = A.reshape(1, 4, 8, 8), B.ravel()[: 64 // groups].reshape(4, -1, 2, 2)
            def both(x, kernel, g, precision=None):
                convolve = lambda x, kernel: lax.conv_general_dilated(
                    x, kernel, (1, 1), "SAME", feature_group_count=groups, precision=precision
                )
                y, backward = jax.vjp(convolve, x, kernel)
                return y, *backward(g)
            given = x, kernel, C.reshape(x.shape)
            wanted = both(*(bf16(x).astype("float32") for x in given), "highest")
            for found, wanted, exact in zip(both(*given), wanted, both(*given, "highest")):
                close(found, wanted)
                assert abs(found - exact).max() > 1e-3

        def test_transposed_convolution():
            x, kernel = A.reshape(1, 8, 8, 4), B[:4].reshape(2, 2, 4, 4)
            wanted = lax.conv_transpose(bf16(x), bf16(kernel), (2, 2), "SAME", precision="highest")
            close(lax.conv_transpose(x, kernel, (2, 2), "SAME"), wanted)

        def test_attention():
            x = A.reshape(1, 8, 2, 16)
            with jax.default_matmul_precision("highest"):
                exact = jax.nn.dot_product_attention(x, x, x)
            assert 1e-4 < abs(jax.nn.dot_product_attention(x, x, x) - exact).max() < 5e-2

        def test_ragged():
            found = lax.ragged_dot(A, np.stack([B, C]), np.array([6, 10], "int32"))
            close(found, np.vstack([bf16(A[:6]) @ bf16(B), bf16(A[6:]) @ bf16(C)]))

        def test_scaled():
            if hasattr(lax, "scaled_dot"):
                scaled = lambda a, b: lax.scaled_dot(a, b, preferred_element_type="float32")
                close(jax.jit(scaled)(A, B), bf16(A) @ bf16(B))

        def test_pallas():
            from jax.experimental import pallas
            from jax.experimental.pallas import tpu
            def kernel(a, b, out):
                out[...] = a[...] @ b[...]
            for interpret in True, tpu.InterpretParams():
                call = pallas.pallas_call(kernel, out_shape=jnp.array(A), interpret=interpret)
                close(call(A, B), bf16(A) @ bf16(B))

        def test_lowered_and_exported_programs_are_the_users_own():
            lowered = jax.jit(jnp.dot).lower(A, B)
            compiled = lowered.compile()
            for _ in range(2):
                close(compiled(A, B), bf16(A) @ bf16(B))
            shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), "float32")
            exported = jax.export.export(jax.jit(jnp.dot))(shape, shape)
            close(exported.call(A, B), bf16(A) @ bf16(B))
            assert "reduce_precision" not in lowered.as_text() + exported.mlir_module()

        def test_results_keep_their_structure():
            function = jax.jit(lambda a: {"product": a @ a, "more": (a, None)})
            assert len({jax.tree.structure(function(A)) for _ in range(3)}) == 1

        def test_on_the_host():
            from jax.experimental.compute_on import compute_on
            try:
                on_the_host = compute_on("device_host")
            except TypeError:  # a newer JAX
                on_the_host = compute_on(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
            close(jax.jit(on_the_host(lambda a: a @ B))(A), wide(A) @ B)

        @xla_isolated(devices=2)
        def test_sharded():
            mesh, P = jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec
            a = jax.device_put(A, jax.NamedSharding(mesh, P(None, "x")))
            close(a @ B, bf16(A) @ bf16(B))
            close(jnp.dot(a, B, precision="high"), wide(A) @ B, 5e-4)
            mapped = jax.shard_map(lambda a: a @ B, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
            close(mapped(A), bf16(A) @ bf16(B))
            close(jax.pmap(lambda a: a @ B)(np.stack([A, C]))[1], bf16(C) @ bf16(B))
        """,
    )
    run = suite.run(*PREDICT)
    all_pass(run, 18)
    assert "could not predict precision for products of float64 (1)" in run.output


@pytest.mark.parametrize("names", ["precision", "all"])
def test_a_failure_names_its_own_lines(suite, names):
    if names == "all" and not has_lowering():
        pytest.skip("this JAX is too old for lowering")
    suite.write(
        JAX,
        """
        @jax.jit
        def model(a):
            return jnp.tanh(a @ B)

        def test_first():
            for _ in range(2):
                model(A), jnp.dot(A, B), jnp.dot(A, B[0]), jnp.linalg.matrix_power(A, 2)  # first
            assert False

        def test_cached():
            jnp.dot(A, B)  # cached
            jnp.dot(A, B[0])  # vector
            model(A)  # model
            assert False

        def test_traced_before():
            @jax.jit
            def square(a):
                return jnp.linalg.matrix_power(a, 2)  # inner
            square(A)  # outer
            jnp.dot(A, B, precision="high")
            assert False

        def test_unrelated():
            jnp.dot(A, B, precision="highest")
            assert False

        def test_version():
            note("fresh", hasattr(jax._src.lib._jax, "TracebackScope"))
        """,
        name="test_é",
    )
    run = suite.run("--xla-isolate=shared", f"--xla-predict={names}")
    first, cached, nested = (
        run.text(name).partition("TPU precision")[2]
        for name in ("test_first", "test_cached", "test_traced_before")
    )
    assert "# first" in first, run.output
    assert "# first" not in cached + nested
    assert "# cached" in cached
    assert "# model" in cached
    assert "# vector" not in cached
    assert "# outer" in nested
    assert "about 5 digits" in nested
    assert 'precision="highest"' in cached
    assert "TPU precision" not in run.text("test_unrelated")
    if suite.notes("fresh") == ["True"]:
        assert "return jnp.tanh(a @ B)\n    run by test_é.py:" in cached
        assert "# inner" in nested


def test_counts_and_the_persistent_cache_are_as_without_it(suite):
    suite.write(
        JAX,
        """
        def test_it():
            from pytest_xla_isolate._frameworks import by_module
            function = jax.jit(lambda a: jnp.dot(a @ B, B, precision="high"))
            for _ in range(3):
                function(A)
            with jax.no_tracing():
                function(A)
            is_rounded = abs(jnp.dot(A, B) - A @ B).max() > 1e-3
            note("runs", is_rounded, by_module("jax").costs(), by_module("jax").work())
        """,
    )
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(suite.path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for arguments in PREDICT[:1], PREDICT, PREDICT[:1]:
        all_pass(suite.run(*arguments, **cache), 1)
    assert list((suite.path / "cache").iterdir())
    rounded, counts = zip(*(note.split(" ", 1) for note in suite.notes("runs")), strict=True)
    assert rounded == ("False", "True", "False")
    assert len(set(counts)) == 1


def test_ranks_and_fresh_interpreters(suite):
    suite.write(
        JAX,
        """
        @xla_spawn(2, framework="jax")
        def test_ranks(xla_rank):
            if xla_rank == 1:
                jnp.dot(A.astype("float16"), B.astype("float16"))
            product = np.asarray(jnp.dot(A, B))
            note("done"); await_note("done", 2)  # the first to fail stops the other
            close(product, wide(A) @ B)

        @xla_isolated(fresh=True)
        def test_fresh():
            close(jnp.dot(A, B), wide(A) @ B)
        """,
    )
    names = "all" if has_lowering() else "precision"
    run = suite.run(f"--xla-predict={names}").expect(test_ranks="failed", test_fresh="failed")
    for name in run.outcomes:
        assert "(jnp.dot(A, B)" in run.text(name).partition("TPU precision")[2], run.output
    if names == "all":  # in JAX 0.6, rank 0's exit aborts rank 1 before it sends its counts
        assert "predicted precision in 2 jax tests: rounded products (3)" in run.output
        assert "could not predict precision for products of float16 (1)" in run.output


def test_what_was_rounded_before_a_test_is_named(suite):
    suite.write(
        JAX,
        """
        WANTED = jnp.dot(A, B)  # import

        @pytest.fixture(scope="session")
        def product():
            return jnp.dot(A, B)  # fixture

        def test_first(product): pass
        def test_second(product): assert False
        def test_other(): assert False
        def test_skipped(): pytest.skip()
        """,
    )
    run = suite.run(*PREDICT)
    assert "# fixture" in run.text("test_second").partition("in the fixture product")[2], run.output
    assert "# import" in run.text("test_other").partition("TPU precision, at import")[2]
    assert "# fixture" not in run.text("test_other")
    assert "predicted precision in 3 jax tests" in run.output


@pytest.mark.parametrize("name", ["early", "conftest"])
def test_a_program_that_another_plugin_compiled_first(suite, name):
    hook = """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol():
            if os.getpid() != PYTEST:
                jnp.dot(A, B)
            return (yield)

        PYTEST = os.getpid()
        """
    suite.write(JAX, {"early": "jnp.dot(A, B)", "conftest": hook}[name], name=name)
    suite.write(JAX, "@xla_isolated\ndef test_it(): close(jnp.dot(A, B), bf16(A) @ bf16(B))")
    run = suite.run("--xla-predict=precision", *["-p", "early"] * (name == "early"))
    run.expect(test_it="passed")
    assert ("for what a plugin computed as pytest started" in run.output) == (name == "early")


def test_a_script_that_exits_names_its_lines(suite):
    suite.write(JAX, "jnp.dot(A, B)  # here\nsys.exit(1)")
    (suite.path / "rules.toml").write_text('[[rule]]\nmatch = "test_it.py"\nscript = true\n')
    run = suite.run("--xla-predict=precision", "--xla-rules=rules.toml")
    assert run.code == 1, run.output
    assert "# here" in run.output.partition("TPU precision")[2], run.output
    assert "predicted precision in 1 jax test: rounded products (1)" in run.output


def test_a_name_that_is_missed_only_in_a_tests_body(suite):
    suite.write(
        """
        @xla_isolated
        def test_it():
            import inspect
            inspect.getsource = lambda _: ""  # as in a release that compiles in another way
            import jax
        """
    )
    for arguments in (), ("-p", "xdist", "-n1"):
        run = suite.run("--xla-predict=precision", *arguments)
        assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
        assert "--xla-predict=precision does not work with jax 0." in run.output


def test_a_release_that_lacks_a_name_is_refused(suite):
    suite.write("import jax; del jax._src.interpreters.pxla.MeshExecutableFastpathData", name="old")
    suite.write("def test_it(): import jax")
    run = suite.run(*PREDICT, "-p", "old")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert "--xla-predict=precision does not work with jax 0." in run.output
