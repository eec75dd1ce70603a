"""JAX gets the platform and the CPU devices of its host, however its process starts.

"nonesuch" stands for an accelerator: a JAX that tries it fails.
"""

import importlib.metadata
import importlib.util

import pytest

from tests.harness import slow

pytestmark = pytest.mark.jax

WAYS = """
    import jax
    def check(count):
        assert (jax.default_backend(), jax.local_device_count()) == ("cpu", count)
    @xla_isolated(devices=2)
    def test_fork(): check(2)
    @xla_isolated(devices=1, fresh=True)
    def test_fresh(): check(1)
    @xla_isolated(devices=2)
    def test_child():
        subprocess.run([sys.executable, "-c", "import jax; assert jax.device_count()"], check=True)
    @xla_isolated(devices=2)
    def test_body():
        jax.config.update("jax_platforms", "nonesuch")
        check(2)
    @xla_spawn(2, framework="jax", devices=2)
    def test_ranks():
        from jax.experimental.multihost_utils import sync_global_devices
        check(2)
        sync_global_devices("met")
"""
PASSED = {f"test_{way}": "passed" for way in ("fork", "fresh", "child", "body", "ranks")}
ELSEWHERE = {"JAX_PLATFORMS": "nonesuch", "JAX_PLATFORM_NAME": "nonesuch"}


@pytest.mark.parametrize("mode", ["marked", "shared"])
def test_cpu_devices_are_the_cpus(suite, mode):
    suite.write(WAYS)
    suite.run(f"--xla-isolate={mode}", **ELSEWHERE).expect(**PASSED)


@pytest.mark.parametrize("mode", ["imports", slow("shared")])
def test_a_simulated_host_outranks_the_suite(suite, mode):
    starts = "import jax; jax.devices()" * (mode == "shared")  # also in the pytest process
    suite.write("os.environ['JAX_PLATFORMS'] = 'nonesuch'", starts, name="conftest")
    suite.write("""
        import jax
        jax.config.update("jax_platforms", "nonesuch")
        COUNT = jax.device_count()
        @xla_isolated
        def test_plain(): assert COUNT == 4
        @xla_isolated(env={"JAX_PLATFORMS": "nonesuch"})
        def test_env(): assert (COUNT, os.environ["JAX_PLATFORMS"]) == (4, "cpu")
    """)
    run = suite.run(f"--xla-isolate={mode}", "--xla-simulate=v4-8")
    run.expect(test_plain="passed", test_env="passed")


def test_a_simulated_host_outranks_the_suite_without_isolation(suite):
    suite.write("""
        import jax
        jax.config.update("jax_platforms", "nonesuch")
        @xla_isolated
        def test_it(): assert jax.default_backend() == "cpu"
    """)
    suite.run("--xla-isolate=off", "--xla-simulate=v4-8").expect(test_it="passed")


def test_without_a_tpu_jax_keeps_its_own_choice(suite):
    """As on a GPU, and also in a fork of a layer that was made for a test with CPU devices."""
    suite.write("""
        import jax
        @xla_isolated(devices=3, env={"A": "1"})
        def test_cpu(): assert jax.device_count() == 3
        @xla_isolated(env={"A": "1"})
        def test_own():
            assert jax.config.values.get("jax_num_cpu_devices", -1) == -1
            with pytest.raises(RuntimeError, match="nonesuch"): jax.devices()
    """)
    suite.run(JAX_PLATFORMS="nonesuch").expect(test_cpu="passed", test_own="passed")


@pytest.mark.parametrize(
    ("request_", "through"),
    [
        ("os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=8'", "XLA_FLAGS"),
        ("import jax; jax.config.update('jax_num_cpu_devices', 8)", "jax_num_cpu_devices"),
        ("", None),
    ],
    ids=["flag", "setting", "none"],
)
def test_the_summary_says_why_there_are_fewer_devices(suite, request_, through):
    if through == "jax_num_cpu_devices" and importlib.metadata.version("jax").startswith("0.4."):
        pytest.skip("this JAX has no such setting")
    suite.write(
        request_, "import jax\n@xla_isolated\ndef test_it(): assert jax.device_count() == 8"
    )
    run = suite.run("--xla-simulate=v4-8").expect(test_it="failed")
    if through is None:
        assert "was asked for" not in run.output
    else:
        assert f"JAX was asked for 8 CPU devices through {through}" in run.output
        assert "but got 4" in run.output


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_xla")), reason="it would be torch_xla's")
def test_the_device_fixture_without_torch_xla(suite):
    suite.write("""
        @xla_isolated
        def test_it(xla_device): assert xla_device == sys.modules["jax"].local_devices()[0]
    """)
    suite.run(JAX_PLATFORMS="cpu").expect(test_it="passed")
