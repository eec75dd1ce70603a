"""Any process: PyTorch/XLA."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

MODULE = "torch_xla"
TESTED = (2, 6), (2, 9)

# A computation that is still running has only been compiled, or found in the cache.
_METRICS = (
    "CompileTime",
    "ExecuteTime",
    "EagerOpExecuteTime",
    "ExecuteReplicatedTime",
    "TransferFromDeviceTime",
)
_COUNTERS = ("CachedCompile",)
_cleared = 0


def runtime_started() -> bool:
    ask = getattr(getattr(sys.modules[MODULE], "_XLAC", None), "_xla_runtime_is_initialized", None)
    # `is True`, because a suite may have put a mock in torch_xla's place.
    return ask is not None and ask() is True


def backend() -> str | None:
    devices = sys.modules[MODULE]._XLAC._xla_get_runtime_devices()
    return str(devices[0]).partition(":")[0] if devices else None


def attach() -> None:
    """Many tests reset the metrics, which must not make them look idle."""
    native = getattr(sys.modules[MODULE], "_XLAC", None)

    def keeping_count(clear: Callable[[], None]) -> Callable[[], None]:
        def clear_and_count() -> None:
            global _cleared
            before = work()
            clear()
            _cleared += before - work()

        return clear_and_count

    for name in ("_clear_xla_metrics", "_clear_xla_counters"):
        if hasattr(native, name):
            setattr(native, name, keeping_count(getattr(native, name)))


def work() -> int:
    native = sys.modules[MODULE]._XLAC
    samples = sum((native._xla_metric_data(name) or [0])[0] for name in _METRICS)
    return int(_cleared + samples + sum(native._xla_counter_value(name) or 0 for name in _COUNTERS))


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
