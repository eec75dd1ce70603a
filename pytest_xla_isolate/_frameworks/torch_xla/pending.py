"""A test's process: describes the work that is traced and has not run, without running it.

A sync would end the graph, run collectives and step closures, and move the device's seed. So the
program under a budget would not be the user's.
"""

import contextlib
import gc
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch_xla import _XLAC

_OURS = "_xla_isolate_own"
_COLLECTIVE = re.compile(
    r"xla::(cross_replica_sum|all_gather|reduce_scatter|all_to_all|collective_permute|send|recv)\("
    r"|pred\[\]\) xla::custom_call\("  # a CPU rank's, whose last result is a token
)


def leave_out(tensor: Any) -> None:
    """Mark a pending tensor as the plugin's own, which no sync will compute."""
    setattr(tensor, _OURS, True)


def describe() -> str:
    """Return a text that is equal for equal pending graphs, and empty if nothing is pending."""
    count = None
    with contextlib.suppress(RuntimeError):  # of a view, without functionalization
        count = sum(_XLAC._check_device_tensor_need_materialization(""))
    if count == 0:
        return ""
    # torch_xla does not hand out its live tensors. Those that only C++ holds are just counted.
    found = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        ours = _pending([tensor for tensor in found if _OURS in vars(tensor)])
        tensors = _pending([*found, *_gradients(found)])
    count = (len(tensors) if count is None else count) - len(ours)
    roots: dict[str, list[Any]] = {}
    for number in sorted(tensors.keys() - ours.keys()):
        roots.setdefault(str(tensors[number].device), []).append(tensors[number])
    # Not a graph's text, which leaves out constants and the bounds of slices.
    hashes = {device: _XLAC._get_graph_hash(own).hex() for device, own in roots.items()}
    return f"{count} {hashes}" if count else ""


def could_wait_for_ranks(function: object) -> bool:
    """Whether a function holds a tensor whose read runs a collective. Globals are not searched."""
    if _XLAC._xla_get_replication_devices_count() < 2:
        return False
    seen: dict[int, Any] = {}
    left = [function]
    while left:
        if id(item := left.pop()) in seen:
            continue
        seen[id(item)] = item
        if type(item) is FunctionType:
            left += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif not issubclass(type(item), (type, ModuleType)):
            left += gc.get_referents(item)
    found = [item for item in seen.values() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        bases = [tensor._base for tensor in found if tensor._base is not None]
        roots = [*_pending([*found, *bases, *_gradients(found)]).values()]
    return bool(roots and _COLLECTIVE.search(_XLAC._get_xla_tensors_text(roots)))


def _gradients(tensors: list[Any]) -> Iterator[Any]:
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # of a view whose base has changed under no_grad
            if tensor.is_leaf and tensor.grad is not None:
                yield tensor.grad


def _pending(tensors: list[Any]) -> dict[int, Any]:
    """Return the tensors that are not computed yet, by id. A sync takes them in that order."""
    pending = {}
    for tensor in tensors:
        if tensor.is_xla:
            # Given the wrapper of a view, torch_xla would bring it up to date, which adds work.
            is_wrapper = torch._is_functional_tensor(tensor)
            inner = torch._from_functional_tensor(tensor) if is_wrapper else tensor
            with contextlib.suppress(RuntimeError):
                if _XLAC._check_tensor_need_materialization([inner])[0]:
                    pending[_XLAC._xla_get_tensor_id(inner)] = inner
    return pending
