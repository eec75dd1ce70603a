"""Any process: PyTorch/XLA."""

import atexit
import sys
from typing import Any

MODULE = "torch_xla"


def runtime_started() -> bool:
    native = getattr(sys.modules[MODULE], "_XLAC", None)
    # `is True`, because a suite may have put a mock in torch_xla's place.
    return native is not None and native._xla_runtime_is_initialized() is True


def register_exit_handlers() -> None:
    # It waits for the device, and exits 1 on an error from a computation nobody looked at.
    if handler := getattr(sys.modules[MODULE], "_prepare_to_exit", None):
        atexit.register(handler)


def device() -> Any:
    import torch_xla

    return torch_xla.device()
