"""Any process: PyTorch/XLA."""

import atexit
import sys
from typing import Any

MODULE = "torch_xla"


def runtime_started() -> bool:
    native = getattr(sys.modules[MODULE], "_XLAC", None)
    # `is True`, because a suite may have put a mock in torch_xla's place.
    return native is not None and native._xla_runtime_is_initialized() is True


def cpu_variables(devices: int | None) -> dict[str, str]:
    return {"PJRT_DEVICE": "CPU"} | ({"CPU_NUM_DEVICES": str(devices)} if devices else {})


def prepare_template(for_ranks: bool) -> None:
    if for_ranks:
        from . import cpu_ranks

        cpu_ranks.preload()
    # It waits for the device, and exits 1 on an error from a computation nobody looked at.
    if handler := getattr(sys.modules[MODULE], "_prepare_to_exit", None):
        atexit.register(handler)


def start_rank(process: int, processes: int, size: int) -> tuple[int, ...]:
    """Start the TPU runtime as a worker of ``xmp.spawn`` does. Return our devices' ranks.

    ``xmp.spawn`` itself takes no number of processes, hides a failed rank behind the others'
    wait, and turns a segfault into BrokenProcessPool.
    """
    import torch_xla
    import torch_xla.core.xla_model as xm
    from torch_xla._internal import pjrt

    if size == 1:
        pjrt.initialize_singleprocess()
        return (0,)
    pjrt.initialize_multiprocess(process, processes)
    devices = xm.get_xla_supported_devices()
    use_device(0)
    return tuple(int(torch_xla._XLAC._xla_get_device_ordinal(each)) for each in devices)


def use_device(index: int) -> None:
    """Make one of this process's devices the calling thread's default."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    torch_xla._XLAC._xla_set_default_device(xm.get_xla_supported_devices()[index])
    torch_xla.runtime._init_world_size_ordinal()  # constants, so that dynamo can trace them


def device() -> Any:
    import torch_xla

    return torch_xla.device()
