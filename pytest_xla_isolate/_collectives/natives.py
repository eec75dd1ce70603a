"""A CPU rank's process: stand-ins for torch_xla's native collectives.

`xm` calls functions of `_XLAC`. `xm.all_reduce` and torch.compile use the dispatcher's functional
collectives instead.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch_xla import _XLAC

from .._errors import CollectiveError
from .._frameworks.torch_xla.kernels import add_kernel
from .operations import Form, Groups, Operations, Tensor, Tensors, require_device

__tracebackhide__ = True


def _leaves(results: Tensors, inputs: Tensors) -> list[Tensor]:
    """Have each result require a gradient if its input does. As natively, none flows back."""
    return [
        result.requires_grad_(source.requires_grad)
        for result, source in zip(results, inputs, strict=True)
    ]


def _overwrite(outputs: Tensors, results: Tensors) -> None:
    for output, result in zip(outputs, results, strict=True):
        value = result.to(output.dtype)
        if output.shape == value.shape:
            # Through `data`, because autograd does not see the natives' writes either.
            output.data.copy_(value)
        else:
            # An output takes the result's shape, whatever its own was.
            _XLAC._replace_xla_tensor(output, value)


class Natives:
    """Stand-ins for the functions of `_XLAC` with these names.

    torch_xla's tokens go back as they came. ``terms`` are the collective's own arguments, and then
    ``pin_layout``. Channels, which may follow, mean nothing on the host.
    """

    def __init__(self, operations: Operations) -> None:
        self._run = operations

    def _xla_all_reduce(
        self, kind: str, tensor: Tensor, scale: float, groups: Groups, pin: bool
    ) -> Tensor:
        return _leaves(self._run.all_reduce(kind, [tensor], scale, groups, Form(pin)), [tensor])[0]

    def _xla_all_reduce_inplace(
        self, kind: str, tensors: Tensors, scale: float, groups: Groups, pin: bool
    ) -> None:
        if tensors := list(tensors):
            _overwrite(tensors, self._run.all_reduce(kind, tensors, scale, groups, Form(pin)))

    def _gather(self, tensors: Tensors, terms: Sequence[Any], is_coalesced: bool) -> Tensors:
        dim, count, groups, pin, *_ = terms
        return self._run.all_gather(tensors, dim, count, groups, Form(pin, is_coalesced))

    def _xla_all_gather(self, tensor: Tensor, *terms: Any) -> Tensor:
        return self._gather([tensor], terms, False)[0]

    def _xla_all_gather_out(self, output: Tensor, tensor: Tensor, token: Any, *terms: Any) -> Any:
        require_device("all_gather", [output])
        _overwrite([output], self._gather([tensor], terms, False))
        return token

    def _xla_all_gather_coalesced(self, tensors: Tensors, token: Any, *terms: Any) -> list[Any]:
        return [*_leaves(self._gather(tensors, terms, True), tensors), token]

    def _xla_all_gather_coalesced_out(
        self, outputs: Tensors, tensors: Tensors, token: Any, *terms: Any
    ) -> Any:
        require_device("all_gather", outputs)
        _overwrite(outputs, self._gather(tensors, terms, True))
        return token

    def _scatter(
        self, kind: str, tensors: Tensors, terms: Sequence[Any], is_coalesced: bool
    ) -> Tensors:
        scale, dim, count, groups, pin, *_ = terms
        form = Form(pin, is_coalesced)
        return self._run.reduce_scatter(kind, tensors, scale, dim, count, groups, form)

    def _xla_reduce_scatter(
        self, kind: str, tensor: Tensor, token: Any, *terms: Any
    ) -> tuple[Any, ...]:
        return *_leaves(self._scatter(kind, [tensor], terms, False), [tensor]), token

    def _xla_reduce_scatter_out(
        self, kind: str, output: Tensor, tensor: Tensor, token: Any, *terms: Any
    ) -> Any:
        require_device("reduce_scatter", [output])
        _overwrite([output], self._scatter(kind, [tensor], terms, False))
        return token

    def _xla_reduce_scatter_coalesced(
        self, kind: str, tensors: Tensors, token: Any, *terms: Any
    ) -> list[Any]:
        return [*_leaves(self._scatter(kind, tensors, terms, True), tensors), token]

    def _xla_reduce_scatter_coalesced_out(
        self, kind: str, outputs: Tensors, tensors: Tensors, token: Any, *terms: Any
    ) -> Any:
        require_device("reduce_scatter", outputs)
        _overwrite(outputs, self._scatter(kind, tensors, terms, True))
        return token

    def _xla_all_to_all(self, tensor: Tensor, token: Any, *terms: Any) -> tuple[Any, ...]:
        split, concat, count, groups, pin, *_ = terms
        result = self._run.all_to_all(tensor, split, concat, count, groups, Form(pin))
        return *_leaves([result], [tensor]), token

    def _xla_collective_permute(self, tensor: Tensor, token: Any, pairs: Groups) -> tuple[Any, ...]:
        return *_leaves([self._run.collective_permute(tensor, pairs)], [tensor]), token

    def _xla_send(self, *_: Any) -> NoReturn:
        raise CollectiveError(
            "xm.send and xm.recv are not supported on CPU ranks: a channel does not say which "
            "rank is at its other end. Use xm.collective_permute, or dist.send and dist.recv."
        )

    _xla_recv = _xla_send


def register_kernels(run: Operations, size: int) -> None:
    world = [range(size)]

    def whole_world(name: str, group: str) -> None:
        if group and dist.distributed_c10d._resolve_process_group(group).size() != size:
            raise CollectiveError(
                f"torch_xla's functional {name} ignores its process group, so a sub-group would "
                "get a wrong result on a TPU. Use the `groups` argument of the `xm` collectives."
            )

    def deliver(value: Tensor) -> Tensor:
        # These kernels run below functionalization, which wraps their result itself.
        return torch._from_functional_tensor(value) if torch._is_functional_tensor(value) else value

    def all_reduce(tensor: Tensor, kind: str, group: str) -> Tensor:
        whole_world("all_reduce", group)
        return deliver(run.all_reduce(kind, [tensor], 1, [], Form())[0])

    def all_gather_into_tensor(tensor: Tensor, count: int, group: str) -> Tensor:
        whole_world("all_gather", group)
        return deliver(run.all_gather([tensor], 0, count, world, Form())[0])

    def reduce_scatter_tensor(tensor: Tensor, kind: str, count: int, group: str) -> Tensor:
        whole_world("reduce_scatter", group)
        form = Form(has_token=False)
        return deliver(run.reduce_scatter(kind, [tensor], 1, 0, count, world, form)[0])

    def all_to_all_single(tensor: Tensor, into: list[int], out_of: list[int], group: str) -> Tensor:
        whole_world("all_to_all", group)
        if any(length != len(tensor) // size for length in (*into, *out_of)):
            raise CollectiveError("torch_xla's all_to_all takes equal split sizes only.")
        return deliver(run.all_to_all(tensor, 0, 0, size, world, Form(pin_layout=False)))

    def all_reduce_on_host(tensor: Tensor, kind: str, group: str) -> Tensor:
        # Only xm.all_reduce names no group. Any other call is for a backend such as gloo.
        if not group:
            require_device("all_reduce", [tensor])
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return torch.ops._c10d_functional.all_reduce_(copy, kind, group)

    for kernel in (all_reduce, all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single):
        add_kernel("_c10d_functional", kernel.__name__, kernel, "XLA")
    add_kernel("_c10d_functional", "all_reduce", all_reduce_on_host, "CPU")
