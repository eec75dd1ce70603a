"""A CPU rank's process: what each collective takes, and how a rank works out its result.

torch_xla's own CPU ranks are threads whose collectives never meet. Here a rank has the real
runtime to itself. The ranks swap their inputs, and each computes its own result, by XLA's rules.
Arguments that XLA's compiler would refuse are refused at the call, before any rank waits.
"""

import ctypes
import functools
import io
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch_xla

from .._errors import CollectiveError
from .._frameworks.user_lines import call_site
from . import numeric_token
from .exchange import Link
from .matching import Call
from .numeric_token import Token

Tensor = Any
Tensors = Sequence[Tensor]
Groups = Sequence[Sequence[int]]
# Fills a result from each member's input, in the group's order. One is valid until the next.
Combine = Callable[[Iterator[Tensor], Tensor], None]

__tracebackhide__ = True

_ANY_LENGTH = ctypes.c_char * (1 << 48)  # a type for each length is slow to make
# These trace a function once, into a computation that may run many times.
_TRACERS = ("fori_loop", "scan", "gradient_accumulation", "assume_pure")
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
    """Reduce the parts into ``result``, in the group's order, so all ranks get the same bits."""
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
    """Return a view of a contiguous CPU tensor's memory, valid while the tensor lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


class Form(NamedTuple):
    """Which of torch_xla's operations a collective stands for. Each compiles to its own graph."""

    pin_layout: bool = True
    is_coalesced: bool = False
    has_token: bool = True


class Collective(NamedTuple):
    """One rank's call, checked. It holds none of the tensors."""

    link: Link
    group: list[int]
    call: Call
    shapes: list[list[int]]  # of the results, one for each input
    combine: Combine
    constants: str  # the arguments that torch_xla's own collective compiles into its graph
    token_before: Token
    token_after: Token
    tracer: str | None  # such as "scan", if it is in the function that one traces

    def run(self, inputs: Tensors, results: Tensors, by: Sequence[str] = ()) -> None:
        """Wait for the group, and fill the results. All tensors are contiguous, on the host."""
        is_nan, reduces_token = self.token_before.is_nan(), self.call.name == "all_reduce"
        if is_nan and not reduces_token:
            inputs = numeric_token.with_nan_added(inputs)
        data = [memoryview(bytes([is_nan])), *map(_bytes_of, inputs)]
        with self.link.meet(self.call._replace(runs=by), data) as others:
            tokens = [is_nan, *(file.read(1) == b"\1" for file in others.values())]
            for own, result in zip(inputs, results, strict=True):
                self.combine(self._parts(own, others), result)
        if not results:  # the ranks have only compared a repeat
            return
        if reduces_token:
            self.token_after.settle(any(tokens) and all(map(numeric_token.can_be_nan, inputs)))
        else:
            self.token_after.settle(is_nan or numeric_token.makes_nan(results[0]))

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
        self._tokens = [Token() for _ in links]
        # The step's all_reduces, as a line for each value of pin_layout.
        self._layouts: list[dict[bool, str]] = [{} for _ in links]

    def reset_token(self, device: int) -> None:
        self._tokens[device], self._layouts[device] = Token(), {}

    def all_reduce(
        self, kind: str, tensors: Tensors, scale: float, groups: Groups, form: Form
    ) -> Tensors:
        link, group = self._place("all_reduce", tensors, groups)
        _check_reduction(kind, tensors)
        call = _call(link, group, "all_reduce", tensors, reduce=kind, scale=float(scale))
        shapes = [list(tensor.shape) for tensor in tensors]
        self._check_layout(tensors[0].device.index, bool(form.pin_layout), call.where)
        combine = functools.partial(_reduce, kind, scale)
        return self._start(tensors, group, call, shapes, combine, groups, form)

    def all_gather(
        self, tensors: Tensors, dim: int, count: int, groups: Groups, form: Form
    ) -> Tensors:
        link, group = self._place("all_gather", tensors, groups, count)
        _check_dimension("all_gather", tensors, dim)
        call = _call(link, group, "all_gather", tensors, dim=dim)
        shapes = [_resized(tensor.shape, dim, times=count) for tensor in tensors]
        combine = functools.partial(_concatenate, dim, count)
        return self._start(tensors, group, call, shapes, combine, groups, form)

    def reduce_scatter(
        self,
        kind: str,
        tensors: Tensors,
        scale: float,
        dim: int,
        count: int,
        groups: Groups,
        form: Form,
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

        return self._start(tensors, group, call, shapes, combine, groups, form)

    def all_to_all(
        self, tensor: Tensor, split: int, concat: int, count: int, groups: Groups, form: Form
    ) -> Tensor:
        link, group = self._place("all_to_all", [tensor], groups, count)
        _check_dimension("all_to_all", [tensor], split, count)
        _check_dimension("all_to_all", [tensor], concat)
        call = _call(link, group, "all_to_all", [tensor], split=split, concat=concat)
        shape = _resized(_resized(tensor.shape, split, over=count), concat, times=count)
        index = group.index(link.rank)

        def combine(parts: Iterator[Tensor], result: Tensor) -> None:
            _concatenate(concat, count, (_share(p, split, index, count) for p in parts), result)

        return self._start([tensor], group, call, [shape], combine, groups, form)[0]

    def collective_permute(self, tensor: Tensor, pairs: Groups) -> Tensor:
        name = "collective_permute"
        link, _ = self._place(name, [tensor], [])
        edges = sorted((int(source), int(target)) for source, target in pairs)
        _check_ranks(name, "sources", [source for source, _ in edges], link.size)
        _check_ranks(name, "targets", [target for _, target in edges], link.size)
        # Only ranks that the pairs name meet: dist.send and dist.recv are a permute of one pair.
        named = {rank for edge in edges for rank in edge}
        group = sorted(named) if link.rank in named else [link.rank]
        call = _call(link, group, name, [tensor], pairs=edges)

        def combine(parts: Iterator[Tensor], result: Tensor) -> None:
            result.zero_()
            for source, part in zip(group, parts, strict=True):
                if (source, link.rank) in edges:
                    result.copy_(part)

        return self._start([tensor], group, call, [list(tensor.shape)], combine, pairs, Form())[0]

    def _check_layout(self, device: int, is_pinned: bool, where: str) -> None:
        """Refuse a step whose all_reduces differ in ``pin_layout``.

        The token keeps all collectives of a step in one graph, even those that were read.
        """
        if torch_xla._XLAC._get_use_eager_mode():
            return
        if other := self._layouts[device].get(not is_pinned):
            raise CollectiveError(
                "XLA does not compile a graph that mixes all_reduces with and without pin_layout."
                f"\n  pin_layout={not is_pinned} at {other}\n  pin_layout={is_pinned} at {where}\n"
                "torch.distributed passes False, and xm's default is True. Pass the same to both, "
                "or call torch_xla.sync() between them."
            )
        self._layouts[device][is_pinned] = where

    def _start(
        self,
        tensors: Tensors,
        group: list[int],
        call: Call,
        shapes: list[list[int]],
        combine: Combine,
        groups_or_pairs: Groups,
        form: Form,
    ) -> Tensors:
        device = tensors[0].device.index
        if (tracer := _tracer()) == "fori_loop":
            raise CollectiveError(
                f"{call.name} was called inside while_loop or fori_loop. torch_xla cannot pass a "
                "collective's token into such a loop. Move the collective out, or loop in Python."
                f"\n    at {call.where}"
            )
        before, after = Token(), Token()
        if form.has_token and not numeric_token.is_disabled():
            before = self._tokens[device]
            after = self._tokens[device] = Token(before)
        constants = repr((call.what, [[*map(int, ranks)] for ranks in groups_or_pairs], form))
        link = self._links[device]
        terms = call, shapes, combine, constants, before, after, tracer
        return self._submit(Collective(link, group, *terms), tensors)

    def _place(
        self, name: str, tensors: Tensors, groups: Groups, count: int | None = None
    ) -> tuple[Link, list[int]]:
        """Check the tensors and groups, and return the calling rank's link and group."""
        require_device(name, tensors)
        if len(devices := {tensor.device.index for tensor in tensors}) != 1:
            raise CollectiveError(f"{name} takes tensors of one device, not of {len(devices)}.")
        # By tensor, not by thread: a backward pass runs in a thread of autograd's.
        link = self._links[devices.pop()]
        lists = [[int(rank) for rank in group] for group in groups] or [list(range(link.size))]
        named = [rank for group in lists for rank in group]
        _check_ranks(name, "groups", named, link.size)
        if missing := sorted(set(range(link.size)) - set(named)):
            raise CollectiveError(
                f"{name}: the groups {lists} leave out ranks {missing}. XLA compiles only groups "
                "that name every rank, so give the others a group too. With dist.new_group, list "
                "them all in pg_options={'xla_pg_options': {'mesh': GROUPS}}."
            )
        if not all(lists):
            raise CollectiveError(f"{name}: one of the groups {lists} is empty, which XLA refuses.")
        if count is not None and any(len(group) != count for group in lists):
            raise CollectiveError(f"{name}: {count} shards do not fit the groups {lists}.")
        return link, next(group for group in lists if link.rank in group)


def _tracer() -> str | None:
    """Which of the _TRACERS is calling, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package, _, module = str(frame.f_globals.get("__name__")).rpartition(".")
        if package == "torch_xla.experimental" and module in _TRACERS:
            return module
    return None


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
