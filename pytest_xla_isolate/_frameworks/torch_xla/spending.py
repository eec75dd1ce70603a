"""A process with a budget: tells of each cost while the line that caused it is on the stack.

torch_xla only counts. But a graph is run by one of a few native functions or by a read, and nearly
every read and fallback passes through one of two operators. We wrap those, and look at
the counters as each returns. A torch function mode would see more, but torch.compile would trace
it, and compile again because of it.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_xla import _XLAC

from ..base import Spend
from .counters import Counters
from .kernels import add_kernel, read_through, untraced

__tracebackhide__ = True

_RUN_GRAPHS = (
    "_xla_step_marker",
    "_xla_sync_live_tensors",
    "_xla_sync_multi",
    "_run_cached_graph",
    "_xla_warm_up_cache",
)


def watch(counters: Counters, spend: Spend) -> None:
    counters.traces.spend = spend
    fallbacks = counters.fallbacks()
    told: Counter[str] = Counter()

    def charge(
        names: Sequence[str], function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # One of these calls may be inside another, which must not tell of the same again.
        before = [getattr(counters, name)() - told[name] for name in names]
        result = function(*args, **kwargs)
        for name, earlier in zip(names, before, strict=True):
            count = getattr(counters, name)() - told[name] - earlier
            told[name] += count
            spend(name, count, "")
        return result

    run = functools.partial(charge, ("compiles", "graphs"))
    read = functools.partial(charge, ("compiles", "graphs", "transfers"))

    def to_cpu(copy: Callable[[], Any]) -> Any:
        nonlocal fallbacks
        before, fallbacks = fallbacks, counters.fallbacks()  # one is counted before it reads
        for name, count in (fallbacks - before).items():
            spend("fallbacks", count, name)
        return read(copy)

    def to_copy(tensor: Any, **options: Any) -> Any:
        # Autograd has one kernel for all backends, which goes on to the tensor's own.
        kernel = functools.partial(
            torch.ops.aten._to_copy.default._op_dk, torch._C.DispatchKey.Autograd
        )
        leaves = getattr(options.get("device"), "type", None) == "cpu"
        return read(kernel, tensor, **options) if leaves else kernel(tensor, **options)

    for name in _RUN_GRAPHS:
        setattr(_XLAC, name, untraced(functools.partial(run, getattr(_XLAC, name))))
    _XLAC._xla_get_cpu_tensors = untraced(functools.partial(read, _XLAC._xla_get_cpu_tensors))
    read_through(to_cpu)
    add_kernel("aten", "_to_copy", to_copy, "AutogradXLA")
