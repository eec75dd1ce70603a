"""The pytest process: the variables that confine a test's processes to their chips.

Pure functions. They follow what the frameworks' own launchers set for the same purpose.
"""

import re
from collections.abc import Mapping, Sequence

from .._model.hosts import Chip, Host
from .topology import CHIP_BOUNDS, PROCESS_BOUNDS, NoTopology, Plan, TooSmall, plan_spawn

_FIRST_PORT = 8476  # on every host of a slice, as the launchers have it
_PINNED = 4 << 30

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
        "TPU_CHIPS_PER_HOST_BOUNDS": _chips_of(host),
    }


def for_processes(
    host: Host,
    plan: Plan,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables]:
    """Each process's changes to the environment. Takes a free port per process, and one more."""
    count = len(plan.ranks)
    whole = len(chips) == host.chips and not (plan.spawn and host.partial)
    if not host.is_exclusive or (whole and count == 1 and (plan.devices or not plan.spawn)):
        tpu: list[Variables] = [{} for _ in plan.ranks]
    elif whole and plan.finds_its_chips and plan.local_size == host.devices:
        tpu = [_left_to_the_launcher(host, plan.hosts, inherited) for _ in plan.ranks]
    else:
        per_worker = len(chips) // count
        addresses, first = [f"localhost:{port}" for port in ports[:count]], 0
        bounds = {1: "1,1,1", 2: "2,1,1"}[count] if per_worker == 2 else PROCESS_BOUNDS.get(count)
        if plan.pod:
            addresses = [f"{name}:{_FIRST_PORT + n}" for name in plan.pod for n in range(count)]
            first = plan.ranks[0][0] // plan.local_size * count
        if plan.pod or bounds is None:
            bounds = _one_process_per_chip(host, plan.hosts, inherited)
        tpu = [
            _confined(chips[n * per_worker : (n + 1) * per_worker], first + n, addresses, bounds)
            for n in range(count)
        ]
    if plan.spawn:
        return [
            own | _of_rank(plan, ranks, ports[-1])
            for own, ranks in zip(tpu, plan.ranks, strict=True)
        ]
    return tpu


def for_own_launch(
    host: Host,
    devices: int | None,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables] | str | None:
    """Of each worker of a test's own launcher, or why that cannot have ``devices`` ranks."""
    if host.generation is None:
        return None
    try:
        plan = plan_spawn(host, devices)
    except (NoTopology, TooSmall) as error:
        return str(error)
    if plan.size % host.generation.threads:
        return f"a chip of this {host.name} gives two ranks, so devices= must be even"
    own = chips if len(chips) == len(plan.choices[0]) else plan.choices[0]
    workers = for_processes(host, plan, own, ports, inherited)
    return [{k: v for k, v in variables.items() if "TPU" in k} for variables in workers]


def master(host: Host, plan: Plan, first_host: str, port: str) -> Variables:
    """For ranks on several hosts.

    A launcher's store is served by the runtime's process 0, which may be on any host. It finds
    that by itself, if it is given no address.
    """
    is_known = host.kind != "TPU" or not plan.finds_its_chips
    return {"MASTER_ADDR": first_host if is_known else None, "MASTER_PORT": port}


def pinned_memory(host: Host, environment: Mapping[str, str | None]) -> int:
    """The host memory that libtpu takes in each process as it starts, which is not the test's."""
    given = (environment.get("TPU_PREMAPPED_BUFFER_SIZE") or "").strip()
    return 0 if host.kind != "TPU" else int(given) if given.isdecimal() else _PINNED


def _chips_of(host: Host) -> str:
    return {1: "1,1,1", 8: "2,4,1"}.get(host.chips, "2,2,1")


def _slice(host: Host, hosts: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Its bounds, as far as they are known. Ray removes them from a task that has a whole host."""
    given = {other: inherited.get(other) or inherited.get(n) for n, other in _OTHER_NAME.items()}
    chips = given["TPU_CHIPS_PER_HOST_BOUNDS"] = given["TPU_CHIPS_PER_HOST_BOUNDS"] or _chips_of(
        host
    )
    if not given["TPU_HOST_BOUNDS"]:
        if hosts == 1 or host.simulated:
            given["TPU_HOST_BOUNDS"] = f"{hosts},1,1"
        elif whole := inherited.get("TPU_TOPOLOGY"):
            pairs = zip(_lengths(whole), _lengths(chips), strict=True)
            given["TPU_HOST_BOUNDS"] = ",".join(str(a // b) for a, b in pairs)
    return {name: value for name, value in given.items() if value}


def _lengths(bounds: str) -> list[int]:
    """Of "2,2,1" or "4x4"."""
    return [*(max(int(n), 1) for n in re.findall(r"\d+", bounds)), 1, 1, 1][:3]


def _one_process_per_chip(host: Host, hosts: int, inherited: Mapping[str, str]) -> str:
    known = _slice(host, hosts, inherited if hosts > 1 else {})
    if "TPU_HOST_BOUNDS" not in known:
        raise NoTopology("a process for each chip of a slice needs TPU_HOST_BOUNDS or TPU_TOPOLOGY")
    both = (_lengths(known[name]) for name in ("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"))
    return ",".join(str(a * b) for a, b in zip(*both, strict=True))


def _left_to_the_launcher(host: Host, hosts: int, inherited: Mapping[str, str]) -> Variables:
    known = _slice(host, hosts, inherited)
    if not inherited.get("TPU_SKIP_MDS_QUERY"):  # then the metadata server knows better
        known = {other: inherited[n] for n, other in _OTHER_NAME.items() if n in inherited}
    missing = {name: value for name, value in known.items() if name not in inherited}
    return {**dict.fromkeys(_DERIVED), **missing}


def _confined(chips: Sequence[Chip], task: int, addresses: Sequence[str], bounds: str) -> Variables:
    visible = ",".join(str(chip.visible_as) for chip in chips)
    return {
        "TPU_VISIBLE_CHIPS": visible,
        "TPU_VISIBLE_DEVICES": visible,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": CHIP_BOUNDS[len(chips)],
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[task].rpartition(":")[2],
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
