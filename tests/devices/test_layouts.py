"""What holds for every layout on every host, whatever chips and variables it comes with."""

import itertools
import math
import random

import pytest

from pytest_xla_isolate._devices import confinement, topology
from pytest_xla_isolate._model import hosts

PORTS = range(9000, 9009)
KINDS = (topology.Ranks(), topology.Ranks(False, False), topology.Ranks(True, False))
SIZES = (None, 1, 2, 3, 4, 6, 8, 16, 32)
POD = ("a", "b", "c", "d")


def some_chips_of(host, generator):
    kept = sorted(generator.sample(range(host.chips), generator.randint(1, host.chips)))
    return host._replace(
        chips=len(kept),
        devices=len(kept) * host.generation.devices_per_chip,
        usable=tuple(hosts.Chip(number, index) for index, number in enumerate(kept)),
        partial=len(kept) < host.chips,
    )


def plans(host):
    for spawn, nprocs, devices, ranks, pod in itertools.product(
        (False, True), SIZES, SIZES, KINDS, ((), POD)
    ):
        try:
            yield topology.plan(host, spawn, nprocs, devices, False, ranks, pod, 2 * bool(pod))
        except (topology.NoTopology, topology.TooSmall):
            continue


def numbers(text):
    return [int(number) for number in text.split(",")]


def devices_of(own, per_chip):
    if chips := own["TPU_VISIBLE_CHIPS"]:
        assert own["TPU_VISIBLE_DEVICES"] in (None, chips)
        return [chip * per_chip + n for chip in numbers(chips) for n in range(per_chip)]
    return numbers(own["TPU_VISIBLE_DEVICES"])


def check(host, plan, chips, processes):
    per_chip = host.generation.devices_per_chip
    shown = [devices_of(own, per_chip) for own in processes]
    leased = [chip.visible_as * per_chip + n for chip in chips for n in range(per_chip)]
    assert [*itertools.chain(*shown)] == leased  # so none is shown twice
    assert {len(own) for own in shown} == {plan.devices or len(shown[0])}

    shared = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES")
    [(of_one, grid, addresses)] = {tuple(own[name] for name in shared) for own in processes}
    of_one, grid, addresses = numbers(of_one), numbers(grid), addresses.split(",")
    assert math.prod(of_one) == math.ceil(len(shown[0]) / per_chip)
    assert math.prod(grid) == len(set(addresses)) == len(processes) * plan.hosts
    together = [a * b for a, b in zip(of_one, grid, strict=True)]
    assert math.prod(together[:3]) == len(chips) * plan.hosts

    first = 2 * len(processes) * (plan.hosts > 1)
    for task, own in enumerate(processes, first):
        assert own["CLOUD_TPU_TASK_ID"] == str(task)
        assert addresses[task] == f"{'c' if first else 'localhost'}:{own['TPU_PROCESS_PORT']}"


@pytest.mark.parametrize("name", hosts.SIMULATED)
def test_the_processes_divide_the_lease_and_the_bounds_describe_it(name):
    generator, whole, confined = random.Random(name), hosts.simulate(name), 0
    meshes = {1: ["1,1,1"], 4: ["2,2,1", "4,1,1"], 8: ["2,4,1", "4,2,1"]}[whole.chips]
    for host in (whole, *(some_chips_of(whole, generator) for _ in range(4))):
        for plan in dict.fromkeys(plans(host)):
            choices = [*itertools.chain(*plan.choices)]
            assert len(set(choices)) == len(choices) > 0
            assert set(choices) <= set(host.usable)
            for chips, mesh in itertools.product(plan.choices, [None, *meshes]):
                inherited = {"TPU_CHIPS_PER_HOST_BOUNDS": mesh} if mesh else {}
                processes = confinement.for_processes(host, plan, chips, PORTS, inherited)
                assert len(processes) == len(plan.ranks)
                if processes[0].get("TPU_PROCESS_BOUNDS"):
                    check(host, plan, chips, processes)
                    confined += 1
                else:  # nothing keeps it off the other chips
                    assert (chips, plan.alone) == (host.usable, True)
    assert confined
