"""The pytest process: examines the host, and writes the doctor's report."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .. import _frameworks
from .._devices import discovery, leases
from .._devices.lock_files import DEFAULT_DIRECTORY
from .._model import secrets
from .._model.hosts import Host
from .._model.settings import Options
from . import holders, variables

_PACKAGES = (
    *("pytest", "pytest-xla-isolate", "torch", "torch_xla", "jax", "jaxlib"),
    *("libtpu", "libtpu-nightly", "pystack"),
)


class Examination:
    """What has been found of one host."""

    def __init__(
        self, host: Host, options: Options, environment: Mapping[str, str], root: Path = Path("/")
    ) -> None:
        """``root``: where sysfs, /proc and /dev are."""
        self.obstacles: list[str] = []  # each is why a run could not get the device, and what to do
        self._advice: list[str] = []
        self._host, self._options, self._environment = host, options, environment
        self._proc = root / "proc"
        machine = discovery.discover({}, root)
        self._versions = dict(_installed())
        self._leases = self._look_at_leases()
        self._sections = {
            "Host": [*self._look_at_the_host(machine)],
            "Chips": [*self._look_at_chips()],
            "Leases": [*self._describe_leases()],
            "Variables": [*self._look_at_variables(machine)],
            "Versions": [*self._look_at_versions()],
        }

    def text(self) -> str:
        sections = self._sections | {"What to do": self.obstacles + self._advice}
        lines = []
        for title, entries in sections.items():
            lines += [title, *(f"  {entry}" for entry in entries)] if entries else []
        lines.append(f"A run could {'not ' * bool(self.obstacles)}get the device now.")
        hide = secrets.Secrets(self._environment.items()).hide
        return "\n".join(_printable(hide(line)) for line in lines)

    def _look_at_the_host(self, machine: Host) -> Iterator[str]:
        host, options = self._host, self._options
        yield str(host)
        if machine.kind == "TPU" and host.kind != "TPU":
            yield f"The machine's {machine} would not be used."
        if options.pod:
            yield f"It is host {options.pod_index} of a pod: {', '.join(options.pod)}"
        if host.kind == "TPU" and not host.usable:
            self.obstacles.append(
                "A TPU is asked for, but sysfs and /dev show none. In a container, pass the device"
                " nodes in. To use the CPU, change the variables above."
            )
        elif refusal := options.refuse_host(host):
            self.obstacles.append(f"{refusal}. See whether a variable above hides the device.")

    def _look_at_leases(self) -> list[leases.Holding]:
        self._directory = self._options.lock_dir or DEFAULT_DIRECTORY
        try:
            return leases.holdings(self._directory, self._host)
        except OSError as error:
            self.obstacles.append(
                f"The lock directory cannot be used: {error}. Put that right, or give every run on"
                " this host another one with --xla-lock-dir."
            )
            return []

    def _look_at_chips(self) -> Iterator[str]:
        strangers: dict[int, None] = {}
        forbidden: list[str] = []
        for chip in self._host.usable:
            leased = [held for held in self._leases if chip.number in held.chips]
            owners = [pid for pid, _ in discovery.owners(chip.nodes, self._proc)]
            states = [f"leased by pid {held.record.pid if held.record else '?'}" for held in leased]
            states += (f"open in {holders.of_a_chip(pid)}" for pid in owners)
            strangers |= dict.fromkeys(() if leased else owners)
            forbidden += (node for node in chip.nodes if not os.access(node, os.R_OK | os.W_OK))
            name = " ".join([f"chip {chip.number}", *chip.nodes])
            yield f"{name}: {'; '.join(states) or 'free'}"
        if any(chip.nodes for chip in self._host.usable) and os.geteuid():
            yield "Other users' processes cannot be seen. To see them, run this as root."
        for pid in strangers:
            self.obstacles.append(
                f"pid {pid} has a chip open without a lease. Wait for it, or if it is left over"
                f" from an earlier job, end it: kill {pid}"
            )
        if forbidden:
            self.obstacles.append(
                f"You may not open {', '.join(forbidden)}. Join the group that owns them."
            )

    def _describe_leases(self) -> Iterator[str]:
        yield f"{'Held' if self._leases else 'None is held'} in {self._directory}"
        for held in self._leases:
            chips = f"chip{'s' * (len(held.chips) > 1)} {', '.join(map(str, held.chips))}"
            what = "the whole host" if held.alone else chips if held.chips else "a share"
            yield f"{what}: {holders.of_a_lease(held.record)}"
        if any(held.alone or held.chips for held in self._leases):
            self.obstacles.append(
                "Another run has the device, and a new one would wait its turn. A lease ends with"
                " its processes, so there is no file to delete."
            )

    def _look_at_variables(self, machine: Host) -> Iterator[str]:
        for name, value in sorted(self._environment.items()):
            if name.startswith(_frameworks.VARIABLES):
                yield f"{name}={secrets.shown(name, value)}"
        self._advice += variables.conflicts(self._environment, machine)

    def _look_at_versions(self) -> Iterator[str]:
        versions = self._versions
        yield ", ".join([f"Python {platform.python_version()}", *map(" ".join, versions.items())])
        present = [framework for framework in _frameworks.ALL if framework.module in versions]
        for framework in present:
            if problem := _frameworks.too_old(framework, versions[framework.module]):
                self._advice.append(f"{problem}. Upgrade it.")
        if (
            len({_release(versions[name]) for name in ("torch", "torch_xla") if name in versions})
            > 1
        ):
            self._advice.append("torch and torch_xla are of different releases. Install a pair.")
        has_libtpu = {"libtpu", "libtpu-nightly"} & {
            *versions
        } or "TPU_LIBRARY_PATH" in self._environment
        if self._host.kind == "TPU" and present and not has_libtpu:
            self.obstacles.append(
                "libtpu is not installed, so tests would not reach the TPU."
                f" Install {' or '.join(f'{framework.module}[tpu]' for framework in present)}."
            )


def _installed() -> Iterator[tuple[str, str]]:
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield name, importlib.metadata.version(name)


def _release(version: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", version)[:2])


def _printable(line: str) -> str:
    """Ids and commands come from other processes, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
