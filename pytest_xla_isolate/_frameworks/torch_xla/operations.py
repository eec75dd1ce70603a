"""A CPU rank's process: the collectives, from device tensors to results on the host.

torch_xla's own CPU ranks are threads whose collectives never meet. Here a rank has the real
runtime to itself, and a collective leaves it: the inputs are computed and copied to the host, the
ranks swap them, and each works out its own result, by XLA's rules. Arguments that XLA's compiler
would refuse are refused here, before any rank waits.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ParamSpec, TypeVar

import torch

from ..._errors import CollectiveError
from .exchange import Link, call_site

Tensor = Any

_REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def _check_reduction(kind: str, tensors: Sequence[Tensor]) -> None:
    if kind not in _REDUCTIONS:
        raise CollectiveError(f"XLA has no reduction {kind!r}. Use one of {list(_REDUCTIONS)}.")
    for tensor in tensors:
        if kind in ("and", "or") and (tensor.is_floating_point() or tensor.is_complex()):
            raise CollectiveError(f"The reduction {kind!r} cannot take {tensor.dtype}.")


def _reduce(kind: str, parts: Sequence[Tensor], scale: float) -> Tensor:
    """Always in the group's order, so that every rank gets the same bits."""
    dtype = parts[0].dtype
    # torch has next to no arithmetic for these.
    wide = torch.int64 if dtype in (torch.uint16, torch.uint32) else dtype
    total = reduce(_REDUCTIONS[kind], (part.to(wide) for part in parts))
    if scale != 1:
        # torch_xla rounds the scale to float32 and then to the tensor's type: 0.5 is 0 for ints.
        total = total * torch.tensor(scale, dtype=torch.float32, device="cpu").to(wide)
    return total.to(dtype)


def _share(tensor: Tensor, dim: int, index: int, count: int) -> Tensor:
    length = tensor.shape[dim] // count
    return tensor.narrow(dim, index * length, length)


def _pack(tensors: Sequence[Tensor]) -> bytes:
    flat = (t.new_empty(t.numel()).copy_(t.reshape(-1)) for t in tensors if t.numel())
    return b"".join(tensor.view(torch.uint8).numpy().data for tensor in flat)


def _unpack(data: bytes, like: Sequence[Tensor]) -> list[Tensor]:
    tensors = [tensor.new_empty(tensor.shape) for tensor in like]
    rest = memoryview(data)
    for tensor in tensors:
        if length := tensor.nbytes:
            tensor.view(-1).view(torch.uint8).numpy().data[:] = rest[:length]
            rest = rest[length:]
    return tensors


Groups = Sequence[Sequence[int]]
Tensors = Sequence[Tensor]
_P = ParamSpec("_P")
_R = TypeVar("_R")

__tracebackhide__ = True


def require_device(name: str, tensors: Tensors) -> None:
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} takes tensors, not {type(tensor).__name__}.")
        if tensor.device.type != "xla":
            raise CollectiveError(
                f"{name} was given a {tensor.device.type.upper()} tensor, {_describe(tensor)}, "
                "which can crash the process on a TPU. Move it to the device first, with "
                "`.to(torch_xla.device())`, or use `xm.mesh_reduce` for values on the host."
                f"\n    at {call_site()}"
            )


def _no_autocast(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    """The caller's CPU autocast does not apply to device tensors, so not to our copies either."""

    # Not torch's own decorator, whose frame a report would show, computing each tensor in it.
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch.autocast("cpu", enabled=False):
            return operation(*args, **kwargs)

    return run


class Operations:
    """Runs each kind of collective for the ranks of this process."""

    def __init__(self, links: Sequence[Link], fetch: Callable[[Tensors], list[Tensor]]) -> None:
        self._links = links
        self._fetch = fetch

    @_no_autocast
    def all_reduce(self, kind: str, tensors: Tensors, scale: float, groups: Groups) -> Tensors:
        link, group = self._place("all_reduce", tensors, groups)
        _check_reduction(kind, tensors)
        columns = self._swap(link, group, "all_reduce", tensors, reduce=kind, scale=float(scale))
        return [_reduce(kind, parts, scale) for parts in columns]

    @_no_autocast
    def all_gather(self, tensors: Tensors, dim: int, count: int, groups: Groups) -> Tensors:
        link, group = self._place("all_gather", tensors, groups, count)
        _check_dimension("all_gather", tensors, dim)
        columns = self._swap(link, group, "all_gather", tensors, dim=dim)
        return [torch.cat(parts, dim) for parts in columns]

    @_no_autocast
    def reduce_scatter(
        self, kind: str, tensors: Tensors, scale: float, dim: int, count: int, groups: Groups
    ) -> Tensors:
        name = "reduce_scatter"
        link, group = self._place(name, tensors, groups, count)
        _check_reduction(kind, tensors)
        _check_dimension(name, tensors, dim, count)
        columns = self._swap(link, group, name, tensors, reduce=kind, scale=float(scale), dim=dim)
        index = group.index(link.rank)
        return [
            _reduce(kind, [_share(p, dim, index, count) for p in parts], scale) for parts in columns
        ]

    @_no_autocast
    def all_to_all(
        self, tensor: Tensor, split: int, concat: int, count: int, groups: Groups
    ) -> Tensor:
        link, group = self._place("all_to_all", [tensor], groups, count)
        _check_dimension("all_to_all", [tensor], split, count)
        _check_dimension("all_to_all", [tensor], concat)
        [parts] = self._swap(link, group, "all_to_all", [tensor], split=split, concat=concat)
        index = group.index(link.rank)
        return torch.cat([_share(part, split, index, count) for part in parts], concat)

    def collective_permute(self, tensor: Tensor, pairs: Groups) -> Tensor:
        name = "collective_permute"
        link, _ = self._place(name, [tensor], [])
        edges = sorted((int(source), int(target)) for source, target in pairs)
        _check_ranks(name, "sources", [source for source, _ in edges], link.size)
        _check_ranks(name, "targets", [target for _, target in edges], link.size)
        # Only ranks that the pairs connect meet: dist.send and dist.recv are a permute of one pair.
        connected = {link.rank}
        while more := {r for edge in edges if connected & set(edge) for r in edge} - connected:
            connected |= more
        group = sorted(connected)
        edges = [edge for edge in edges if edge[0] in connected]
        [parts] = self._swap(link, group, name, [tensor], pairs=edges)
        for source, target in edges:
            if target == link.rank:
                return parts[group.index(source)]
        return torch.zeros_like(parts[0])

    def _place(
        self, name: str, tensors: Tensors, groups: Groups, count: int | None = None
    ) -> tuple[Link, list[int]]:
        """The calling rank and its group."""
        require_device(name, tensors)
        if len(devices := {tensor.device.index for tensor in tensors}) != 1:
            raise CollectiveError(f"{name} takes tensors of one device, not of {len(devices)}.")
        # By tensor, not by thread: a backward pass runs in a thread of autograd's.
        link = self._links[devices.pop()]
        lists = [[int(rank) for rank in group] for group in groups] or [list(range(link.size))]
        _check_ranks(name, "groups", [rank for group in lists for rank in group], link.size)
        group = next((group for group in lists if link.rank in group), None)
        if group is None:
            raise CollectiveError(f"{name}: rank {link.rank} is in none of the groups {lists}.")
        if count is not None and any(len(each) != count for each in lists):
            raise CollectiveError(f"{name}: {count} shards do not fit the groups {lists}.")
        return link, group

    def _swap(
        self, link: Link, group: list[int], name: str, tensors: Tensors, **terms: object
    ) -> list[Tensors]:
        """For each tensor, every member's, in the group's order."""
        if group != sorted(group):
            terms["group"] = group
        words = [*map(_describe, tensors), *(f"{key}={value}" for key, value in terms.items())]
        mine = self._fetch(tensors)
        data = link.exchange(group, f"{name}({', '.join(words)})", _pack(mine))
        rows = [_unpack(data.pop(rank), mine) for rank in group]
        return list(zip(*rows, strict=True))


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _check_ranks(name: str, role: str, ranks: list[int], size: int) -> None:
    if len(set(ranks)) != len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise CollectiveError(
            f"{name}: the {role} must be distinct ranks from 0 to {size - 1}, not {ranks}."
        )


def _check_dimension(name: str, tensors: Tensors, dim: int, shards: int = 1) -> None:
    for tensor in tensors:
        if not 0 <= dim < tensor.dim():
            raise CollectiveError(f"{name}: {_describe(tensor)} has no dimension {dim}.")
        if tensor.shape[dim] % shards:
            raise CollectiveError(
                f"{name}: dimension {dim} of {_describe(tensor)} does not divide into {shards}."
            )
