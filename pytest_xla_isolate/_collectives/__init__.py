"""A CPU rank's process: collectives among torch_xla's ranks, which its CPU backend does not have.

`bindings` puts them in torch_xla's place, `operations` works out their results, and `exchange`
carries their bytes. Importing this package imports neither torch nor torch_xla.
"""

import functools
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from .._frameworks.base import World, when_imported
from .._frameworks.torch_xla.ranks import MODULE, SPMD, TorchRanks, use_device
from .._model.job import Placement
from .exchange import Link

if TYPE_CHECKING:
    from .lazy import Graphs


class CpuRanks(TorchRanks):
    """Joins the other ranks through a directory. It waits for none, and starts no runtime."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._links = [Link(placement.directory, rank, self.size) for rank in self.ranks]
        self._graphs: list[Graphs] = []
        self._is_redirected = False
        if len(self.ranks) > 1:
            # torch_xla 2.6 has one queue for all devices, where ranks would block each other.
            os.environ.setdefault("PJRT_CPU_ASYNC_CLIENT", "false")
        when_imported(MODULE, functools.partial(self._redirect_collectives, placement))

    def _redirect_collectives(self, placement: Placement) -> None:
        from . import bindings

        self._is_redirected = True
        is_lazy = bindings.can_be_lazy(placement.collectives, self.notes)
        self._graphs = bindings.install(self._links, placement.directory, placement.hosts, is_lazy)

    def enter_thread(self, rank: int) -> None:
        if importlib.util.find_spec(MODULE):  # before the body can import it
            use_device(self.ranks.index(rank))

    def world(self) -> World | None:
        if not self._is_redirected:
            return None
        from torch_xla import _XLAC

        if os.environ.get("XLA_USE_SPMD", "").lower() in ("1", "true"):
            return World(1, "CPU", SPMD)
        if not _XLAC._xla_runtime_is_initialized():
            return None
        devices, processes = _XLAC._xla_get_runtime_devices(), self.size // len(self.ranks)
        return World(
            len(devices) * processes, devices[0].partition(":")[0], "Was CPU_NUM_DEVICES set?"
        )

    def _end_graphs(self, device: int, error: BaseException | None) -> BaseException | None:
        return self._graphs[device].end_phase(error) if self._graphs else error

    def leave(self, rank: int) -> None:
        self._links[self.ranks.index(rank)].leave()

    def end_round(self) -> None:
        for graphs in self._graphs:
            graphs.end_round()
        for link in self._links:
            link.end_test()


def provide_spawn(placement: Placement, notes: list[str]) -> None:
    """Give this process's `xmp.spawn` and `torch_xla.launch` a rank for each of its devices."""

    def replace_launcher() -> None:
        from . import bindings, spawn

        bindings.replace_launcher(functools.partial(spawn.run, placement, notes))

    when_imported(MODULE, replace_launcher)


def prepare_fork_server() -> None:
    """Import what each rank would. This starts and changes nothing."""
    if sys.modules.get(MODULE):
        from . import bindings, spawn  # noqa: F401

        bindings.can_be_lazy(None, [])  # which searches the native library
