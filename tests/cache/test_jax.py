"""``--xla-cache`` on the real JAX."""

import platform
import re

import pytest

from pytest_xla_isolate._cache.store import Store

pytestmark = pytest.mark.jax

CACHE = "--xla-cache=cache"
JAX = "import jax, jax.numpy as jnp, numpy as np\n"
COMPUTE = """
def compute(number):
    import jax, numpy as np
    assert float(jax.jit(lambda x: x * number)(np.float32(2))) == 2 * number
"""


@pytest.fixture(autouse=True)
def on_the_cpu(suite):
    suite.env["JAX_PLATFORMS"] = "cpu"


def counts(run):
    [found] = re.findall(r"compile cache: (\d+) hits, (\d+) misses", run.output)
    return tuple(map(int, found))


def entries(suite, suffix="program"):
    return sorted(suite.path.glob(f"cache/*/*.{suffix}"))


def all_pass(run):
    assert (set(run.outcomes.values()), run.code) == ({"passed"}, 0), run.output
    return run


def test_one_entry_serves_every_mode(suite):
    suite.write(JAX, COMPUTE, "def test_a(): compute(3)\ndef test_b(): compute(3)")
    assert counts(all_pass(suite.run(CACHE, "--xla-isolate=all"))) == (1, 1)
    for options in (
        "",
        "--xla-isolate=imports",
        "--xla-isolate=shared --xla-predict=all -Werror",
        "--xla-isolate=all --xla-jobs=2 --xla-start=fresh",
        "-p xdist -n1",
        "-p xdist -n1 --xla-isolate=shared",
    ):
        assert counts(all_pass(suite.run(CACHE, *options.split()))) == (2, 0), options


def test_late_imports_workers_and_ranks(suite):
    suite.write(
        COMPUTE,
        """
        @xla_isolated
        def test_late(): compute(3)
        @xla_isolated
        def test_worker():
            import multiprocessing
            worker = multiprocessing.get_context("spawn").Process(target=compute, args=(3,))
            worker.start(), worker.join()
            assert worker.exitcode == 0
        @xla_spawn(2, framework="jax")
        def test_ranks(xla_rank):
            import jax, numpy as np
            total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.array([xla_rank + 1.0]))
            assert np.asarray(total.addressable_data(0)) == 3
        """,
    )
    hits, misses = counts(all_pass(suite.run(CACHE)))
    assert (hits, misses >= 3) == (1, True)
    assert counts(all_pass(suite.run(CACHE))) == (hits + misses, 0)


def test_a_prediction_has_entries_of_its_own(suite):
    suite.write(
        JAX,
        """
        @xla_isolated
        def test_exact():
            a = np.full((8, 8), 1.001, "f")
            np.testing.assert_allclose(jax.jit(jnp.matmul)(a, a), a @ a, rtol=1e-5)
        """,
    )
    suite.run(CACHE).expect(test_exact="passed")
    for hits in (0, 1):
        run = suite.run(CACHE, "--xla-predict=precision").expect(test_exact="failed")
        assert (counts(run), "TPU precision" in run.text("test_exact")) == ((hits, 1 - hits), True)


BUDGETS = """
pytestmark = xla_isolated
def test_shape():
    jax.jit(jnp.tanh)(np.ones(3))
    with xla_budget(compiles=0): jax.jit(jnp.tanh)(np.ones(4))
def test_new_function():
    def step(): jax.jit(lambda x: x + 1)(np.ones(3))
    step()
    with xla_budget(compiles=0): step()
def test_new_body():
    def step(): jax.lax.scan(lambda a, x: (a, x), np.float32(0), np.ones(3, "f"))
    step()
    with xla_budget(compiles=0): step()
"""


@pytest.mark.parametrize("whose", ["ours", "jax"])
def test_a_budget_counts_and_explains_the_same_with_a_warm_cache(suite, whose):
    suite.write(JAX, BUDGETS)
    if whose == "jax":
        suite.env["JAX_COMPILATION_CACHE_DIR"] = str(suite.path / "theirs")
        suite.env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    causes = {
        "test_shape": "an input was f32[3] and is now f32[4]",
        "test_new_function": "jax.jit is given a new function object",
        "test_new_body": "a function is made anew each time",
    }
    options = ["--tb=short", *[CACHE] * (whose == "ours")]
    cold, warm = (suite.run(*options).expect(**dict.fromkeys(causes, "failed")) for _ in "12")
    for name, cause in causes.items():
        assert cause in warm.text(name)
        assert (cold.text(name), cold.properties(name)) == (warm.text(name), warm.properties(name))
    assert counts(warm)[1] == 0 if whose == "ours" else [*suite.path.glob("theirs/*")]


def test_what_a_test_can_see_is_as_without_it(suite):
    suite.write(
        JAX,
        COMPUTE,
        """
        from jax.experimental import serialize_executable
        from jax.experimental.compilation_cache import compilation_cache
        def test_settings_and_events():
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            compute(3)
            assert jax.config.jax_compilation_cache_dir is None
            assert jax.config.jax_persistent_cache_min_compile_time_secs == 1
            assert "/jax/compilation_cache/cache_hits" not in events
        def test_its_own_cache(tmp_path):
            compilation_cache.set_cache_dir(str(tmp_path))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            compute(3)
            assert len(os.listdir(tmp_path)) == 1
        def test_no_cache():
            jax.config.update("jax_enable_compilation_cache", False)
            compute(3)
        def test_its_own_dump(tmp_path):
            jax.jit(jnp.sin, compiler_options={"xla_dump_to": str(tmp_path)})(np.ones(3))
            assert os.listdir(tmp_path)
        @xla_isolated(devices=2)
        def test_callbacks():
            seen = []
            jax.jit(lambda x: jax.debug.callback(seen.append, x))(1), jax.effects_barrier()
            halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
            inspect = lambda x: jax.debug.inspect_array_sharding(x, callback=seen.append) or x
            jax.jit(inspect, in_shardings=halves)(np.ones(2))
            assert len(seen) == 2
        @pytest.mark.parametrize("name", ["first", "second"])
        def test_compiled_text(name):
            function, x = jax.jit(lambda x: jax.named_scope(name)(jnp.cos)(x)), np.ones(3)
            with xla_budget(compiles=1):
                function(x)
                compiled = function.lower(x).compile()
            assert f"/{name}/" in compiled.as_text()
            again = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
            assert (np.asarray(again(x)) == np.asarray(compiled(x))).all()
        def test_an_error_of_xlas():
            with pytest.raises(jax.errors.JaxRuntimeError, match="nonesuch"):
                jax.ffi.ffi_call("nonesuch", jax.ShapeDtypeStruct((), "float32"))()
        """,
    )
    for _ in "12":
        run = all_pass(suite.run(CACHE, "--xla-isolate=all", "-Werror"))
    assert counts(run) == (3, 0)
    assert "2 left out (calls back into Python)" in run.output
    assert "1 left out (JAX's own cache is set)" in run.output
    assert "1 left out (jax_enable_compilation_cache is off)" in run.output


def test_bad_entries_and_failed_writes_change_no_verdict(suite):
    suite.write(
        JAX,
        COMPUTE,
        """
        import resource
        pytestmark = xla_isolated
        @pytest.mark.parametrize("number", [3, 4])
        def test_a(number): compute(number)
        def test_with_a_limit():
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, usual[1]))
            compute(5)
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        @pytest.mark.xfail(raises=ProcessCrashed, strict=True)
        def test_killed_as_it_writes():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
            compute(6)
        """,
    )

    def run():
        ran = suite.run(CACHE, "-Werror")
        assert (ran.code, ran.outcomes["test_killed_as_it_writes"]) == (0, "xfailed"), ran.output
        assert "1 not written (File too large)" in ran.output
        assert (len(entries(suite)), entries(suite, "draft")) == (2, [])
        return counts(ran)

    assert run() == (0, 3)
    cut, foreign = entries(suite)
    cut.write_bytes(cut.read_bytes()[:200])
    Store(str(suite.path / "cache"), 10**9).put(foreign.stem, b"what XLA cannot load")
    assert (run(), run()) == ((0, 3), (2, 1))


def test_two_runs_share_a_directory(suite):
    suite.write(
        JAX,
        COMPUTE,
        """
        @xla_isolated
        def test_a():
            for number in range(2, 12):
                note(f"at{number}"), await_note(f"at{number}", 2)
                compute(number)
        """,
    )
    runs = [suite.start(CACHE, XLA_ISOLATE_LOCK_DIR=str(suite.path / name)) for name in "ab"]
    assert [sum(counts(all_pass(run.wait()))) for run in runs] == [10, 10]
    assert (len(entries(suite)), entries(suite, "draft")) == (10, [])
    assert counts(all_pass(suite.run(CACHE))) == (10, 0)


def test_an_entry_for_another_processor_is_not_used(suite):
    suite.write(COMPUTE, "def test_a(): compute(3)")
    suite.run(CACHE)
    suite.write(
        "from pytest_xla_isolate._cache import processor\nprocessor.of_this_host = lambda: 'other'",
        name="elsewhere",
    )
    assert counts(all_pass(suite.run(CACHE, "-p", "elsewhere"))) == (0, 1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM has these preferences on x86")
def test_xlas_false_alarm_about_the_processor_is_dropped(suite):
    suite.write(
        COMPUTE, "def test_a(capfd):\n    compute(3)\n    assert not capfd.readouterr().err"
    )
    suite.run(CACHE)
    store, [entry] = Store(str(suite.path / "cache"), 10**9), entries(suite)
    program = store.get(entry.stem)
    features = re.search(rb"\+64bit,.{12}[^,]*", program)[0]
    for name, outcome in (b"+prefer-no-", "passed"), (b"+really-not", "failed"):
        store.put(entry.stem, program.replace(features, name.ljust(len(features), b"x")))
        assert counts(suite.run(CACHE).expect(test_a=outcome)) == (1, 0)


def test_without_the_option_the_summary_says_when_it_would_help(suite):
    suite.write(
        JAX,
        """
        @xla_isolated
        def test_a():
            event = "/jax/core/compile/backend_compile_duration"
            jax.monitoring.record_event_duration_secs(event, int(os.environ["SECONDS_TAKEN"]))
        """,
    )
    advice = "JAX compiled for 900 s. --xla-cache=DIR would save"
    assert advice in suite.run(SECONDS_TAKEN="900").output
    assert "--xla-cache" not in suite.run(SECONDS_TAKEN="2").output
