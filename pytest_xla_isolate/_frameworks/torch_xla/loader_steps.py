"""A process with a budget: remembers the graphs that torch_xla's loader has run.

Under ``MpDeviceLoader`` a step has no sync of its own: the loader syncs as it hands out the next
batch. So a block around a step, or around a loop that breaks, rightly leaves its graph pending.
torch_xla cannot be asked whether that graph is in the cache, but it is if a loader has run it.
"""

import functools
import sys
import threading
from typing import Any

from ..base import when_imported

__tracebackhide__ = True

_LOADERS = "torch_xla.distributed.parallel_loader"
_STEADY = 16  # known graphs in a row, after which an epoch is left alone: describing one is slow

_run: set[str] = set()


def has_run(graph: str) -> bool:
    """Whether a loader has run this graph, which is a text from ``pending.describe``."""
    return graph in _run


@functools.cache
def watch() -> None:
    when_imported(_LOADERS, _watch_loaders)


def _watch_loaders() -> None:
    kind = sys.modules[_LOADERS].PerDeviceLoader
    if not isinstance(kind, type):  # a suite's mock
        return
    from . import pending

    original = vars(kind)["next"]

    @functools.wraps(original)
    def next_batch(epoch: Any) -> Any:
        known = getattr(epoch, "_xla_isolate_known", 0)
        # Ranks that are threads would see each other's tensors, and have no budgets.
        if known >= _STEADY or threading.current_thread() is not threading.main_thread():
            return original(epoch)
        graph = pending.describe()
        epoch._xla_isolate_known = known + 1 if has_run(graph) else 0
        try:
            return original(epoch)
        finally:
            if not pending.describe():  # with batches_per_execution, not every batch syncs
                _run.add(graph)

    setattr(kind, "next", next_batch)  # noqa: B010
