"""The pytest process: which chips a test needs, and how its ranks are spread. Pure functions."""

import math
from typing import NamedTuple

from .._model.hosts import Chip, Host

# The numbers of neighbouring chips that form a mesh, for one process or for several together.
_MESHES = (1, 2, 4, 8)
# One process that needs more chips takes the host. Sources disagree on its bounds for 4 of 8.
_SHARING = (1, 2)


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
    devices: int | None = None  # in each process, where that is not one for each rank
    hosts: int = 1  # that take part; the other fields are about this one
    pod: tuple[str, ...] = ()  # their names, if there are several
    finds_its_chips: bool = True  # as in ``Ranks``

    @property
    def size(self) -> int:
        """On all hosts."""
        return self.local_size * self.hosts

    @property
    def local_size(self) -> int:
        return sum(map(len, self.ranks))


class Ranks(NamedTuple):
    """How a framework's ranks are made."""

    are_processes: bool = False  # with any number of devices, and not one device each
    find_their_chips: bool = True  # on a whole host, from the variables that describe it


def plan(
    host: Host,
    spawn: bool,
    nprocs: int | None,
    devices: int | None,
    resets: bool,
    ranks: Ranks,
    pod: tuple[str, ...],
    index: int,
) -> Plan:
    if not spawn:
        return plan_isolated(host, devices, resets)
    if ranks.are_processes:
        made = plan_processes(host, nprocs, devices, max(len(pod), 1), index)
    else:
        made = plan_pod(host, nprocs, len(pod), index) if pod else plan_spawn(host, nprocs)
    return made._replace(pod=pod * (made.hosts > 1), finds_its_chips=ranks.find_their_chips)


def plan_processes(
    host: Host, nprocs: int | None, devices: int | None, hosts: int, index: int
) -> Plan:
    """Plan ranks that are whole processes. By default each has one chip, or in a pod one host."""
    per_chip = _checked(host, 1, "devices")[0] if host.is_exclusive else 1
    if devices is None:
        devices = host.devices if hosts > 1 and nprocs is None and host.is_exclusive else per_chip
    total = host.devices * hosts
    size = nprocs or max(total // devices, 1)
    spans = hosts > 1 and size * devices > host.devices
    if (host.is_exclusive or spans) and size * devices > total:
        raise TooSmall(f"needs {size * devices} devices, and there are {total}")
    if spans and (size * devices != total or size % hosts or host.partial):
        raise NoTopology(f"a test that spans hosts needs all {total} devices of the slice")
    local = size // hosts if spans else size
    first = index * local * spans
    made = Plan(
        True, tuple((first + n,) for n in range(local)), ((),), True, devices, hosts if spans else 1
    )
    if not host.is_exclusive:
        return made
    if local == 1 and devices == host.devices and not host.partial:
        return made._replace(choices=(host.usable,))
    layouts = [
        (count // chips, chips * per_chip)
        for count in _meshes(host)
        for chips in _MESHES
        if chips <= count
    ]
    if (local, devices) not in layouts:
        valid = ", ".join(f"{n} x {k}" for n, k in sorted(layouts))
        raise NoTopology(
            f"{size} x {devices} (processes x devices) is not a mesh of whole chips on this"
            f" {host.name}; one host can have {valid}"
        )
    return made._replace(choices=_aligned(host, local * devices // per_chip)[:1])


def plan_isolated(host: Host, devices: int | None, resets: bool) -> Plan:
    if not host.is_exclusive:
        return Plan(False, ((0,),), ((),), resets, devices)
    whole = Plan(False, ((0,),), (host.usable,), True, host.devices)
    if devices is None:
        return whole
    per_chip = _checked(host, devices, "devices")[0]
    chips = math.ceil(devices / per_chip)
    if chips not in _SHARING or chips == host.chips:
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
    # No launcher has ranks on part of a host whose chips are split. A lone rank takes a chip.
    valid = [1] if host.generation and host.generation.splits_chips else _meshes(host)
    if size % threads or len(ranks) not in valid:
        sizes = {1, *(n * threads for n in valid)}
        sizes |= set() if host.partial else {host.devices}
        raise NoTopology(
            f"{size} ranks do not form a mesh on this {host.name};"
            f" nprocs can be {', '.join(map(str, sorted(sizes)))}"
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


def _meshes(host: Host) -> list[int]:
    """The numbers of chips that form a mesh among those that we may use."""
    return [count for count in _MESHES if _aligned(host, count)]


def _aligned(host: Host, count: int) -> tuple[tuple[Chip, ...], ...]:
    """The sets of ``count`` neighbouring chips."""
    blocks: dict[int, list[Chip]] = {}
    for chip in host.usable:
        blocks.setdefault(chip.number // count, []).append(chip)
    return tuple(tuple(block) for block in blocks.values() if len(block) == count)
