"""A test's process: rounds torch_xla's tensors as a TPU's matrix unit does, inside their graph.

Each rounding is one node that XLA's builder has made. torch's own operators would need several,
and for complex numbers a fallback to the host, which a budget would count.
"""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_xla import _XLAC
from torch_xla.core import xla_builder

from .._frameworks.torch_xla.kernels import untraced

__tracebackhide__ = True

_NODE = "xla::tpu_precision"
_BFLOAT16_BITS = -(1 << 16)

# Taken at the import, so that a release which lacks one is refused.
_add_node = _XLAC._xla_user_computation
_describe_graph = _XLAC._get_xla_tensors_text
_is_eager, _set_eager = _XLAC._get_use_eager_mode, _XLAC._set_use_eager_mode
_run_graph = _XLAC._xla_sync_multi
_shape_of = xla_builder.tensor_shape
_build, _shape, _leaf = xla_builder.create_computation, xla_builder.mkshape, xla_builder.mkleaf

_eager_switch = threading.RLock()  # eager mode is the whole process's


def setting() -> str:
    """Return the precision that ``set_mat_mul_precision`` was last given."""
    if ask := getattr(_XLAC, "_xla_get_mat_mul_precision", None):
        return str(ask())
    # Older releases only show it in the products that they build.
    product = _build("setting", lambda x: x @ x, [_shape("f32", (2, 2))])
    found = re.search(r"operand_precision=\{(\w+)", xla_builder.get_computation_hlo(product))
    return found[1] if found else "default"


def applies_to(tensor: Any) -> bool:
    return _stored_as(tensor.dtype) in ("f32", "c64")


def to_bfloat16(tensor: Any) -> Any:
    """Round a tensor for one pass. It keeps its dtype, so that sums are in float32."""
    return _apply(_nearest, tensor)


def to_two_parts(tensor: Any) -> Any:
    """Return the sum of the two bfloat16 numbers into which three passes split an input."""
    return _apply(_both_parts, tensor)


def to_low_part(tensor: Any) -> Any:
    return _apply(_low_part, tensor)


def has_rounded(tensors: Sequence[Any]) -> bool:
    """Whether the pending graph of these tensors rounds anything."""
    return _NODE in _describe_graph(tensors)


def as_one_operation(compute: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """In eager mode, runs one graph for all that ``compute`` does, as for the operator itself."""
    with _eager_switch:
        if not _is_eager():
            return compute()
        _set_eager(False)
        try:
            results = compute()
        finally:
            _set_eager(True)
    _run_graph(results, [], False, False)
    return results


def hide_the_eager_switch() -> None:
    """Have other threads wait to read or set eager mode while ``as_one_operation`` has it off."""

    def in_turn(native: Callable[..., Any], *args: Any) -> Any:
        with _eager_switch:
            return native(*args)

    _XLAC._get_use_eager_mode = untraced(functools.partial(in_turn, _is_eager))
    _XLAC._set_use_eager_mode = untraced(functools.partial(in_turn, _set_eager))


def _apply(rounding: Callable[[Any], Any], tensor: Any) -> Any:
    if not applies_to(tensor):
        return tensor
    computation = _computation(rounding, _stored_as(tensor.dtype), tuple(tensor.shape))
    return _add_node(_NODE, [tensor], computation)[0]


@functools.cache
def _stored_as(dtype: Any) -> str:
    """Return XLA's name for a dtype on the device. XLA_USE_BF16 stores float32 as bfloat16."""
    return str(_shape_of(torch.empty(1, dtype=dtype, device="cpu")).dtype)


@functools.cache
def _computation(rounding: Callable[[Any], Any], kind: str, sizes: tuple[int, ...]) -> Any:
    def both_axes(z: Any) -> Any:
        real, imaginary = (rounding(part).cast("c64") for part in (z.real(), z.imag()))
        return real + imaginary * _constant(z, 1j, torch.complex64)

    return _build("tpu_precision", rounding if kind == "f32" else both_axes, [_shape(kind, sizes)])


def _nearest(x: Any) -> Any:
    return x.cast("bf16").cast("f32")


def _high_part(x: Any) -> Any:
    """Cut off the low bits. Rounding would give less error than torch_xla's TPU test demands."""
    return (x.bitcast("s32") & _constant(x, _BFLOAT16_BITS, torch.int32)).bitcast("f32")


def _low_part(x: Any) -> Any:
    rest = _nearest(x - _high_part(x))
    return (rest == rest).select(rest, _constant(x, 0, torch.float32))  # infinity has none


def _both_parts(x: Any) -> Any:
    return _high_part(x) + _low_part(x)


def _constant(like: Any, value: complex, dtype: Any) -> Any:
    scalar = torch.tensor(value, dtype=dtype, device="cpu")
    return _leaf("Constant", like.builder(), value=scalar).broadcast(like.shape().sizes)
