"""A test's process: takes its place among torch_xla's ranks, or runs with none."""

import functools
import importlib.util
import os
import sys
from typing import Any

from ..._model.job import Placement
from ..base import RankRuntime, World, when_imported
from . import lost_errors

MODULE = "torch_xla"
SPMD = "SPMD makes one device of them all. Use @xla_isolated(devices=N) for it."


def collectives() -> Any:
    """Import the package for CPU ranks. It is loaded by name, because it imports this one."""
    return importlib.import_module("pytest_xla_isolate._collectives")


def start(placement: Placement) -> RankRuntime:
    if not placement.spawned:
        runtime = TorchRanks(placement)
        if placement.backend == "CPU" and placement.devices:
            collectives().provide_spawn(placement, runtime.notes)
        elif placement.own_launch is not None:
            when_imported(MODULE, functools.partial(_lay_out_launches, placement.own_launch))
        return runtime
    if placement.backend == "CPU":
        on_the_cpu: RankRuntime = collectives().CpuRanks(placement)
        return on_the_cpu
    return TpuRanks(placement) if importlib.util.find_spec(MODULE) else RankRuntime(placement)


class TorchRanks(RankRuntime):
    """What every test's process does for torch_xla, on any host, with or without ranks."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._phase = ""
        self._ended: set[int] = set()  # the ranks that are through with that phase
        self._body_went_backward_early = False
        when_imported(MODULE, self._watch)

    def _watch(self) -> None:
        lost_errors.watch()
        if sys.modules.get("torch.autograd") and sys.modules.get("_XLAC"):  # so not a suite's mock
            from . import autograd

            autograd.allow_early_passes(lambda: self._body_went_backward_early, self._note_a_pass)

    def _note_a_pass(self) -> None:
        # A body that calls backward() before the runtime starts fails without us too, so it may
        # fail here. Not in a rank: on a TPU, a rank's runtime starts before its body.
        self._body_went_backward_early = self._phase == "call" and not self.placement.spawned

    def begin_phase(self, name: str) -> None:
        self._phase, self._ended, self._body_went_backward_early = name, set(), False

    def end_phase(self, rank: int, error: BaseException | None) -> BaseException | None:
        index = self.ranks.index(rank)
        if self._phase != "setup" or error is not None:  # a fixture's closures are for the body
            device = f"xla:{index}" if len(self.ranks) > 1 else None
            error = lost_errors.collect_closures(device, error)
        error = self._end_graphs(index, error)
        self._ended.add(rank)
        return lost_errors.collect(error, of_all_threads=len(self._ended) == len(self.ranks))

    def _end_graphs(self, device: int, error: BaseException | None) -> BaseException | None:
        """Check the collectives that are still pending, and return the phase's error."""
        return error


class TpuRanks(TorchRanks):
    """Starts the TPU runtime as a worker of ``xmp.spawn`` does.

    ``xmp.spawn`` itself takes no number of processes, hides a failed rank behind the others'
    wait, and turns a segfault into BrokenProcessPool.
    """

    def __init__(self, placement: Placement) -> None:
        # At once, and in every process: each one's runtime waits for all the others, and only
        # the runtime knows which rank a chip is.
        import torch_xla.core.xla_model as xm
        from torch_xla import _XLAC
        from torch_xla._internal import pjrt

        super().__init__(placement)
        if placement.size == 1:
            pjrt.initialize_singleprocess()
        else:
            pjrt.initialize_multiprocess(placement.process, placement.processes)
            devices = xm.get_xla_supported_devices()
            use_device(0)
            self.ranks = tuple(int(_XLAC._xla_get_device_ordinal(device)) for device in devices)
        os.environ["RANK"] = str(self.ranks[0])

    def world(self) -> World:
        import torch_xla.runtime as xr
        from torch_xla import _XLAC

        backend = _XLAC._xla_get_runtime_devices()[0].partition(":")[0]
        # A lone rank on a v2 or v3 has its chip's other device too, and does not use it.
        size = 1 if xr.is_spmd() or self.size == 1 else xr.global_runtime_device_count()
        why = SPMD if xr.is_spmd() else "Is this a slice without --xla-pod, or libtpu missing?"
        return World(size, backend, why)

    def enter_thread(self, rank: int) -> None:
        use_device(self.ranks.index(rank))


def use_device(index: int) -> None:
    """Make one of this process's devices the calling thread's default."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    torch_xla._XLAC._xla_set_default_device(xm.get_xla_supported_devices()[index])
    torch_xla.runtime._init_world_size_ordinal()  # constants, so that dynamo can trace them


def _lay_out_launches(workers: list[dict[str, str | None]] | str) -> None:
    from . import tpu_launch

    tpu_launch.install(workers)
