"""A rank's process: puts our collectives in torch_xla's place. Every private name of its is here.

All of `xm`, the `xla` process group, FSDP and ZeRO sit on a dozen native functions and four
dispatcher kernels. Replacing those leaves the Python above them as it runs on a TPU. The
signatures are torch_xla 2.9's; a name that another release lacks is passed over.
"""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, rendezvous

from .arithmetic import Tensor
from .errors import CollectiveError
from .operations import Groups, Operations, Tensors, require_device
from .seat import Seat

__tracebackhide__ = True

_XLAC = torch_xla._XLAC
_local_device_index = _XLAC._xla_get_default_device_ordinal

# A library's kernels are withdrawn when it is collected.
_libraries: list[Any] = []


def install(seats: Sequence[Seat], directory: str, hosts: int) -> None:
    operations = Operations(seats, _fetch)
    _answer_queries(seats, hosts)
    natives = _Natives(operations)
    for name in vars(_Natives):
        if name.startswith("_xla_"):
            _replace(_XLAC, name, _untraced(getattr(natives, name)))
    _register_kernels(operations, seats[0].size)
    _replace_rendezvous(seats)
    _guard_broadcast()
    _interpret_graphs_with_collectives()
    if seats[0].size > 1:
        xr.use_spmd = _refuse_spmd
    # Left alone, "xla://" listens on every interface, and waits for the others uninterruptibly.
    _replace(rendezvous, "_store", dist.FileStore(os.path.join(directory, "store"), -1))


def replace_launcher(run: Callable[[Callable[[], Any], str], dict[int, Any]]) -> None:
    original = pjrt.run_multiprocess

    @functools.wraps(original)
    def run_multiprocess(fn: Any, *args: Any, start_method: str = "spawn", **kwargs: Any) -> Any:
        if _XLAC._xla_runtime_is_initialized():
            return original(fn, *args, start_method=start_method, **kwargs)  # which refuses
        return run(functools.partial(fn, *args, **kwargs), start_method)

    pjrt.run_multiprocess = run_multiprocess


def _replace(owner: Any, name: str, value: object) -> None:
    if hasattr(owner, name):
        setattr(owner, name, value)


def _untraced(function: Callable[..., Any]) -> Any:
    """torch.compile breaks its graph at a native function, and must do so at its stand-in."""
    return torch.compiler.disable(function)


def _answer_queries(seats: Sequence[Seat], hosts: int) -> None:
    size = seats[0].size
    process, processes = seats[0].rank // len(seats), size // len(seats)
    os.environ["PJRT_LOCAL_PROCESS_RANK"] = str(process % (processes // hosts))
    os.environ["PJRT_LOCAL_PROCESS_COUNT"] = str(processes // hosts)
    local_index = _XLAC._xla_get_device_ordinal
    answers: dict[str, Callable[..., object]] = {
        "_xla_get_all_devices": lambda: [f"CPU:{rank}" for rank in range(size)],
        "_xla_get_all_runtime_devices": lambda: [f"CPU:{rank}" for rank in range(size)],
        "_xla_get_default_device_ordinal": lambda: seats[_local_device_index()].rank,
        "_xla_get_device_ordinal": lambda device: seats[local_index(device)].rank,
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
    _replace(xr, "_ORDINAL", seats[0].rank if len(seats) == 1 else None)


def _fetch(tensors: Tensors) -> list[Tensor]:
    # One computation for all. `sync_xla_data` would donate buffers that other graphs still need.
    _XLAC._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=False)
    return [tensor.detach() for tensor in _XLAC._xla_get_cpu_tensors(list(tensors))]


def _leaves(results: Tensors, inputs: Tensors) -> list[Tensor]:
    """The natives' results require a gradient if the input does, but pass none back to it."""
    return [
        result.to(source.device).requires_grad_(source.requires_grad)
        for result, source in zip(results, inputs, strict=True)
    ]


def _overwrite(outputs: Tensors, results: Tensors) -> None:
    for output, result in zip(outputs, results, strict=True):
        value = result.to(output.dtype).to(output.device)
        if output.shape == value.shape:
            # Through `data`, because autograd does not see the natives' writes either.
            output.data.copy_(value)
        else:
            # An output takes the result's shape, whatever its own was.
            _XLAC._replace_xla_tensor(output, value)


class _Natives:
    """Stand-ins for the functions of `_XLAC` with these names.

    Tokens order the collectives of a graph, and go back as they came. Layouts and channels, in
    the last arguments, mean nothing on the host.
    """

    def __init__(self, operations: Operations) -> None:
        self._run = operations

    def _xla_all_reduce(
        self, kind: str, tensor: Tensor, scale: float, groups: Groups, *_: Any
    ) -> Tensor:
        return _leaves(self._run.all_reduce(kind, [tensor], scale, groups), [tensor])[0]

    def _xla_all_reduce_inplace(
        self, kind: str, tensors: Tensors, scale: float, groups: Groups, *_: Any
    ) -> None:
        if tensors := list(tensors):
            _overwrite(tensors, self._run.all_reduce(kind, tensors, scale, groups))

    def _xla_all_gather(self, tensor: Tensor, *terms: Any) -> Tensor:
        return self._run.all_gather([tensor], *terms[:3])[0].to(tensor.device)

    def _xla_all_gather_out(self, output: Tensor, tensor: Tensor, *terms: Any) -> Any:
        return self._xla_all_gather_coalesced_out([output], [tensor], *terms)

    def _xla_all_gather_coalesced(self, tensors: Tensors, token: Any, *terms: Any) -> list[Any]:
        return [*_leaves(self._run.all_gather(tensors, *terms[:3]), tensors), token]

    def _xla_all_gather_coalesced_out(
        self, outputs: Tensors, tensors: Tensors, token: Any, *terms: Any
    ) -> Any:
        require_device("all_gather", outputs)
        _overwrite(outputs, self._run.all_gather(tensors, *terms[:3]))
        return token

    def _xla_reduce_scatter(self, kind: str, tensor: Tensor, *terms: Any) -> tuple[Any, ...]:
        return tuple(self._xla_reduce_scatter_coalesced(kind, [tensor], *terms))

    def _xla_reduce_scatter_out(
        self, kind: str, output: Tensor, tensor: Tensor, *terms: Any
    ) -> Any:
        return self._xla_reduce_scatter_coalesced_out(kind, [output], [tensor], *terms)

    def _xla_reduce_scatter_coalesced(
        self, kind: str, tensors: Tensors, token: Any, *terms: Any
    ) -> list[Any]:
        return [*_leaves(self._run.reduce_scatter(kind, tensors, *terms[:4]), tensors), token]

    def _xla_reduce_scatter_coalesced_out(
        self, kind: str, outputs: Tensors, tensors: Tensors, token: Any, *terms: Any
    ) -> Any:
        require_device("reduce_scatter", outputs)
        _overwrite(outputs, self._run.reduce_scatter(kind, tensors, *terms[:4]))
        return token

    def _xla_all_to_all(self, tensor: Tensor, token: Any, *terms: Any) -> tuple[Any, ...]:
        return *_leaves([self._run.all_to_all(tensor, *terms[:4])], [tensor]), token

    def _xla_collective_permute(self, tensor: Tensor, token: Any, pairs: Groups) -> tuple[Any, ...]:
        return *_leaves([self._run.collective_permute(tensor, pairs)], [tensor]), token

    def _xla_send(self, *_: Any) -> NoReturn:
        raise CollectiveError(
            "xm.send and xm.recv are not supported on CPU ranks: a channel does not say which "
            "rank is at its other end. Use xm.collective_permute, or dist.send and dist.recv."
        )

    _xla_recv = _xla_send


def _register_kernels(run: Operations, size: int) -> None:
    """The functional collectives, which `xm.all_reduce` and torch.compile use."""

    def whole_world(name: str, group: str) -> None:
        if group and dist.distributed_c10d._resolve_process_group(group).size() != size:
            raise CollectiveError(
                f"torch_xla's functional {name} ignores its process group, so a sub-group would "
                "get a wrong result on a TPU. Use the `groups` argument of the `xm` collectives."
            )

    def deliver(result: Tensor, source: Tensor) -> Tensor:
        # These kernels run below functionalization, which wraps their result itself.
        value = result.to(source.device)
        return torch._from_functional_tensor(value) if torch._is_functional_tensor(value) else value

    def all_reduce(tensor: Tensor, kind: str, group: str) -> Tensor:
        whole_world("all_reduce", group)
        return deliver(run.all_reduce(kind, [tensor], 1, [])[0], tensor)

    def all_gather_into_tensor(tensor: Tensor, count: int, group: str) -> Tensor:
        whole_world("all_gather", group)
        return deliver(run.all_gather([tensor], 0, count, [])[0], tensor)

    def reduce_scatter_tensor(tensor: Tensor, kind: str, count: int, group: str) -> Tensor:
        whole_world("reduce_scatter", group)
        return deliver(run.reduce_scatter(kind, [tensor], 1, 0, count, [])[0], tensor)

    def all_to_all_single(tensor: Tensor, into: list[int], out_of: list[int], group: str) -> Tensor:
        whole_world("all_to_all", group)
        if any(length != len(tensor) // size for length in (*into, *out_of)):
            raise CollectiveError("torch_xla's all_to_all takes equal split sizes only.")
        return deliver(run.all_to_all(tensor, 0, 0, size, []), tensor)

    def all_reduce_on_host(tensor: Tensor, kind: str, group: str) -> Tensor:
        # Only xm.all_reduce names no group. Any other call is for a backend such as gloo.
        if not group:
            require_device("all_reduce", [tensor])
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return torch.ops._c10d_functional.all_reduce_(copy, kind, group)

    library = torch.library.Library("_c10d_functional", "IMPL")
    _libraries.append(library)
    kernels = (all_reduce, all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single)
    with _silence():
        for kernel in kernels:
            library.impl(kernel.__name__, _untraced(kernel), "XLA")
        library.impl("all_reduce", _untraced(all_reduce_on_host), "CPU")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The dispatcher warns of a replaced kernel, from C++, straight to the file descriptor."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)


def _replace_rendezvous(seats: Sequence[Seat]) -> None:
    """The original would work, but compiles several graphs, and reports as an all_reduce."""

    def xla_rendezvous(
        payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
    ) -> list[bytes]:
        seat = seats[_local_device_index()]
        if ordinals and len(ordinals) != seat.size:
            raise ValueError("A rendezvous must include every rank.")
        if not isinstance(payload, bytes):
            raise TypeError(f"The payload must be bytes, not {type(payload).__name__}.")
        torch_xla.sync()
        # A TPU does not compare tags either.
        return list(seat.exchange(range(seat.size), "rendezvous", payload).values())

    _replace(xm, "xla_rendezvous", _untraced(xla_rendezvous))


def _guard_broadcast() -> None:
    """It hands its tensors' device to the runtime before any collective sees them."""
    original = xm.collective_broadcast

    @functools.wraps(original)
    def collective_broadcast(tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        require_device("collective_broadcast", tensors)
        return original(tensors, *args, **kwargs)

    xm.collective_broadcast = collective_broadcast


def _interpret_graphs_with_collectives() -> None:
    """The openxla backend replays one recorded computation, and ours end at each collective.

    So a graph that has a collective is run on lazy tensors each time. Others compile as usual.
    """
    bridge = sys.modules.get("torch_xla._dynamo.dynamo_bridge")
    if (original := getattr(bridge, "extract_compiled_graph_helper", None)) is None:
        return

    def extract(module: Any, args: Any) -> Any:
        graphs = [each.graph for each in module.modules() if hasattr(each, "graph")]
        if not any("c10d" in str(node.target) for graph in graphs for node in graph.nodes):
            return original(module, args)

        def run(*args: Any) -> Any:
            results = module(*args)
            # A compiled graph leaves nothing pending, so a loop around it need not sync.
            leaves = torch.utils._pytree.tree_leaves(results)
            tensors = [t for t in leaves if isinstance(t, torch.Tensor) and t.device.type == "xla"]
            _XLAC._xla_sync_multi(tensors, devices=[], wait=True, sync_xla_data=False)
            return results

        return run

    _replace(bridge, "extract_compiled_graph_helper", extract)


def _refuse_spmd(auto: bool = False) -> NoReturn:
    raise CollectiveError(
        "SPMD across several CPU ranks is not supported. Use @xla_isolated(devices=N), which "
        "gives one process N devices."
    )
