"""A rank's process: stand-ins for the native collectives that `xm` calls."""

from typing import Any, NoReturn

from torch_xla import _XLAC

from .arithmetic import Tensor
from .errors import CollectiveError
from .operations import Groups, Operations, Tensors, require_device

__tracebackhide__ = True


def fetch(tensors: Tensors) -> list[Tensor]:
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


class Natives:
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
