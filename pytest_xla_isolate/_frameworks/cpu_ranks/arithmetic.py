"""A rank's process: what the collectives compute, on host tensors, by XLA's rules."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from .errors import CollectiveError

Tensor = Any

_REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def check_reduction(kind: str, tensors: Sequence[Tensor]) -> None:
    if kind not in _REDUCTIONS:
        raise CollectiveError(f"XLA has no reduction {kind!r}. Use one of {list(_REDUCTIONS)}.")
    for tensor in tensors:
        if kind in ("and", "or") and (tensor.is_floating_point() or tensor.is_complex()):
            raise CollectiveError(f"The reduction {kind!r} cannot take {tensor.dtype}.")


def combine(kind: str, parts: Sequence[Tensor], scale: float) -> Tensor:
    """Always in the group's order, so that every rank gets the same bits."""
    dtype = parts[0].dtype
    # torch has next to no arithmetic for these.
    wide = torch.int64 if dtype in (torch.uint16, torch.uint32) else dtype
    total = reduce(_REDUCTIONS[kind], (part.to(wide) for part in parts))
    if scale != 1:
        # torch_xla rounds the scale to float32 and then to the tensor's type: 0.5 is 0 for ints.
        total = total * torch.tensor(scale, dtype=torch.float32, device="cpu").to(wide)
    return total.to(dtype)


def share(tensor: Tensor, dim: int, index: int, count: int) -> Tensor:
    length = tensor.shape[dim] // count
    return tensor.narrow(dim, index * length, length)


def pack(tensors: Sequence[Tensor]) -> bytes:
    flat = (t.new_empty(t.numel()).copy_(t.reshape(-1)) for t in tensors if t.numel())
    return b"".join(tensor.view(torch.uint8).numpy().data for tensor in flat)


def unpack(data: bytes, like: Sequence[Tensor]) -> list[Tensor]:
    tensors = [tensor.new_empty(tensor.shape) for tensor in like]
    rest = memoryview(data)
    for tensor in tensors:
        if length := tensor.nbytes:
            tensor.view(-1).view(torch.uint8).numpy().data[:] = rest[:length]
            rest = rest[length:]
    return tensors
