"""Discovery, on made-up sysfs, /dev and /proc trees. Only our own code ever sees them."""

import subprocess
import sys
from pathlib import Path

import pytest

from pytest_xla_isolate._devices import discovery
from pytest_xla_isolate._model import hosts
from tests.devices.machines import add_function, machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def numbers(host):
    return [(chip.number, chip.visible_as) for chip in host.usable]


@pytest.mark.parametrize(
    ("generation", "chips", "name", "devices", "last_nodes"),
    [
        ("v2", 4, "v2-8", 8, ["accel3"]),
        ("v3", 4, "v3-8", 8, ["accel3"]),
        ("v4", 4, "v4-8", 4, ["accel3"]),
        ("v5e", 1, "v5e-1", 1, ["vfio/20"]),
        ("v5e", 4, "v5e-4", 4, ["vfio/23"]),
        ("v5e", 8, "v5e-8", 8, ["vfio/27"]),
        ("v5p", 4, "v5p-8", 4, ["vfio/23"]),
        ("v6e", 1, "v6e-1", 1, ["vfio/20"]),
        ("v6e", 4, "v6e-4", 4, ["vfio/23"]),
        ("v6e", 8, "v6e-8", 8, ["vfio/27"]),
        ("v7", 4, "v7x-8", 8, ["vfio/26", "vfio/27"]),
    ],
)
def test_every_generation(tmp_path, generation, chips, name, devices, last_nodes):
    host = discovery.discover({}, root=machine(tmp_path, generation, chips))
    assert host[:5] == ("TPU", name, chips, devices, False)
    assert host.is_exclusive
    assert not host.partial
    assert host.usable[-1].nodes == tuple(str(tmp_path / "dev" / node) for node in last_nodes)
    assert hosts.from_plain(hosts.to_plain(host)) == host
    simulated = hosts.simulate(name)
    assert simulated[:6] == ("CPU", name, chips, devices, True, host.generation)
    assert numbers(simulated) == numbers(host)


@pytest.mark.parametrize("generation", ["v4", "v6e", "v7"])
def test_hidden_chips_leave_the_others_their_lock_names(tmp_path, generation):
    host = discovery.discover({}, root=machine(tmp_path, generation, hidden=(0, 2)))
    assert (host.chips, host.partial, numbers(host)) == (2, True, [(1, 0), (3, 1)])


def test_a_container_without_any_node_is_a_cpu_host(tmp_path):
    assert discovery.discover({}, root=machine(tmp_path, "v4", hidden=range(4))) == hosts.CPU


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TPU_VISIBLE_CHIPS": "2,3"}, [2, 3]),
        ({"TPU_VISIBLE_CHIPS": " 1, 9"}, [1]),
        ({"TPU_VISIBLE_DEVICES": "1"}, [1]),
        ({"TPU_VISIBLE_CHIPS": "0", "TPU_VISIBLE_DEVICES": "1"}, [0]),
        ({"TPU_VISIBLE_CHIPS": ""}, [0, 1, 2, 3]),
    ],
)
def test_inherited_visible_chips(tmp_path, environment, expected):
    host = discovery.discover(environment, root=machine(tmp_path, "v3"))
    assert [chip.number for chip in host.usable] == expected
    assert (host.name, host.devices, host.partial) == ("v3-8", 2 * len(expected), len(expected) < 4)


def test_visible_devices_of_a_v7_are_halves_of_chips(tmp_path):
    root = machine(tmp_path, "v7")
    assert numbers(discovery.discover({"TPU_VISIBLE_DEVICES": "2,3,7"}, root)) == [(1, 1), (3, 3)]
    assert numbers(discovery.discover({"TPU_VISIBLE_CHIPS": "2,3"}, root)) == [(2, 2), (3, 3)]


def test_visible_chips_count_those_that_have_a_node(tmp_path):
    root = machine(tmp_path, "v4", hidden=(0, 1))
    assert numbers(discovery.discover({"TPU_VISIBLE_CHIPS": "1"}, root=root)) == [(3, 1)]


@pytest.mark.parametrize("backend", ["CPU", "cpu", "CUDA"])
def test_another_backend_on_a_tpu_machine(tmp_path, backend):
    assert discovery.discover({"PJRT_DEVICE": backend}, root=machine(tmp_path, "v4")) == hosts.CPU


def test_a_tpu_that_is_asked_for_but_not_seen_stays_exclusive(tmp_path):
    assert discovery.discover({}, root=tmp_path) == hosts.CPU
    assert discovery.discover({"PJRT_DEVICE": "TPU"}, root=tmp_path).is_exclusive


def test_other_devices_are_not_chips(tmp_path):
    add_function(tmp_path, "0000:00:01.0", device="0x0042", **{"class": "0x020000"})
    add_function(tmp_path, "0000:00:02.0", device="0x001f", **{"class": "0x010802"})
    add_function(tmp_path, "0000:00:03.0", device="0x005e", vendor="0x8086")
    assert discovery.discover({}, root=tmp_path) == hosts.CPU
    host = discovery.discover({}, root=machine(tmp_path, "v4"))
    assert (host.name, numbers(host)) == ("v4-8", [(n, n) for n in range(4)])


def test_an_unknown_generation_is_named_and_exclusive(tmp_path):
    host = discovery.discover({}, root=machine(tmp_path, "unknown"))
    assert (host.is_exclusive, host.generation, host.chips) == (True, None, 4)
    assert "unknown generation, PCI device 0x0999" in str(host)


@pytest.mark.parametrize(("device", "name"), [("0x0083", "8i"), ("0x007c", "8t")])
def test_a_newer_chip_is_a_tpu_whatever_its_pci_class(tmp_path, device, name):
    add_function(tmp_path, "0000:00:04.0", device=device, **{"class": "0x088000"})
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/accel0").touch()
    host = discovery.discover({}, root=tmp_path)
    assert (host.kind, host.name, host.chips, host.generation) == ("TPU", name, 1, None)


def test_owners_in_a_made_up_proc(tmp_path):
    for pid, target in {"100": "/dev/accel0", "20": "/dev/accel1", "3": "/dev/accel10"}.items():
        (tmp_path / pid / "fd").mkdir(parents=True)
        (tmp_path / pid / "fd/7").symlink_to(target)
        (tmp_path / pid / "fd/8").touch()  # cannot be read as a link, like one just closed
        (tmp_path / pid / "cmdline").write_bytes(b"python\0train\xff.py\0")
    (tmp_path / "4").mkdir()  # has just exited
    (tmp_path / "self").symlink_to("100")
    command = "python train\ufffd.py"
    assert discovery.owners({"/dev/accel0", "/dev/accel1"}, tmp_path) == [
        (20, command),
        (100, command),
    ]
    assert discovery.owners((), tmp_path) == []


@linux_only
def test_a_real_owner(tmp_path):
    node = tmp_path.resolve() / "node"
    with node.open("w") as file:
        cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=file)
    with cat:
        cat.stdin.write(b"\n")
        cat.stdin.flush()
        cat.stdout.readline()
        assert discovery.owners({str(node)}) == [(cat.pid, "cat")]
        assert not discovery.has_open(Path("/proc/self"), {str(node)})
    assert discovery.owners({str(node)}) == []
