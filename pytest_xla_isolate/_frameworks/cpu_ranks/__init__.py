"""Any process: collectives between ranks that run on XLA's CPU backend.

torch_xla's own CPU ranks are threads whose collectives never meet. Here a rank has the real
runtime to itself, and a collective leaves it: the inputs are computed and copied to the host,
the ranks swap them, and each works out its own result and puts that back on its device.

    board       which calls belong together, and which can never finish. Pure
    link        one rank's way to the others: a journal, payload files and a FIFO
    world       the ranks of one process, from test to test
    arithmetic  what each collective computes
    operations  collectives on device tensors: checks, exchange, results
    natives     stand-ins for torch_xla's native collectives
    kernels     and for its dispatcher kernels
    compiling   what torch.compile needs of them
    bindings    puts all of those in torch_xla's place
    spawn       ranks for a test's own xmp.spawn

The first three, like this module, do not import torch.
"""

from .errors import CollectiveError, RankLeft
from .world import World

__all__ = ["CollectiveError", "RankLeft", "World", "preload", "provide_spawn"]


def preload() -> None:
    """Import the torch side, so that forks need not. Starts nothing and changes nothing."""
    from . import bindings, spawn  # noqa: F401


def provide_spawn(count: int, directory: str) -> None:
    """Give this process's `xmp.spawn` and `torch_xla.launch` `count` ranks."""
    from functools import partial

    from . import bindings, spawn

    bindings.replace_launcher(partial(spawn.run, count, directory))
