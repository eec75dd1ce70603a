"""A rank's process: puts our collectives in torch_xla's place.

All of `xm`, the `xla` process group, FSDP and ZeRO sit on a dozen native functions and four
dispatcher kernels. Replacing those leaves the Python above them as it runs on a TPU.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla import _XLAC
from torch_xla._internal import pjrt, rendezvous

from .._errors import CollectiveError, Unsupported
from .._frameworks.torch_xla import counters
from .._frameworks.torch_xla.kernels import read_through, untraced
from . import eager, lazy
from .exchange import Link
from .natives import Natives, register_kernels
from .operations import Collective, Operations, Tensors, require_device

__tracebackhide__ = True

_local_device_index = _XLAC._xla_get_default_device_ordinal


def can_be_lazy(asked: str | None, notes: list[str]) -> bool:
    """Whether collectives are to be part of the graph. If they cannot be, add a note.

    Raises Unsupported instead if ``lazy`` was asked for by name.
    """
    if asked == "eager":
        return False
    try:
        lazy.registry()
    except Unsupported as error:
        why = f"torch_xla {torch_xla.__version__} cannot have lazy collectives: {error}"
        if asked:
            raise Unsupported(f"--xla-collectives=lazy, but {why}") from None
        notes.append(f"CPU ranks ran their collectives eagerly, and may miss a hang: {why}")
        return False
    return True


def install(links: Sequence[Link], directory: str, hosts: int, is_lazy: bool) -> list[lazy.Graphs]:
    """Patch torch_xla. Return the ``Graphs`` of each link's device, if collectives are lazy."""
    graphs = [lazy.Graphs(device) for device in range(len(links)) if is_lazy]

    def submit(collective: Collective, tensors: Tensors) -> Tensors:
        run = graphs[int(tensors[0].device.index)].submit if graphs else eager.submit
        return run(collective, tensors)

    operations = Operations(links, submit)
    _follow_token(operations)
    if graphs:
        _follow_launches(graphs)
    else:
        eager.interpret_graphs_with_collectives()
    _answer_queries(links, hosts)
    natives = Natives(operations)
    for name in vars(Natives):
        if name.startswith("_xla_"):
            _replace(_XLAC, name, untraced(getattr(natives, name)))
    register_kernels(operations, links[0].size)
    _replace_rendezvous(links)
    _guard_broadcast()
    _replace(pjrt, "run_multiprocess", _refuse_to_launch)
    if links[0].size > 1:
        xr.use_spmd = _refuse_spmd
    # Left alone, "xla://" listens on every interface, and waits for the others uninterruptibly.
    _replace(rendezvous, "_store", dist.FileStore(os.path.join(directory, "store"), -1))
    return graphs


def replace_launcher(run: Callable[[Callable[[], Any], str], dict[int, Any]]) -> None:
    original = pjrt.run_multiprocess

    @functools.wraps(original)
    def run_multiprocess(fn: Any, *args: Any, start_method: str = "spawn", **kwargs: Any) -> Any:
        if _XLAC._xla_runtime_is_initialized():
            return original(fn, *args, start_method=start_method, **kwargs)  # which refuses
        return run(functools.partial(fn, *args, **kwargs), start_method)

    pjrt.run_multiprocess = run_multiprocess


def _replace(owner: Any, name: str, value: object) -> None:
    if not hasattr(owner, name):  # then the real work is done elsewhere, and by this rank alone
        raise Unsupported(
            f"CPU ranks do not work with torch_xla {torch_xla.__version__}:"
            f" {owner.__name__} has no {name}"
        )
    setattr(owner, name, value)


def _follow_token(operations: Operations) -> None:
    """Reset our token whenever torch_xla does: at a sync, and around a compiled graph's trace."""

    def set_token(device: str, token: Any, original: Any = _XLAC._set_all_reduce_token) -> None:
        if token is None:
            operations.reset_token(_local_device_index())
        original(device, token)

    def clear_pending_irs(device: str, original: Any = _XLAC._clear_pending_irs) -> None:
        operations.reset_token(_local_device_index())
        original(device)

    _XLAC._set_all_reduce_token = untraced(set_token)
    _XLAC._clear_pending_irs = clear_pending_irs


def _follow_launches(graphs: Sequence[lazy.Graphs]) -> None:
    def launch(original: Any, ends_the_graph: bool, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, *args, **kwargs)
        return graphs[_local_device_index()].launch(run, ends_the_graph)

    def clear_pending_irs(device: str, original: Any = _XLAC._clear_pending_irs) -> None:
        graphs[_local_device_index()].drop_tokens()  # which would be left without a value
        original(device)

    for name, ends_the_graph in lazy.LAUNCHERS.items():
        follow = functools.partial(launch, getattr(_XLAC, name), ends_the_graph)
        setattr(_XLAC, name, untraced(follow))
    _XLAC._clear_pending_irs = clear_pending_irs
    read_through(lambda read: read())  # a collective needs the GIL


def _answer_queries(links: Sequence[Link], hosts: int) -> None:
    size = links[0].size
    process, processes = links[0].rank // len(links), size // len(links)
    os.environ["PJRT_LOCAL_PROCESS_RANK"] = str(process % (processes // hosts))
    os.environ["PJRT_LOCAL_PROCESS_COUNT"] = str(processes // hosts)
    local_index = _XLAC._xla_get_device_ordinal
    answers: dict[str, Callable[..., object]] = {
        "_xla_get_all_devices": lambda: [f"CPU:{rank}" for rank in range(size)],
        "_xla_get_all_runtime_devices": lambda: [f"CPU:{rank}" for rank in range(size)],
        "_xla_get_default_device_ordinal": lambda: links[_local_device_index()].rank,
        "_xla_get_device_ordinal": lambda device: links[local_index(device)].rank,
        "_xla_get_num_processes": lambda: processes,
        "_xla_get_process_index": lambda: process,
        "_xla_get_replication_devices_count": lambda: size,
        # The runtime would compile for devices that it does not have.
        "_xla_set_replication_devices": lambda devices: None,
    }
    for name, answer in answers.items():
        _replace(_XLAC, name, answer)
    # torch.compile reads these as constants. xmp.spawn fills them in the same way.
    _replace(xr, "_WORLD_SIZE", size)
    _replace(xr, "_ORDINAL", links[0].rank if len(links) == 1 else None)


def _replace_rendezvous(links: Sequence[Link]) -> None:
    """Replace ``xla_rendezvous``, which compiles several graphs and reports as an all_reduce."""

    def xla_rendezvous(
        payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
    ) -> list[bytes]:
        link = links[_local_device_index()]
        if ordinals and len(ordinals) != link.size:
            raise ValueError("A rendezvous must include every rank.")
        if not isinstance(payload, bytes):
            raise TypeError(f"The payload must be bytes, not {type(payload).__name__}.")
        torch_xla.sync()
        _XLAC._xla_increment_counter(counters.RENDEZVOUS, 1)  # a TPU would have computed
        # A TPU does not compare tags either.
        return list(link.exchange(range(link.size), "rendezvous", payload).values())

    _replace(xm, "xla_rendezvous", untraced(xla_rendezvous))


def _guard_broadcast() -> None:
    """Check a broadcast's tensors first, since it hands their device straight to the runtime."""
    original = xm.collective_broadcast

    @functools.wraps(original)
    def collective_broadcast(tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        require_device("collective_broadcast", tensors)
        return original(tensors, *args, **kwargs)

    xm.collective_broadcast = collective_broadcast


def _refuse_to_launch(*_: object, **__: object) -> NoReturn:
    raise CollectiveError(
        "xmp.spawn was called in a rank, which fails on a TPU. Under @xla_spawn the test is the "
        "worker. To keep your own xmp.spawn, mark its test @xla_isolated(devices=N)."
    )


def _refuse_spmd(auto: bool = False) -> NoReturn:
    raise CollectiveError(
        "SPMD across several CPU ranks is not supported. Use @xla_isolated(devices=N), which "
        "gives one process N devices."
    )
