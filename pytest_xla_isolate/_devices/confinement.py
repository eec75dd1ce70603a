"""The pytest process: the variables that confine a test's processes to their chips.

Pure functions. They follow what the frameworks' own launchers set for the same purpose.

The runtime takes two bounds: the shape of one process's chips, and the shape of the grid of
processes. One rule gives both. A part of a host is the host's mesh, halved along its longest side
until it is small enough. The grid is the shape of all the test's chips over that of one process's.
"""

import math
import re
from collections.abc import Mapping, Sequence

from .._model.hosts import Chip, Host
from .topology import NoTopology, Plan, TooSmall, plan_spawn

_FIRST_PORT = 8476  # on every host of a slice, as the launchers have it
_PINNED = 4 << 30
_EIGHT_CHIPS = (2, 4, 1)  # halved, it gives the usual meshes of smaller hosts

Variables = dict[str, str | None]
VISIBLE = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
# A launcher only fills these in where they are unset, so an inherited value would win.
_DERIVED = (
    *VISIBLE,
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
# What else Kubernetes says of the whole slice. The runtime needs none of it on one host.
_OF_THE_SLICE = (
    "TPU_TOPOLOGY",
    "TPU_TOPOLOGY_ALT",
    "TPU_TOPOLOGY_WRAP",
    "TPU_PROCESS_ADDRESSES_PATH",
    "ALT",
    "WRAP",
    "HOST_BOUNDS",
    "CHIPS_PER_HOST_BOUNDS",
    "ENABLE_ICI_RESILIENCY",
)


def as_a_single_host(host: Host, hosts: int, inherited: Mapping[str, str]) -> Variables:
    """The variables that let one of a pod's ``hosts`` run without waiting for the others."""
    stale = (n for n in inherited if n in _OF_THE_SLICE or n.startswith("MEGASCALE_"))
    return {
        **dict.fromkeys(stale),
        **dict.fromkeys(name for name in _DERIVED if name not in VISIBLE),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": _accelerator_type(host, hosts, inherited),
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": _text(_mesh(host, inherited)),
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
        tpu = _laid_out(host, plan, chips, ports, inherited)
    if plan.spawn:
        return [
            own | _of_rank(plan, ranks, ports[-1])
            for own, ranks in zip(tpu, plan.ranks, strict=True)
        ]
    return tpu


def names_chips(env: Mapping[str, str | None]) -> bool:
    """Whether a test's ``env`` chooses its chips, which need not be those of its lease."""
    return any(name in env for name in VISIBLE)


def for_own_launch(
    host: Host,
    devices: int | None,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables] | str | None:
    """The variables of each worker of a test's own launcher, or why it cannot have so many."""
    if host.generation is None:
        return None
    try:
        plan = plan_spawn(host, devices)
    except (NoTopology, TooSmall) as error:
        return str(error)
    if plan.size % host.generation.devices_per_chip:
        return f"a chip of this {host.name} gives two ranks, so devices= must be even"
    own = chips if len(chips) == len(plan.choices[0]) else plan.choices[0]
    workers = for_processes(host, plan, own, ports, inherited)
    return [{k: v for k, v in variables.items() if "TPU" in k} for variables in workers]


def master(host: Host, plan: Plan, first_host: str, port: str) -> Variables:
    """The address and port at which ranks on several hosts meet.

    A launcher's store is served by the runtime's process 0, which may be on any host. It finds
    that by itself, if it is given no address.
    """
    is_known = host.kind != "TPU" or not plan.finds_its_chips
    return {"MASTER_ADDR": first_host if is_known else None, "MASTER_PORT": port}


def pinned_memory(host: Host, environment: Mapping[str, str | None]) -> int:
    """The host memory that libtpu takes in each process as it starts, which is not the test's."""
    given = (environment.get("TPU_PREMAPPED_BUFFER_SIZE") or "").strip()
    return 0 if host.kind != "TPU" else int(given) if given.isdecimal() else _PINNED


def _accelerator_type(host: Host, hosts: int, inherited: Mapping[str, str]) -> str | None:
    """The runtime's name for one host. For a chip that we do not know, its share of the slice's."""
    if host.generation:
        return host.name.replace("v5e", "v5litepod").replace("v7x", "tpu7x")
    family, _, size = inherited.get("TPU_ACCELERATOR_TYPE", "").rpartition("-")
    return f"{family}-{max(int(size) // hosts, 1)}" if family and size.isdecimal() else None


def _mesh(host: Host, inherited: Mapping[str, str]) -> list[int]:
    """The shape of the chips that we may use. Inherited bounds win: some hosts are 4 x 2."""
    given = inherited.get("TPU_CHIPS_PER_HOST_BOUNDS")
    if given and host.generation is None:  # then we may have miscounted its chips
        return _lengths(given)
    fits = given and math.prod(_lengths(given)) in {n for n in (2, 4, 8) if n >= host.chips}
    return _part(_lengths(given) if given and fits else _EIGHT_CHIPS, host.chips or 4)


def _part(mesh: Sequence[int], chips: int) -> list[int]:
    """The shape of that many neighbouring chips."""
    shape = list(mesh)
    while math.prod(shape) >= 2 * chips:
        shape[shape.index(max(shape))] //= 2
    return shape


def _text(shape: Sequence[int]) -> str:
    return ",".join(map(str, shape))


def _slice(host: Host, hosts: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """The slice's bounds, as far as known. Ray removes them from a task that has a whole host."""
    given = {other: inherited.get(other) or inherited.get(n) for n, other in _OTHER_NAME.items()}
    chips = given["TPU_CHIPS_PER_HOST_BOUNDS"] or _text(_mesh(host, inherited))
    given["TPU_CHIPS_PER_HOST_BOUNDS"] = chips
    if not given["TPU_HOST_BOUNDS"]:
        if hosts == 1 or host.simulated:
            given["TPU_HOST_BOUNDS"] = f"{hosts},1,1"
        elif whole := inherited.get("TPU_TOPOLOGY"):
            pairs = zip(_lengths(whole), _lengths(chips), strict=True)
            given["TPU_HOST_BOUNDS"] = ",".join(str(a // b) for a, b in pairs)
    return {name: value for name, value in given.items() if value}


def _lengths(bounds: str) -> list[int]:
    """The three lengths of bounds such as "2,2,1" or "4x4"."""
    return [*(max(int(n), 1) for n in re.findall(r"\d+", bounds)), 1, 1, 1][:3]


def _mesh_of_slice(host: Host, hosts: int, inherited: Mapping[str, str]) -> list[int]:
    known = _slice(host, hosts, inherited)
    if "TPU_HOST_BOUNDS" not in known:
        raise NoTopology(
            "several processes on each host of a slice need TPU_HOST_BOUNDS or TPU_TOPOLOGY"
        )
    both = (_lengths(known[name]) for name in ("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"))
    return [a * b for a, b in zip(*both, strict=True)]


def _left_to_the_launcher(host: Host, hosts: int, inherited: Mapping[str, str]) -> Variables:
    known = _slice(host, hosts, inherited)
    if not inherited.get("TPU_SKIP_MDS_QUERY"):  # then the metadata server knows better
        known = {other: inherited[n] for n, other in _OTHER_NAME.items() if n in inherited}
    missing = {name: value for name, value in known.items() if name not in inherited}
    return {**dict.fromkeys(_DERIVED), **missing}


def _laid_out(
    host: Host,
    plan: Plan,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables]:
    count, mesh = len(plan.ranks), _mesh(host, inherited)
    addresses, first = [f"localhost:{port}" for port in ports[:count]], 0
    if plan.pod:
        addresses = [f"{name}:{_FIRST_PORT + n}" for name in plan.pod for n in range(count)]
        first = plan.ranks[0][0] // plan.local_size * count
    of_all = _mesh_of_slice(host, plan.hosts, inherited) if plan.pod else _part(mesh, len(chips))
    of_one = _part(mesh, max(len(chips) // count, 1))
    grid = [a // b for a, b in zip(of_all, of_one, strict=True)]
    if count > len(chips):  # a fourth length counts the devices of a chip
        of_one, grid = [*of_one, 1], [*grid, count // len(chips)]
    return [
        {
            **visible,
            "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(of_one),
            "TPU_PROCESS_BOUNDS": _text(grid),
            "TPU_PROCESS_ADDRESSES": ",".join(addresses),
            "TPU_PROCESS_PORT": addresses[task].rpartition(":")[2],
            "CLOUD_TPU_TASK_ID": str(task),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
        for task, visible in enumerate(_visible(host, chips, count), first)
    ]


def _visible(host: Host, chips: Sequence[Chip], processes: int) -> list[Variables]:
    """What each process sees. Where chips are split, TPU_VISIBLE_DEVICES counts their devices."""
    numbers, names = [chip.visible_as for chip in chips], list(VISIBLE)
    if processes > len(chips):
        parts = processes // len(chips)
        numbers = [number * parts + part for number in numbers for part in range(parts)]
        names.remove("TPU_VISIBLE_CHIPS")
    elif host.generation and host.generation.splits_chips:
        names.remove("TPU_VISIBLE_DEVICES")
    share = len(numbers) // processes
    shares = (_text(numbers[n * share : (n + 1) * share]) for n in range(processes))
    return [{name: own if name in names else None for name in VISIBLE} for own in shares]


def _of_rank(plan: Plan, ranks: tuple[int, ...], port: int) -> Variables:
    return {
        "RANK": str(ranks[0]),
        "LOCAL_RANK": str(ranks[0] % plan.local_size),
        "WORLD_SIZE": str(plan.size),
        "LOCAL_WORLD_SIZE": str(plan.local_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
