"""Any process: the kinds of host that there are."""

from typing import NamedTuple


class Generation(NamedTuple):
    """A kind of TPU chip."""

    name: str
    devices_per_chip: int = 1
    threads: int = 1  # devices that one process of xmp.spawn drives
    counted_per_chip: int = 1  # what the "8" in a name such as v4-8 counts

    @property
    def splits_chips(self) -> bool:
        """Whether each of a chip's devices is a PCI function, which a process can own alone."""
        return self.devices_per_chip > self.threads


class Chip(NamedTuple):
    """One chip of this machine: the unit that a lease holds."""

    number: int  # among all of the machine's chips: the name of its lock
    visible_as: int  # among those that have a node here: the runtime's name for it
    nodes: tuple[str, ...] = ()


class Host(NamedTuple):
    """What ``pytest_xla_isolate.host()`` returns. The first five fields are public."""

    kind: str  # "TPU" or "CPU"
    name: str
    chips: int
    devices: int
    simulated: bool = False
    generation: Generation | None = None  # None on a plain CPU, and on a TPU that we do not know
    usable: tuple[Chip, ...] = ()
    partial: bool = False  # the machine has chips that we may not use

    @property
    def is_exclusive(self) -> bool:
        """Whether a device belongs to one process."""
        return self.kind == "TPU" or self.simulated

    def __str__(self) -> str:
        size = f"{self.devices} device{'s' * (self.devices != 1)}"
        if self.simulated:
            return f"CPU, simulating a {self.name} ({size})"
        return f"TPU {self.name} ({size})" if self.kind == "TPU" else "CPU"


CPU = Host("CPU", "CPU", chips=0, devices=4)

V2, V3 = Generation("v2", 2, 2, 2), Generation("v3", 2, 2, 2)
V4, V5P = Generation("v4", 1, 1, 2), Generation("v5p", 1, 1, 2)
V5E, V6E = Generation("v5e"), Generation("v6e")
V7 = Generation("v7x", 2, 1, 2)


SIMULATED = {
    "v2-8": (V2, 4),
    "v3-8": (V3, 4),
    "v4-8": (V4, 4),
    **{f"v5e-{chips}": (V5E, chips) for chips in (1, 4, 8)},
    "v5p-8": (V5P, 4),
    **{f"v6e-{chips}": (V6E, chips) for chips in (1, 4, 8)},
    "v7x-8": (V7, 4),
}


def simulate(name: str) -> Host:
    generation, count = SIMULATED[name]
    chips = tuple(Chip(number, number) for number in range(count))
    return Host("CPU", name, count, count * generation.devices_per_chip, True, generation, chips)


def to_plain(value: Host) -> tuple[object, ...]:
    generation = value.generation and tuple(value.generation)
    return (*value[:5], generation, tuple(map(tuple, value.usable)), value.partial)


def from_plain(fields: tuple[object, ...]) -> Host:
    value = Host._make(fields)
    return value._replace(
        generation=value.generation and Generation._make(value.generation),
        usable=tuple(map(Chip._make, value.usable)),
    )
