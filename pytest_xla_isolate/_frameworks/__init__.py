"""Any process: the frameworks that drive a device, each behind the same few questions.

We never import a framework to ask about it: one that is not imported has done nothing.
"""

import sys
from typing import Protocol

from . import jax, torch_xla


class Framework(Protocol):
    """A module of this package."""

    MODULE: str

    @property
    def TESTED(self) -> tuple[tuple[int, int], tuple[int, int]] | None:
        """The oldest release that works, and the newest that is known to."""

    def runtime_started(self) -> bool: ...

    def backend(self) -> str | None:
        """Such as "TPU". Asked only once the runtime has started."""

    def attach(self) -> None:
        """Called once in each test's process, after the import."""

    def work(self) -> int:
        """A number that grows when the device computes. Asked only once the runtime has started."""

    def cpu_variables(self, devices: int | None) -> dict[str, str]:
        """What keeps its runtime on the CPU, and gives it that many devices."""

    def prepare_template(self, for_ranks: bool) -> None:
        """Ready a template for forking. It has dropped the exit handlers that the import set."""


ALL: tuple[Framework, ...] = (torch_xla, jax)


def imported() -> list[Framework]:
    return [framework for framework in ALL if sys.modules.get(framework.MODULE)]


def cpu_variables(devices: int | None) -> dict[str, str]:
    return {k: v for each in ALL for k, v in each.cpu_variables(devices).items()}


def started_runtime() -> str | None:
    """The name of a framework whose runtime has started in this process."""
    return next((each.MODULE for each in imported() if each.runtime_started()), None)
