"""A rank's process: the collectives, from device tensors to results on the host.

Arguments that XLA's compiler would refuse are refused here, before any rank waits.
"""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from . import arithmetic, call_site
from .arithmetic import Tensor
from .errors import CollectiveError
from .link import Link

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
                f"\n    at {call_site.describe()}"
            )


def _no_autocast(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    """The caller's CPU autocast does not apply to device tensors, so not to our copies either."""

    # Not torch's own decorator, whose frame a report would show, computing each tensor in it.
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch.autocast("cpu", enabled=False):
            return operation(*args, **kwargs)

    return run


class Operations:
    def __init__(self, links: Sequence[Link], fetch: Callable[[Tensors], list[Tensor]]) -> None:
        self._links = links
        self._fetch = fetch

    @_no_autocast
    def all_reduce(self, kind: str, tensors: Tensors, scale: float, groups: Groups) -> Tensors:
        link, group = self._place("all_reduce", tensors, groups)
        arithmetic.check_reduction(kind, tensors)
        columns = self._swap(link, group, "all_reduce", tensors, reduce=kind, scale=float(scale))
        return [arithmetic.combine(kind, parts, scale) for parts in columns]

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
        arithmetic.check_reduction(kind, tensors)
        _check_dimension(name, tensors, dim, count)
        columns = self._swap(link, group, name, tensors, reduce=kind, scale=float(scale), dim=dim)
        index = group.index(link.rank)
        return [
            arithmetic.combine(kind, [arithmetic.share(p, dim, index, count) for p in parts], scale)
            for parts in columns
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
        return torch.cat([arithmetic.share(part, split, index, count) for part in parts], concat)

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
        data = link.exchange(group, f"{name}({', '.join(words)})", arithmetic.pack(mine))
        rows = [arithmetic.unpack(data.pop(rank), mine) for rank in group]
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
