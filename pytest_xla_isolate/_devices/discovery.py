"""Any process: what this host is, and who has its chips open.

Opening a device node to probe it would make its real user fail, and a runtime would keep the
chips. So all of this comes from sysfs, from /proc, and from the names under /dev.
"""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from .._model.hosts import CPU, V2, V3, V4, V5E, V5P, V6E, V7, Chip, Generation, Host

# Each framework reads only its own variables, and takes a TPU unless they say otherwise. A run
# has one host, so the first that is set decides for both.
DEVICE_VARIABLES = ("PJRT_DEVICE", "JAX_PLATFORMS", "JAX_PLATFORM_NAME")
_Variables = Mapping[str, str | None]

_AT_START = {name: os.environ[name] for name in DEVICE_VARIABLES if name in os.environ}
_settled: Host | None = None

_GOOGLE = "0x1ae0"
_BY_SUBSYSTEM = {("0x0027", "0x004e"): V2, ("0x0027", "0x004f"): V3}
_BY_DEVICE = {"0x005e": V4, "0x0063": V5E, "0x0062": V5P, "0x006f": V6E, "0x0076": V7}
# We do not know how these are divided, so a test gets the whole host.
_NAMED = {"0x0056": "plc", "0x0083": "8i", "0x007c": "8t"}
# Google's network and disk controllers share the vendor id, but not these PCI classes.
_ACCELERATOR_CLASSES = ("0x12", "0xff")


def discover(
    environment: Mapping[str, str], root: Path = Path("/"), own: _Variables | None = None
) -> Host:
    """Find the host. ``own`` has changes to the environment, whose choice of device wins."""
    own = own or {}
    environment = {k: v for k, v in {**environment, **own}.items() if v is not None}
    backend = _chosen(own) or _chosen(environment)
    if backend == "CPU":
        return CPU
    functions = [path for path in sorted(root.glob("sys/bus/pci/devices/*")) if _is_tpu(path)]
    generation = _generation(functions[0]) if functions else None
    present = _chips(functions, generation, root)
    usable = _visible(present, environment)
    if not usable:
        # Told to use a TPU that we cannot see, the runtime may still find one: stay exclusive.
        return Host("TPU", "that sysfs and /dev do not show", 0, 0) if backend else CPU
    if generation is None:
        device = _read(functions[0] / "device")
        name = _NAMED.get(device, f"of an unknown generation, PCI device {device}")
        return Host("TPU", name, len(usable), len(usable), usable=usable)
    total = len(functions) // (2 if generation == V7 else 1)
    name = f"{generation.name}-{total * generation.counted_per_chip}"
    devices = len(usable) * generation.devices_per_chip
    return Host("TPU", name, len(usable), devices, False, generation, usable, len(usable) < total)


def platforms(variables: _Variables, name: str) -> list[str]:
    """The platforms that a variable lists, such as ["TPU", "CPU"]. "TPU_C_API" gives "TPU"."""
    listed = (variables.get(name) or "").upper().split(",")
    return [word.strip().partition("_")[0] for word in listed if word.strip()]


def names_a_tpu(variables: _Variables) -> bool:
    return any("TPU" in platforms(variables, name) for name in DEVICE_VARIABLES)


def has_torch_xla() -> bool:
    return "torch_xla" in sys.modules or bool(importlib.util.find_spec("torch_xla"))


def keeps_jax_on_the_cpu(variables: _Variables) -> bool:
    return {*_platforms_of_jax(variables)} == {"CPU"}


def _platforms_of_jax(variables: _Variables) -> list[str]:
    return platforms(variables, "JAX_PLATFORMS") or platforms(variables, "JAX_PLATFORM_NAME")


def _chosen(variables: _Variables) -> str | None:
    """The kind of host, "TPU" or "CPU". None leaves it to the machine."""
    torch = platforms(variables, "PJRT_DEVICE")
    if "TPU" in (torch or _platforms_of_jax(variables)):  # JAX opens every platform of its list
        return "TPU"
    # Beside torch_xla, JAX is often kept on the CPU just to leave it the TPU.
    return "CPU" if torch or (keeps_jax_on_the_cpu(variables) and not has_torch_xla()) else None


def may_reach_a_tpu(variables: _Variables, root: Path = Path("/")) -> bool:
    """Whether a framework could reach a TPU, whatever host has been chosen."""
    return names_a_tpu(variables) or discover({}, root).kind == "TPU"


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
        or _read(function / "device") in _NAMED
        or _read(function / "class").startswith(_ACCELERATOR_CLASSES)
    )


def _node(function: Path, position: int, root: Path) -> Path | None:
    """The device node. None if a container sees the chip in sysfs, but was not given the node."""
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
    if paths := set(re.findall(r"[^\s,]+", environment.get("TPU_VISIBLE_DEVICE_PATHS", ""))):
        kept = (chip for chip in chips if any(n.endswith(tuple(paths)) for n in chip.nodes))
        chips = [chip._replace(visible_as=index) for index, chip in enumerate(kept)]
    by_chip = environment.get("TPU_VISIBLE_CHIPS")
    listed = by_chip or environment.get("TPU_VISIBLE_DEVICES") or ""
    per_chip = 1 if by_chip else max((len(chip.nodes) for chip in chips), default=1)  # 2 on v7
    wanted = {int(number) // per_chip for number in re.findall(r"\d+", listed)}
    return tuple(chip for chip in chips if not wanted or chip.visible_as in wanted)


def has_open(process: Path, nodes: Collection[str]) -> bool:
    """Whether ``process``, a directory of /proc, has one of the nodes open."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(process / "fd") if nodes else ():
            with contextlib.suppress(OSError):
                if os.readlink(process / "fd" / descriptor) in nodes:
                    return True
    return False


def owners(nodes: Collection[str], proc: Path = Path("/proc")) -> list[tuple[int, str]]:
    """The pid and command of each process with a node open. Other users' are invisible."""
    found = []
    for process in proc.glob("[0-9]*") if nodes else ():
        if has_open(process, nodes):
            with contextlib.suppress(OSError):
                command = (process / "cmdline").read_bytes().replace(b"\0", b" ")
                found.append((int(process.name), command.decode(errors="replace").strip()))
    return sorted(found)


def host() -> Host:
    """This host: ``kind``, ``name``, ``chips``, ``devices`` and ``simulated``.

    It starts no runtime, so it is safe in ``skipif``. In a test and its fixtures, it follows a
    choice of device in the test's ``env``.
    """
    if _settled:
        return _settled
    # torch_xla's import sets PJRT_DEVICE=CPU if it finds no TPU. That must not undo a request.
    stands = _chosen(_AT_START) == "TPU" and _AT_START.items() <= os.environ.items()
    return discover(os.environ, own=_AT_START if stands else None)


def settle(value: Host | None) -> None:
    """Fix ``host()``'s answer, so that a test confined to one chip still sees the whole host."""
    global _settled
    _settled = value


def settled() -> Host | None:
    return _settled
