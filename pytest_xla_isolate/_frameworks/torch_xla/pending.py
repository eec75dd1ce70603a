"""A process with a budget: describes the work that is traced and has not run, without running it.

A sync would end the graph, run collectives and step closures, and move the device's seed. So the
program under a budget would not be the user's.
"""

import contextlib
import gc
from typing import Any

import torch
from torch_xla import _XLAC

_OURS = "_xla_isolate_own"


def leave_out(tensor: Any) -> None:
    """Mark a pending tensor as the plugin's own, which no sync will compute."""
    setattr(tensor, _OURS, True)


def describe() -> str:
    """Equal for equal graphs, and empty if nothing is pending."""
    count = None
    with contextlib.suppress(RuntimeError):  # of a view, without functionalization
        count = sum(_XLAC._check_device_tensor_need_materialization(""))
    if count == 0:
        return ""
    # torch_xla does not hand out its live tensors. Those that only C++ holds are just counted.
    found = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        ours = _pending([tensor for tensor in found if _OURS in vars(tensor)])
        gradients = [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]
        tensors = _pending(found + gradients)
    count = (len(tensors) if count is None else count) - len(ours)
    roots = [tensors[number] for number in sorted(tensors.keys() - ours.keys())]
    return f"{count}\n{_XLAC._get_xla_tensors_text(roots)}" if count else ""


def _pending(tensors: list[Any]) -> dict[int, Any]:
    """By their ids, which is the order in which a sync takes them."""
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
