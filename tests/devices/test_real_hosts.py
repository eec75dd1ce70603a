"""The variables that real hosts come with. Only our own pure functions ever see them."""

import pytest

from pytest_xla_isolate._devices import confinement, discovery, topology
from pytest_xla_isolate._diagnostics import known_errors
from pytest_xla_isolate._frameworks.base import World
from pytest_xla_isolate._model import hosts
from pytest_xla_isolate._process import kernel
from tests.devices.machines import machine

PORTS = range(9000, 9009)
SINGLE = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
KAGGLE = SINGLE | {
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_PROCESS_ADDRESSES": "local",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
}
COLAB = SINGLE | {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
GCE = {}  # all is on the metadata server
RAY = {
    "TPU_SKIP_MDS_QUERY": "true",
    "TPU_WORKER_ID": "1",
    "TPU_WORKER_HOSTNAMES": "a,b,c,d",
    "TPU_TOPOLOGY": "4x4",
}
GKE = RAY | {"TPU_HOST_BOUNDS": "2,2,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
POD = ("a", "b", "c", "d")
TORCH, PLAIN, JAX = topology.Ranks(), topology.Ranks(False, False), topology.Ranks(True, False)


def real(name):
    return hosts.simulate(name)._replace(kind="TPU", simulated=False)


def seen(name, inherited, ranks, nprocs=None, devices=None, pod=()):
    """By each process of a test with ranks."""
    host = real(name)
    plan = topology.plan(host, True, nprocs, devices, False, ranks, pod, 1 if pod else 0)
    changes = confinement.for_processes(host, plan, plan.choices[0], PORTS, inherited)
    return [{k: v for k, v in (inherited | change).items() if v is not None} for change in changes]


def column(processes, name):
    return [process.get(name) for process in processes]


@pytest.mark.parametrize("inherited", [RAY, GKE], ids=["Ray", "GKE"])
def test_a_launcher_gets_the_bounds_of_its_slice(inherited):
    first, *_ = seen("v5e-4", inherited, TORCH, pod=POD)
    assert (first["TPU_HOST_BOUNDS"], first["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("2,2,1", "2,2,1")


def test_nothing_is_made_up_where_the_metadata_server_knows():
    assert not [name for name in seen("v4-8", GCE, TORCH)[0] if "TPU" in name]
    with pytest.raises(topology.NoTopology, match="TPU_HOST_BOUNDS"):
        seen("v4-8", GCE, PLAIN, pod=POD)


@pytest.mark.parametrize("ranks", [PLAIN, JAX], ids=["no framework", "jax"])
def test_ranks_without_a_launcher_get_a_chip_each(ranks):
    processes = seen("v5e-8", KAGGLE, ranks)
    assert column(processes, "TPU_VISIBLE_CHIPS") == [*"01234567"]
    assert set(column(processes, "TPU_PROCESS_BOUNDS")) == {"2,4,1"}
    assert processes[0]["TPU_PROCESS_ADDRESSES"].count("localhost:") == 8
    processes = seen("v5e-4", RAY, ranks, nprocs=16, pod=POD)
    assert column(processes, "CLOUD_TPU_TASK_ID") == [*"4567"]
    assert column(processes, "TPU_PROCESS_PORT") == ["8476", "8477", "8478", "8479"]
    assert processes[0]["TPU_PROCESS_BOUNDS"] == "4,4,1"
    assert processes[0]["TPU_PROCESS_ADDRESSES"].split(",")[4] == "b:8476"


def test_layouts_of_processes_with_several_devices():
    [whole] = seen("v5e-4", GKE, JAX, pod=POD)
    assert whole.items() >= (GKE | {"RANK": "1", "WORLD_SIZE": "4"}).items()
    assert "TPU_VISIBLE_CHIPS" not in whole
    assert column(seen("v4-8", GCE, JAX, 2, 2), "TPU_VISIBLE_CHIPS") == ["0,1", "2,3"]
    assert column(seen("v3-8", GCE, JAX), "TPU_VISIBLE_CHIPS") == [*"0123"]
    with pytest.raises(topology.NoTopology):
        seen("v4-8", GCE, JAX, 3)
    with pytest.raises(topology.TooSmall):
        seen("v5e-1", COLAB, JAX, 2)


@pytest.mark.parametrize(
    ("name", "mesh", "nprocs", "devices", "of_one", "grid", "last"),
    [
        ("v5e-4", None, 2, 2, "1,2,1", "2,1,1", "2,3"),
        ("v5e-8", None, 2, 2, "1,2,1", "2,1,1", "2,3"),
        ("v6e-8", None, 2, 4, "2,2,1", "1,2,1", "4,5,6,7"),
        ("v6e-8", None, 8, 1, "1,1,1", "2,4,1", "7"),
        ("v5e-8", "2,4,1", 8, 1, "1,1,1", "2,4,1", "7"),
        ("v5e-8", "4,2,1", 8, 1, "1,1,1", "4,2,1", "7"),
        ("v5e-8", "4,2,1", 2, 4, "2,2,1", "2,1,1", "4,5,6,7"),
        ("v7x-8", None, 4, 2, "1,1,1", "2,2,1", "3"),
        ("v7x-8", None, None, None, "1,1,1", "2,2,1", "3"),
        ("v7x-8", None, 2, 4, "1,2,1", "2,1,1", "2,3"),
    ],
)
def test_the_layouts_of_jaxs_launcher(name, mesh, nprocs, devices, of_one, grid, last):
    own = seen(name, {"TPU_CHIPS_PER_HOST_BOUNDS": mesh}, JAX, nprocs, devices)[-1]
    names = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_VISIBLE_CHIPS")
    assert [own[name] for name in names] == [of_one, grid, last]


def test_a_refused_layout_lists_the_others():
    with pytest.raises(topology.NoTopology, match=r"^8 x 1 .* 1 x 8, 2 x 2, 2 x 4, 4 x 2$"):
        seen("v7x-8", GCE, JAX, 8, 1)


def test_a_v7_is_never_shown_chips_as_devices():
    stale = {"TPU_VISIBLE_CHIPS": "0,1,2,3", "TPU_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    assert column(seen("v7x-8", stale, JAX), "TPU_VISIBLE_DEVICES") == [None] * 4
    halves = seen("v7x-8", stale, PLAIN)
    assert column(halves, "TPU_VISIBLE_DEVICES") == [*"01234567"]
    assert column(halves, "TPU_VISIBLE_CHIPS") == [None] * 8


def alone(host, inherited):
    changes = confinement.as_a_single_host(host, len(POD), inherited)
    return {k: v for k, v in (inherited | changes).items() if v is not None}


def test_one_host_alone_hears_nothing_of_its_slice():
    of_the_slice = GKE | {
        "TPU_ACCELERATOR_TYPE": "v5litepod-16",
        "TPU_TOPOLOGY_ALT": "false",
        "ALT": "false",
        "TPU_TOPOLOGY_WRAP": "true,true,true",
        "WRAP": "true,true,true",
        "HOST_BOUNDS": "2,2,1",
        "CHIPS_PER_HOST_BOUNDS": "2,2,1",
        "ENABLE_ICI_RESILIENCY": "true",
        "TPU_PROCESS_ADDRESSES_PATH": "/etc/addresses",
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_COORDINATOR_ADDRESS": "a",
    }
    of_the_host = {"VBAR_CONTROL_SERVICE_URL": "b:8353", "TPU_VISIBLE_CHIPS": "0,1,2,3"}
    assert alone(real("v5e-4"), of_the_slice | of_the_host) == SINGLE | of_the_host | {
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    }


@pytest.mark.parametrize("inherited", [GCE, GKE, {"TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1"}])
def test_the_bounds_of_a_container_with_two_chips(tmp_path, inherited):
    host = discovery.discover({}, machine(tmp_path, "v5e", hidden=(0, 1)))
    assert alone(host, inherited)["TPU_CHIPS_PER_HOST_BOUNDS"] == "1,2,1"


def test_the_runtimes_name_for_one_host(tmp_path):
    assert alone(real("v7x-8"), GCE)["TPU_ACCELERATOR_TYPE"] == "tpu7x-8"
    unknown = discovery.discover({}, machine(tmp_path, "unknown"))
    assert "TPU_ACCELERATOR_TYPE" not in alone(unknown, GCE)
    own = alone(unknown, {"TPU_ACCELERATOR_TYPE": "tpu9-32", "TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1"})
    assert (own["TPU_ACCELERATOR_TYPE"], own["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("tpu9-8", "2,1,1")


def test_a_tests_own_launcher_gets_a_rank_for_each_device():
    def workers(name, devices, chips, inherited=GCE):
        host = real(name)
        return confinement.for_own_launch(host, devices, host.usable[chips], PORTS, inherited)

    assert column(workers("v4-8", 2, slice(2, 4)), "TPU_VISIBLE_CHIPS") == ["2", "3"]
    assert column(workers("v5e-8", 4, slice(8)), "TPU_PROCESS_BOUNDS") == ["2,2,1"] * 4
    assert workers("v5e-8", None, slice(8), KAGGLE)[0]["TPU_PROCESS_ADDRESSES"] is None
    assert len(workers("v5e-1", None, slice(1), COLAB)) == 1
    assert "do not form a mesh" in workers("v4-8", 3, slice(4))
    assert "must be even" in workers("v3-8", 1, slice(1))


def test_a_launcher_finds_its_own_master():
    for host, ranks, address in (
        (real("v4-8"), TORCH, None),
        (real("v4-8"), JAX, "a"),
        (hosts.simulate("v4-8"), TORCH, "a"),
    ):
        plan = topology.plan(host, True, None, None, False, ranks, POD, 0)
        assert confinement.master(host, plan, "a", "1")["MASTER_ADDR"] == address


def test_pinned_memory():
    assert confinement.pinned_memory(real("v4-8"), GCE) == 4 * 2**30
    assert confinement.pinned_memory(real("v4-8"), {"TPU_PREMAPPED_BUFFER_SIZE": "1024"}) == 1024
    assert confinement.pinned_memory(hosts.simulate("v4-8"), GCE) == 0


def test_device_paths_limit_the_chips(tmp_path):
    paths = {"TPU_VISIBLE_DEVICE_PATHS": "/dev/vfio/22,/dev/vfio/23"}
    host = discovery.discover(paths, machine(tmp_path, "v5e"))
    assert [(chip.number, chip.visible_as) for chip in host.usable] == [(2, 0), (3, 1)]
    assert host.partial


def test_kaggles_harmless_log_line_gets_no_hint():
    line = "Could not find SliceBuilder port 8471 in any of the 0 ports provided in `tpu_process_addresses`="
    assert not known_errors.hints([line + '"local"'])
    assert known_errors.hints([line + '"localhost:8476"'])


def test_a_world_that_was_not_planned():
    assert World(4, "TPU").difference(World(4, "TPU")) is None
    assert "is 16 on TPU, but 4 on TPU" in World(16, "TPU").difference(World(4, "TPU"))
    assert "is 4 on CPU, but 4 on TPU" in World(4, "CPU").difference(World(4, "TPU"))


def test_a_cgroup_that_dies_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "ROOT", tmp_path)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    assert not kernel.kills_whole_groups()
    (tmp_path / "sys/fs/cgroup/memory.oom.group").write_text("1\n")
    assert kernel.kills_whole_groups()
