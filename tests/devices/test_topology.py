"""Which chips a test gets, and the variables that confine it to them."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from pytest_xla_isolate._devices import topology
from pytest_xla_isolate._devices.confinement import for_processes
from pytest_xla_isolate._model import hosts
from tests.harness import PATIENCE

PORTS = range(9000, 9009)
V4 = hosts.simulate("v4-8")
HOSTS = {name: hosts.simulate(name) for name in hosts.SIMULATED} | {
    "chips 1 and 2": V4._replace(chips=2, devices=2, usable=V4.usable[1:3], partial=True),
    "unknown": V4._replace(name="of an unknown generation", generation=None),
}


def choices(plan):
    return " ".join("".join(str(chip.number) for chip in chips) for chips in plan.choices)


def variables(host, plan, inherited=None):
    ports = PORTS[: len(plan.ranks) + 1]
    return for_processes(host, plan, plan.choices[-1], ports, inherited or {})


@pytest.mark.parametrize(
    ("host", "wanted", "chips", "devices", "alone"),
    [
        ("v3-8", None, "0123", 8, True),
        ("v3-8", 1, "0 1 2 3", 2, False),
        ("v3-8", 3, "01 23", 4, False),
        ("v3-8", 5, "0123", 8, True),
        ("v4-8", 1, "0 1 2 3", 1, False),
        ("v4-8", 2, "01 23", 2, False),
        ("v4-8", 3, "0123", 4, True),
        ("v5e-1", 1, "0", 1, True),
        ("v6e-8", 2, "01 23 45 67", 2, False),
        ("v6e-8", 4, "01234567", 8, True),
        ("v7x-8", 1, "0 1 2 3", 2, False),
        ("v7x-8", 4, "01 23", 4, False),
        ("chips 1 and 2", 1, "1 2", 1, False),
        ("unknown", None, "0123", 4, True),
    ],
)
def test_isolated_plans(host, wanted, chips, devices, alone):
    plan = topology.plan_isolated(HOSTS[host], wanted, False)
    assert (choices(plan), plan.devices, plan.alone) == (chips, devices, alone)
    assert topology.plan_isolated(HOSTS[host], wanted, True).alone


@pytest.mark.parametrize(
    ("host", "nprocs", "ranks", "chips"),
    [
        ("v2-8", None, ((0, 1), (2, 3), (4, 5), (6, 7)), "0123"),
        ("v3-8", 4, ((0, 1), (2, 3)), "01"),
        ("v3-8", 1, ((0,),), "0"),
        ("v4-8", None, ((0,), (1,), (2,), (3,)), "0123"),
        ("v5e-8", 4, ((0,), (1,), (2,), (3,)), "0123"),
        ("chips 1 and 2", 1, ((0,),), "1"),
    ],
)
def test_spawn_plans(host, nprocs, ranks, chips):
    plan = topology.plan_spawn(HOSTS[host], nprocs)
    assert (plan.ranks, choices(plan), plan.alone) == (ranks, chips, True)


@pytest.mark.parametrize(
    ("host", "valid"),
    [
        ("v3-8", [1, 2, 4, 8]),
        ("v4-8", [1, 2, 4]),
        ("v6e-8", [1, 2, 4, 8]),
        ("v7x-8", [1, 8]),
        ("chips 1 and 2", [1]),
    ],
)
def test_other_sizes_are_refused_with_the_valid_ones(host, valid):
    for nprocs in range(1, HOSTS[host].devices + 1):
        if nprocs in valid:
            assert topology.plan_spawn(HOSTS[host], nprocs).size == nprocs
        else:
            with pytest.raises(topology.NoTopology, match=f"can be {str(valid)[1:-1]}$"):
                topology.plan_spawn(HOSTS[host], nprocs)


@pytest.mark.parametrize(
    "plan", [topology.plan_spawn, lambda host, n: topology.plan_isolated(host, n, False)]
)
def test_a_host_that_is_too_small_or_unknown(plan):
    with pytest.raises(topology.TooSmall, match=r"needs 8 .* has 4"):
        plan(V4, 8)
    with pytest.raises(topology.NoTopology, match="unknown generation"):
        plan(HOSTS["unknown"], 1)


def test_a_plain_cpu_host():
    assert not topology.plan_isolated(hosts.CPU, 16, False).alone
    assert topology.plan_isolated(hosts.CPU, None, True).alone
    plan = topology.plan_spawn(hosts.CPU, 3)
    assert plan.alone
    assert variables(hosts.CPU, plan)[2] == {
        "RANK": "2",
        "LOCAL_RANK": "2",
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "9003",
    }


@pytest.mark.parametrize(("devices", "chips", "bounds"), [(1, "3", "1,1,1"), (2, "2,3", "1,2,1")])
def test_variables_of_one_process_on_some_chips(devices, chips, bounds):
    [own] = variables(V4, topology.plan_isolated(V4, devices, False))
    assert own == {
        "TPU_VISIBLE_CHIPS": chips,
        "TPU_VISIBLE_DEVICES": chips,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": "localhost:9000",
        "TPU_PROCESS_PORT": "9000",
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def test_one_process_on_the_whole_host_gets_no_variables():
    assert variables(V4, topology.plan_isolated(V4, None, False)) == [{}]


# Only torch_xla's arithmetic runs: on the CPU backend, with its metadata query disabled twice.
CONFIGURE = """
import json, os, sys
from unittest import mock
from torch_xla._internal import tpu

def refuse(key):
    raise AssertionError(f"asked the metadata server for {key}")

tpu._get_metadata = refuse
results = []
for environment, rank, count in json.load(sys.stdin):
    with mock.patch.dict(os.environ, environment):
        tpu.configure_topology(rank, count, base_port=9000)
        results.append({name: os.environ[name] for name in sys.argv[1:]})
print(json.dumps(results))
"""
COMPARED = [
    "TPU_VISIBLE_CHIPS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
]


@pytest.mark.xla
def test_variables_agree_with_torch_xla():
    def described(name, bounds):
        return {
            "TPU_ACCELERATOR_TYPE": name,
            "TPU_WORKER_ID": "0",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        }

    cases, expected = [], []
    big = HOSTS["v6e-8"]
    # Part of a host gets what torch_xla derives for a whole host of that shape.
    for count, bounds in {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}.items():
        ours = variables(big, topology.plan_spawn(big, count))
        cases += [(described("v4-8", bounds), rank, count) for rank in range(count)]
        expected += [{name: own[name] for name in COMPARED} for own in ours]
    # A whole host is left to torch_xla, and inherited values do not get in its way.
    stale = {"TPU_VISIBLE_CHIPS": "0,1,2,3", "TPU_PROCESS_ADDRESSES": "local"}
    renamed = {"TPU_CHIPS_PER_HOST_BOUNDS": None, "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}
    for name, extra in [("v2-8", {}), ("v3-8", stale), ("v4-8", stale), ("v5p-8", renamed)]:
        inherited = {k: v for k, v in (described(name, "2,2,1") | extra).items() if v}
        plan = topology.plan_spawn(HOSTS[name], None)
        for rank, own in enumerate(variables(HOSTS[name], plan, inherited)):
            cases.append(({k: v for k, v in (inherited | own).items() if v}, rank, 4))
        expected += expected[-4:]
    # Ranks without that launcher get the same bounds on a v7, where each has half a chip.
    v7 = HOSTS["v7x-8"]
    ours = variables(v7, topology.plan_spawn(v7, None)._replace(finds_its_chips=False))
    knows_v7 = Version(version("torch_xla")) >= Version("2.9")
    for rank, own in enumerate(ours if knows_v7 else ()):
        cases.append((described("tpu7x-8", "2,2,1"), rank, 8))
        own |= {"TPU_VISIBLE_CHIPS": own["TPU_VISIBLE_DEVICES"]}  # torch_xla's name for them
        own["TPU_CHIPS_PER_PROCESS_BOUNDS"] = own["TPU_CHIPS_PER_PROCESS_BOUNDS"].removesuffix(",1")
        expected.append({name: own[name] for name in COMPARED})

    clean = {k: v for k, v in os.environ.items() if "TPU" not in k}
    output = subprocess.check_output(
        [sys.executable, "-c", CONFIGURE, *COMPARED],
        input=json.dumps(cases),
        env=clean | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"},
        text=True,
        timeout=PATIENCE,
    )
    assert json.loads(output.splitlines()[-1]) == expected
