"""A test's process: lets ``backward()`` reach the device after an early one on the CPU.

At a process's first backward pass, torch counts the devices and starts a thread for each.
torch_xla has none until its runtime has started, and torch never counts again, even in a fork. A
later pass on the device then fails an internal assertion. So a process that is left without those
threads runs its passes on the calling thread, which torch supports.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch_xla import _XLAC

from .kernels import untraced

__tracebackhide__ = True

_THREADS = Path("/proc/self/task")
_TO_NAME_ITSELF = 1.0  # seconds, for a thread that has just started


def allow_early_passes(
    unless: Callable[[], bool] = lambda: False, on_early_pass: Callable[[], None] = lambda: None
) -> None:
    """Patch ``backward()`` to run on the calling thread if torch has no device threads.

    ``unless`` can turn that off. ``on_early_pass`` is called for each pass before the runtime
    starts.
    """
    package: Any = torch.autograd
    original = package._engine_run_backward

    # Not functools.wraps: `untraced` would then unwrap the one that a fork has inherited.
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if not _XLAC._xla_runtime_is_initialized():
            on_early_pass()
        elif not unless() and not _has_device_threads():
            with torch.autograd.set_multithreading_enabled(False):
                return original(*args, **kwargs)
        return original(*args, **kwargs)

    package._engine_run_backward = untraced(run_backward)


@functools.cache
def _has_device_threads() -> bool:
    engine: Any = torch.autograd.Variable._execution_engine
    before = set(_THREADS.iterdir())
    engine.run_backward((), (), False, False, (), True, True)  # an empty pass, in case of no other
    limit = time.monotonic() + (_TO_NAME_ITSELF if set(_THREADS.iterdir()) - before else 0)
    while not (found := any(map(_is_autograds, _THREADS.iterdir()))) and time.monotonic() < limit:
        time.sleep(0.001)
    return found


def _is_autograds(thread: Path) -> bool:
    try:
        return (thread / "comm").read_bytes().startswith(b"pt_autograd")
    except OSError:  # it has ended
        return False
