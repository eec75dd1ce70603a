"""A test's process: puts Python functions into torch's dispatcher."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

__tracebackhide__ = True

# A library's kernels are withdrawn when it is collected.
_libraries: list[Any] = []
_readers: list[Callable[[Callable[[], Any]], Any]] = []


def untraced(function: Callable[..., Any]) -> Any:
    """Have torch.compile break its graph at a wrapper, as it does at the native function."""
    return torch.compiler.disable(function)


def add_kernel(
    namespace: str, name: str, kernel: Callable[..., Any], key: str, **how: bool
) -> None:
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    with _silence():
        library.impl(name, untraced(kernel), key, **how)


def read_through(reader: Callable[[Callable[[], Any]], Any]) -> None:
    """Have ``reader`` make each copy of a scalar, or of a fallback's inputs, to the host.

    The copy lets go of the GIL, which torch may hold when it reads for itself, as in ``x[n]``.
    """
    if not _readers:
        add_kernel("aten", "_to_cpu", _to_cpu, "BackendSelect")
    _readers.append(reader)


def _to_cpu(tensors: list[Any]) -> Any:
    if not any(tensor.is_xla for tensor in tensors):
        return [tensor.cpu() for tensor in tensors]
    kernel = torch.ops.aten._to_cpu.default._op_dk
    read = functools.partial(kernel, torch._C.DispatchKey.XLA, tensors)
    for reader in _readers:
        read = functools.partial(reader, read)
    return read()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Discard the warning of a replaced kernel, which C++ writes straight to stderr."""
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
