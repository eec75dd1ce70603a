"""The pytest process: which chips a test needs, and what confines its processes to them.

Pure functions. The variables follow what the frameworks' own launchers set for the same purpose.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .hosts import V7, Chip, Host

# The meshes that part of a host can form, by the number of chips.
CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1"}
PROCESS_BOUNDS = {**CHIP_BOUNDS, 4: "2,2,1"}


class TooSmall(Exception):
    """The host has fewer devices than the test needs: a reason to skip."""


class NoTopology(Exception):
    """The host has enough devices, but cannot be divided like this."""


class Plan(NamedTuple):
    """The chips that a test may be given, and how its ranks are spread over processes."""

    spawn: bool
    ranks: tuple[tuple[int, ...], ...]  # of each process
    # Any one of these sets of chips will do. A plain CPU host has one empty set.
    choices: tuple[tuple[Chip, ...], ...]
    alone: bool  # nothing else may run on the host
    devices: int | None = None  # in an isolated test's process, where we decide it
    hosts: int = 1  # that take part; the other fields are about this one

    @property
    def size(self) -> int:
        """On all hosts."""
        return self.local_size * self.hosts

    @property
    def local_size(self) -> int:
        return sum(map(len, self.ranks))


def plan_isolated(host: Host, devices: int | None, resets: bool) -> Plan:
    if not host.is_exclusive:
        return Plan(False, ((0,),), ((),), resets, devices)
    whole = Plan(False, ((0,),), (host.usable,), True, host.devices)
    if devices is None:
        return whole
    per_chip = _checked(host, devices, "devices")[0]
    chips = math.ceil(devices / per_chip)
    # Sources disagree on the bounds for 4 chips of 8, and for any part of a v7.
    if chips not in CHIP_BOUNDS or chips == host.chips or host.generation == V7:
        return whole
    choices = _aligned(host, chips)
    return Plan(False, ((0,),), choices, resets, chips * per_chip) if choices else whole


def plan_spawn(host: Host, nprocs: int | None) -> Plan:
    size = nprocs or host.devices
    if not host.is_exclusive:
        return Plan(True, tuple((rank,) for rank in range(size)), ((),), True)
    threads = min(_checked(host, size, "ranks")[1], size)
    ranks = tuple(tuple(range(first, first + threads)) for first in range(0, size, threads))
    if size == host.devices and not host.partial:
        return Plan(True, ranks, (host.usable,), True)
    valid = [] if host.generation == V7 else [n for n in PROCESS_BOUNDS if _aligned(host, n)]
    if size % threads or len(ranks) not in valid:
        sizes = {n * threads for n in valid} | ({1} if valid else set())
        sizes |= set() if host.partial else {host.devices}
        raise NoTopology(
            f"{size} ranks do not form a mesh on this {host.name};"
            f" nprocs can be {', '.join(map(str, sorted(sizes))) or 'nothing here'}"
        )
    return Plan(True, ranks, _aligned(host, len(ranks))[:1], True)


def plan_pod(host: Host, nprocs: int | None, hosts: int, index: int) -> Plan:
    """A test of no more ranks than one host has runs on each host alone."""
    total = host.devices * hosts
    if nprocs is not None and nprocs <= host.devices:
        return plan_spawn(host, nprocs)
    if nprocs is not None and nprocs > total:
        raise TooSmall(f"needs {nprocs} ranks, and these {hosts} hosts have {total} devices")
    if nprocs not in (None, total) or host.partial:
        raise NoTopology(f"a test that spans hosts needs all {total} devices of the slice")
    plan, first = plan_spawn(host, None), index * host.devices
    return plan._replace(
        ranks=tuple(tuple(first + n for n in own) for own in plan.ranks), hosts=hosts
    )


def _checked(host: Host, wanted: int, what: str) -> tuple[int, int]:
    """The host's devices per chip, and per process."""
    if host.generation is None:
        raise NoTopology(f"cannot lay out {what} on a TPU {host.name}; @xla_isolated alone works")
    if wanted > host.devices:
        raise TooSmall(f"needs {wanted} {what}, and this {host.name} has {host.devices} devices")
    return host.generation.devices_per_chip, host.generation.threads


def _aligned(host: Host, count: int) -> tuple[tuple[Chip, ...], ...]:
    """The sets of ``count`` neighbouring chips."""
    blocks: dict[int, list[Chip]] = {}
    for chip in host.usable:
        blocks.setdefault(chip.number // count, []).append(chip)
    return tuple(tuple(block) for block in blocks.values() if len(block) == count)


Variables = dict[str, str | None]
# A launcher only fills these in where they are unset, so an inherited value would win.
_DERIVED = (
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
)
# Without the metadata server, a launcher reads the host's description from either name.
_OTHER_NAME = {
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
}


def as_a_single_host(host: Host) -> Variables:
    """For one host of a pod. Otherwise its runtime waits for the others."""
    name = host.name.replace("v5e", "v5litepod").replace("v7", "tpu7x")
    return {
        **dict.fromkeys(set(_DERIVED) - {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": name,
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": {1: "1,1,1", 8: "2,4,1"}.get(host.chips, "2,2,1"),
    }


def for_processes(
    host: Host,
    plan: Plan,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables]:
    """Each process's changes to the environment. Takes a free port per process, and one more."""
    if not host.is_exclusive or (not plan.spawn and len(chips) == host.chips):
        tpu: list[Variables] = [{} for _ in plan.ranks]
    elif plan.spawn and plan.local_size == host.devices and not host.partial:
        tpu = [_left_to_the_launcher(inherited) for _ in plan.ranks]
    elif plan.spawn:
        tpu = [_confined([chip], task, ports[: len(chips)]) for task, chip in enumerate(chips)]
    else:
        tpu = [_confined(chips, 0, ports[:1])]
    if plan.spawn:
        return [
            own | _of_rank(plan, ranks, ports[-1])
            for own, ranks in zip(tpu, plan.ranks, strict=True)
        ]
    return tpu


def _left_to_the_launcher(inherited: Mapping[str, str]) -> Variables:
    kept = {
        other: inherited[name]
        for name, other in _OTHER_NAME.items()
        if name in inherited and other not in inherited
    }
    return {**dict.fromkeys(_DERIVED), **kept}


def _confined(chips: Sequence[Chip], task: int, ports: Sequence[int]) -> Variables:
    """For process ``task`` of as many as there are ``ports``."""
    visible = ",".join(str(chip.visible_as) for chip in chips)
    return {
        "TPU_VISIBLE_CHIPS": visible,
        "TPU_VISIBLE_DEVICES": visible,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": CHIP_BOUNDS[len(chips)],
        "TPU_PROCESS_BOUNDS": PROCESS_BOUNDS[len(ports)],
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "TPU_PROCESS_PORT": str(ports[task]),
        "CLOUD_TPU_TASK_ID": str(task),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _of_rank(plan: Plan, ranks: tuple[int, ...], port: int) -> Variables:
    return {
        "RANK": str(ranks[0]),
        "LOCAL_RANK": str(ranks[0] % plan.local_size),
        "WORLD_SIZE": str(plan.size),
        "LOCAL_WORLD_SIZE": str(plan.local_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
