"""A test's own variables agree with its host and its lease. No framework ever sees these TPUs."""

import pytest

from pytest_xla_isolate._controller.allocator import Allocator
from pytest_xla_isolate._devices import discovery
from pytest_xla_isolate._fork_safety import ForkSafety
from pytest_xla_isolate._model.job import Job
from pytest_xla_isolate._model.settings import Options, Settings
from pytest_xla_isolate._process.loop import Loop
from tests import pods
from tests.devices.machines import machine


def test_ranks_across_hosts_do_not_inherit_a_layers_single_host(suite):
    suite.write("""
        @xla_spawn(env={"A": "1"})
        def test_it():
            assert os.environ["TPU_HOST_BOUNDS"] == "2,1,1"
            assert "TPU_WORKER_HOSTNAMES" not in os.environ
    """)
    for run in pods.start(suite, "", "", TPU_HOST_BOUNDS="2,1,1"):
        run.wait().expect(test_it="passed")


def test_a_test_that_names_its_own_chip_has_the_host_alone(suite):
    suite.write("""
        @xla_isolated(devices=1, env={"TPU_VISIBLE_CHIPS": "3"})
        def test_it():
            assert (os.environ["TPU_VISIBLE_CHIPS"], os.getenv("TPU_VISIBLE_DEVICES")) == ("3", None)
    """)
    suite.run("--xla-simulate=v4-8", "--debug=debug.log").expect(test_it="passed")
    assert "test_it: leased the whole host" in (suite.path / "debug.log").read_text()


def test_an_imports_default_does_not_undo_a_request_for_the_tpu(suite):
    """The module does what torch_xla's import does when it finds no TPU."""
    suite.write("""
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        @xla_isolated
        def test_it(): assert (host().kind, os.environ["JAX_PLATFORMS"]) == ("TPU", "tpu")
    """)
    suite.run(PJRT_DEVICE=None, JAX_PLATFORMS="tpu").expect(test_it="passed")


@pytest.mark.parametrize("beside", [{}, {"PJRT_DEVICE": "TPU"}])
def test_jax_on_the_cpu_beside_torch_xla_on_the_tpu(tmp_path, monkeypatch, beside):
    variables, root = {"JAX_PLATFORMS": "cpu"} | beside, machine(tmp_path, "v4")
    monkeypatch.setattr(discovery, "has_torch_xla", lambda: True)
    monkeypatch.setattr(discovery, "_settled", discovery.discover(variables, root))
    options = Options(lock_dir=str(tmp_path / "locks"))
    allocator = Allocator(options, ForkSafety(), print, variables, root)

    ranks = Settings(spawn=True, nprocs=2)
    jax_ranks = ranks._replace(framework="jax")
    assert allocator.host_for(ranks).kind == "TPU"
    assert allocator.host_for(jax_ranks).kind == "CPU"
    assert allocator.host_for(jax_ranks._replace(env=(("JAX_PLATFORMS", "tpu"),))).kind == "TPU"

    job, host = Job("t", None, Settings(devices=2)), allocator.host
    given = Loop().run(allocator.allocate(job, host, allocator.plan(job.settings, host)))
    given.lease.release()
    [own] = given.variables
    assert (own["TPU_VISIBLE_CHIPS"], own["JAX_NUM_CPU_DEVICES"]) == ("0,1", "2")
    assert "PJRT_DEVICE" not in own | given.fixed
