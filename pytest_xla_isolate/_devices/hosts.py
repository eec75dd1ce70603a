"""Any process: what this host is, without starting a runtime or opening a device node.

Opening a node to probe it would make its real user fail, so all of this comes from sysfs and
from the names under /dev.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Generation(NamedTuple):
    name: str
    devices_per_chip: int = 1
    threads: int = 1  # devices that one process of xmp.spawn drives
    counted_per_chip: int = 1  # what the "8" in a name such as v4-8 counts


class Chip(NamedTuple):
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
        if self.simulated:
            return f"CPU, simulating a {self.name} ({self.devices} devices)"
        return f"TPU {self.name} ({self.devices} devices)" if self.kind == "TPU" else "CPU"


CPU = Host("CPU", "CPU", chips=0, devices=4)

_V2, _V3 = Generation("v2", 2, 2, 2), Generation("v3", 2, 2, 2)
_V4, _V5P = Generation("v4", 1, 1, 2), Generation("v5p", 1, 1, 2)
_V5E, _V6E = Generation("v5e"), Generation("v6e")
V7 = Generation("v7", 2, 1, 2)

_GOOGLE = "0x1ae0"
_BY_SUBSYSTEM = {("0x0027", "0x004e"): _V2, ("0x0027", "0x004f"): _V3}
_BY_DEVICE = {"0x005e": _V4, "0x0063": _V5E, "0x0062": _V5P, "0x006f": _V6E, "0x0076": V7}
# Google's network and disk controllers share the vendor id, but not these PCI classes.
_ACCELERATOR_CLASSES = ("0x12", "0xff")

SIMULATED = {
    "v2-8": (_V2, 4),
    "v3-8": (_V3, 4),
    "v4-8": (_V4, 4),
    **{f"v5e-{chips}": (_V5E, chips) for chips in (1, 4, 8)},
    "v5p-8": (_V5P, 4),
    **{f"v6e-{chips}": (_V6E, chips) for chips in (1, 4, 8)},
}


def simulate(name: str) -> Host:
    generation, count = SIMULATED[name]
    chips = tuple(Chip(number, number) for number in range(count))
    return Host("CPU", name, count, count * generation.devices_per_chip, True, generation, chips)


def discover(environment: Mapping[str, str], root: Path = Path("/")) -> Host:
    backend = environment.get("PJRT_DEVICE", "").strip().upper()
    if backend and not backend.startswith("TPU"):
        return CPU
    functions = [path for path in sorted(root.glob("sys/bus/pci/devices/*")) if _is_tpu(path)]
    generation = _generation(functions[0]) if functions else None
    present = _chips(functions, generation, root)
    usable = _visible(present, environment)
    if not usable:
        # Told to use a TPU that we cannot see, the runtime may still find one: stay exclusive.
        return Host("TPU", "that sysfs and /dev do not show", 0, 0) if backend else CPU
    if generation is None:
        name = f"of an unknown generation, PCI device {_read(functions[0] / 'device')}"
        return Host("TPU", name, len(usable), len(usable), usable=usable)
    total = len(functions) // (2 if generation == V7 else 1)
    name = f"{generation.name}-{total * generation.counted_per_chip}"
    devices = len(usable) * generation.devices_per_chip
    return Host("TPU", name, len(usable), devices, False, generation, usable, len(usable) < total)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _generation(function: Path) -> Generation | None:
    device = _read(function / "device")
    return _BY_DEVICE.get(device) or _BY_SUBSYSTEM.get(
        (device, _read(function / "subsystem_device"))
    )


def _is_tpu(function: Path) -> bool:
    return _read(function / "vendor") == _GOOGLE and (
        _generation(function) is not None
        or _read(function / "class").startswith(_ACCELERATOR_CLASSES)
    )


def _node(function: Path, position: int, root: Path) -> Path | None:
    """None if a container sees the chip in sysfs, but was not given its node."""
    accel = next((path.name for path in function.glob("accel/accel*")), f"accel{position}")
    candidates = [root / "dev" / accel]
    if (function / "iommu_group").is_symlink():
        candidates.append(root / "dev/vfio" / Path(os.readlink(function / "iommu_group")).name)
    return next((path for path in candidates if path.exists()), None)


def _chips(functions: list[Path], generation: Generation | None, root: Path) -> list[Chip]:
    slots: dict[str, list[str]] = {}
    for position, function in enumerate(functions):
        # A v7 chip is two functions of one PCI slot.
        nodes = slots.setdefault(function.stem if generation == V7 else function.name, [])
        if node := _node(function, position, root):
            nodes.append(str(node))
    with_nodes = [(number, nodes) for number, nodes in enumerate(slots.values()) if nodes]
    return [Chip(number, index, tuple(nodes)) for index, (number, nodes) in enumerate(with_nodes)]


def _visible(chips: list[Chip], environment: Mapping[str, str]) -> tuple[Chip, ...]:
    listed = environment.get("TPU_VISIBLE_CHIPS") or environment.get("TPU_VISIBLE_DEVICES") or ""
    wanted = {int(number) for number in re.findall(r"\d+", listed)}
    return tuple(chip for chip in chips if not wanted or chip.visible_as in wanted)


_settled: Host | None = None


def host() -> Host:
    """This host: ``kind``, ``name``, ``chips``, ``devices`` and ``simulated``.

    It starts no runtime, so it is safe in ``skipif``.
    """
    return _settled or discover(os.environ)


def settle(value: Host | None) -> Host | None:
    """Fix ``host()``'s answer, so that a test confined to one chip still sees the whole host.

    Returns the previous one.
    """
    global _settled
    previous, _settled = _settled, value
    return previous


def to_plain(value: Host) -> tuple[object, ...]:
    generation = value.generation and tuple(value.generation)
    return (*value[:5], generation, tuple(map(tuple, value.usable)), value.partial)


def from_plain(fields: tuple[object, ...]) -> Host:
    value = Host._make(fields)
    return value._replace(
        generation=value.generation and Generation._make(value.generation),
        usable=tuple(map(Chip._make, value.usable)),
    )
