"""The pytest process: the variables that work against each other or the host. Pure functions."""

import re
from collections.abc import Iterator, Mapping

from .._devices import discovery
from .._devices.confinement import VISIBLE
from .._model.hosts import Host

# These describe one process's place, so a shell should not export them.
_OF_ONE_PROCESS = ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "TPU_PROCESS_BOUNDS")
_CPU_COUNTS = ("CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES")


def conflicts(environment: Mapping[str, str], machine: Host) -> Iterator[str]:
    """Each conflict and its remedy. ``machine`` is the hardware, whatever the variables say."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    first = {
        name: found[0]
        for name in discovery.DEVICE_VARIABLES
        if (found := discovery.platforms(given, name))
    }
    if len({*first.values()}) > 1:
        yield (
            f"{' and '.join(f'{name}={given[name]}' for name in first)} choose different devices."
            f" {next(iter(first))} decides the host. Unset what you did not mean."
        )
    visible = {
        name: {*map(int, re.findall(r"\d+", given[name]))} for name in VISIBLE if name in given
    }
    if machine.generation and machine.generation.splits_chips and "TPU_VISIBLE_DEVICES" in visible:
        halves = visible["TPU_VISIBLE_DEVICES"]
        visible["TPU_VISIBLE_DEVICES"] = {n // machine.generation.devices_per_chip for n in halves}
    if len(set(map(frozenset, visible.values()))) > 1:
        yield f"{' and '.join(VISIBLE)} name different chips. Unset one of them."
    there = {chip.visible_as for chip in machine.usable}
    for name, chips in visible.items():
        if there and (absent := sorted(chips - there)):
            yield f"{name} names chip {absent[0]}, but the chips are {sorted(there)}. Correct it."
    if inherited := [name for name in _OF_ONE_PROCESS if name in given]:
        yield (
            f"Every process would get the same {' and '.join(inherited)}. @xla_spawn sets its own,"
            " but another launcher may fail or hang. Unset what you did not mean to export."
        )
    if "TPU_NUM_DEVICES" in given:
        yield "TPU_NUM_DEVICES is read by nothing. Use devices= or TPU_VISIBLE_CHIPS."
    counts = {name: given[name] for name in _CPU_COUNTS if name in given}
    flags = given.get("XLA_FLAGS", "")
    if forced := re.search(r"xla_force_host_platform_device_count=(\d+)", flags):
        counts["XLA_FLAGS"] = forced[1]
    if len({*counts.values()}) > 1:
        asked = ", ".join(f"{count} in {name}" for name, count in counts.items())
        yield f"The numbers of CPU devices differ: {asked}. Keep one, or use devices=."
