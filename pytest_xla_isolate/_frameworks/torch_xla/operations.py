"""A CPU rank's process: what each collective takes, and how a rank works out its result.

torch_xla's own CPU ranks are threads whose collectives never meet. Here a rank has the real
runtime to itself. The ranks swap their inputs, and each computes its own result, by XLA's rules.
Arguments that XLA's compiler would refuse are refused at the call, before any rank waits.
"""

import ctypes
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._errors import CollectiveError
from ..user_lines import call_site
from .exchange import Link
from .matching import Call

Tensor = Any
Tensors = Sequence[Tensor]
Groups = Sequence[Sequence[int]]
# Fills a result from each member's input, in the group's order. One is valid until the next.
Combine = Callable[[Iterator[Tensor], Tensor], None]

__tracebackhide__ = True

_ANY_LENGTH = ctypes.c_char * (1 << 48)  # a type for each length is slow to make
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


def _reduce(kind: str, scale: float, parts: Iterator[Tensor], result: Tensor) -> None:
    """Always in the group's order, so that every rank gets the same bits."""
    total = result.copy_(next(parts))
    if result.dtype in (torch.uint16, torch.uint32):  # torch has next to no arithmetic for these
        total = total.to(torch.int64)
    for part in parts:
        _REDUCTIONS[kind](total, part.to(total.dtype), out=total)
    if scale != 1:
        # torch_xla rounds the scale to float32 and then to the tensor's type: 0.5 is 0 for ints.
        total *= torch.tensor(scale, dtype=torch.float32, device="cpu").to(total.dtype)
    result.copy_(total)


def _concatenate(dim: int, count: int, parts: Iterator[Tensor], result: Tensor) -> None:
    for index, part in enumerate(parts):
        _share(result, dim, index, count).copy_(part)


def _share(tensor: Tensor, dim: int, index: int, count: int) -> Tensor:
    length = tensor.shape[dim] // count
    return tensor.narrow(dim, index * length, length)


def _resized(shape: Sequence[int], dim: int, times: int = 1, over: int = 1) -> list[int]:
    return [length * times // over if i == dim else length for i, length in enumerate(shape)]


def memory_at(address: int, length: int) -> memoryview:
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:length]


def _bytes_of(tensor: Tensor) -> memoryview:
    """Valid while the tensor lives, which must be contiguous and on the host."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


class Collective(NamedTuple):
    """One rank's call, checked. It holds none of the tensors."""

    link: Link
    group: list[int]
    call: Call
    shapes: list[list[int]]  # of the results, one for each input
    combine: Combine

    def run(self, inputs: Tensors, results: Tensors, by: Sequence[str] = ()) -> None:
        """Wait for the group, and fill the results. All tensors are contiguous, on the host."""
        with self.link.meet(self.call._replace(runs=by), [*map(_bytes_of, inputs)]) as others:
            for own, result in zip(inputs, results, strict=True):
                self.combine(self._parts(own, others), result)

    def _parts(self, own: Tensor, others: dict[int, io.BufferedIOBase]) -> Iterator[Tensor]:
        other = torch.empty_like(own)  # one for all, so that memory does not grow with the group
        buffer = _bytes_of(other)
        for rank in self.group:
            if rank in others and others[rank].readinto(buffer) != len(buffer):
                raise CollectiveError(f"Rank {rank} sent less data than its tensors have.")
            yield other if rank in others else own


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


class Operations:
    """Each kind of collective, for the ranks of this process. Results are on the device."""

    def __init__(
        self, links: Sequence[Link], submit: Callable[[Collective, Tensors], Tensors]
    ) -> None:
        """``submit`` runs a collective, or puts it into the graph."""
        self._links = links
        self._submit = submit

    def all_reduce(self, kind: str, tensors: Tensors, scale: float, groups: Groups) -> Tensors:
        link, group = self._place("all_reduce", tensors, groups)
        _check_reduction(kind, tensors)
        call = _call(link, group, "all_reduce", tensors, reduce=kind, scale=float(scale))
        shapes = [list(tensor.shape) for tensor in tensors]
        combine = functools.partial(_reduce, kind, scale)
        return self._submit(Collective(link, group, call, shapes, combine), tensors)

    def all_gather(self, tensors: Tensors, dim: int, count: int, groups: Groups) -> Tensors:
        link, group = self._place("all_gather", tensors, groups, count)
        _check_dimension("all_gather", tensors, dim)
        call = _call(link, group, "all_gather", tensors, dim=dim)
        shapes = [_resized(tensor.shape, dim, times=count) for tensor in tensors]
        combine = functools.partial(_concatenate, dim, count)
        return self._submit(Collective(link, group, call, shapes, combine), tensors)

    def reduce_scatter(
        self, kind: str, tensors: Tensors, scale: float, dim: int, count: int, groups: Groups
    ) -> Tensors:
        name = "reduce_scatter"
        link, group = self._place(name, tensors, groups, count)
        _check_reduction(kind, tensors)
        _check_dimension(name, tensors, dim, count)
        call = _call(link, group, name, tensors, reduce=kind, scale=float(scale), dim=dim)
        shapes = [_resized(tensor.shape, dim, over=count) for tensor in tensors]
        index = group.index(link.rank)

        def combine(parts: Iterator[Tensor], result: Tensor) -> None:
            _reduce(kind, scale, (_share(part, dim, index, count) for part in parts), result)

        return self._submit(Collective(link, group, call, shapes, combine), tensors)

    def all_to_all(
        self, tensor: Tensor, split: int, concat: int, count: int, groups: Groups
    ) -> Tensor:
        link, group = self._place("all_to_all", [tensor], groups, count)
        _check_dimension("all_to_all", [tensor], split, count)
        _check_dimension("all_to_all", [tensor], concat)
        call = _call(link, group, "all_to_all", [tensor], split=split, concat=concat)
        shape = _resized(_resized(tensor.shape, split, over=count), concat, times=count)
        index = group.index(link.rank)

        def combine(parts: Iterator[Tensor], result: Tensor) -> None:
            _concatenate(concat, count, (_share(p, split, index, count) for p in parts), result)

        return self._submit(Collective(link, group, call, [shape], combine), [tensor])[0]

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
        call = _call(link, group, name, [tensor], pairs=edges)

        def combine(parts: Iterator[Tensor], result: Tensor) -> None:
            result.zero_()
            for source, part in zip(group, parts, strict=True):
                if (source, link.rank) in edges:
                    result.copy_(part)

        shapes = [list(tensor.shape)]
        return self._submit(Collective(link, group, call, shapes, combine), [tensor])[0]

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


def _call(link: Link, group: list[int], name: str, tensors: Tensors, **terms: object) -> Call:
    if group != sorted(group):
        terms["group"] = group
    words = [*map(_describe, tensors), *(f"{key}={value}" for key, value in terms.items())]
    return Call(link.rank, tuple(sorted(group)), f"{name}({', '.join(words)})", call_site())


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
