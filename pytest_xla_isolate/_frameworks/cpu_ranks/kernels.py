"""A rank's process: the functional collectives, which `xm.all_reduce` and torch.compile use."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .arithmetic import Tensor
from .compiling import untraced
from .errors import CollectiveError
from .operations import Operations, require_device

__tracebackhide__ = True


# A library's kernels are withdrawn when it is collected.
_libraries: list[Any] = []


def register_kernels(run: Operations, size: int) -> None:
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
            library.impl(kernel.__name__, untraced(kernel), "XLA")
        library.impl("all_reduce", untraced(all_reduce_on_host), "CPU")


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
