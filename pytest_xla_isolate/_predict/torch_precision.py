"""A test's process: has torch_xla's CPU backend multiply as a TPU does.

Whatever a user calls, torch reduces it to a few operators that torch_xla lowers to XLA's products.
We intercept those at ``BackendSelect``, the last key in torch's dispatcher before a
backend's own kernel. That is below autograd, so a backward pass rounds the inputs of its own
products, and nothing differentiates the rounding. Unlike a dispatch mode, a kernel serves every
thread, and torch.compile does not see it.

The rules follow torch_xla's ``csrc``:

- ``set_mat_mul_precision`` reaches matrix products (``xla_lower_util.cpp``) and plain convolutions
  (``convolution.cpp``).
- It does not reach ``einsum`` (``reduction.cpp``), ``_xla_dot_general`` (``dot_general.cpp``), or
  transposed convolutions and the gradients of convolutions (``convolution_helper.cpp``).
- ``addbmm``, ``addmv``, and ``addmm`` with a factor fall back to the host, which rounds nothing
  (``aten_xla_type.cpp``).
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_xla import _XLAC

from .._frameworks.torch_xla.kernels import add_kernel, untraced
from .._frameworks.user_lines import user_line
from . import products, torch_einsum
from . import torch_rounding as rounding
from .prediction import Prediction

__tracebackhide__ = True

_XLA = torch._C.DispatchKey.XLA
_BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# Each with the position of its first factor. Those that write to a tensor reach a backend only
# under XLA_DISABLE_FUNCTIONALIZATION.
_MATRIX_PRODUCTS = {
    **dict.fromkeys(("mm", "mm.out", "bmm", "bmm.out", "mv", "mv.out", "dot", "dot.out"), 0),
    **dict.fromkeys(("addmm", "addmm.out", "addmm_", "baddbmm", "baddbmm.out", "baddbmm_"), 1),
}
_FIXED = "fixed"  # "default", whatever the setting
_NOTES = {"default": "", "high": '  (at "high")', _FIXED: "  (*)"}
_MOST_LINES = 10

_Operator = Callable[..., Any]


class TorchPrecision(Prediction):
    """Rounds the inputs of torch_xla's products as a TPU does, and remembers their lines."""

    title = "TPU precision"

    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[tuple[str, str], None] = {}  # with their precision, in order
        self._rounding_graphs: set[bytes] = set()  # torch.compile's, which outlive a test
        self._counting = threading.Lock()
        rounding.setting()
        rounding.hide_the_eager_switch()
        for name, first in _MATRIX_PRODUCTS.items():
            _intercept(name, functools.partial(self._matrix_product, name, first))
        _intercept("convolution_overrideable", self._convolution)
        _intercept("convolution_backward_overrideable", self._convolution_backward)
        _intercept("einsum", self._einsum_without_autograd)
        add_kernel("aten", "einsum", self._einsum, "AutogradXLA")
        for name, wrapper in (
            ("_xla_dot_general", self._dot_general),
            ("_get_graph_hash", self._hash_a_compiled_graph),
            ("_run_cached_graph", self._run_a_compiled_graph),
        ):
            setattr(_XLAC, name, untraced(functools.partial(wrapper, getattr(_XLAC, name))))

    def begin_test(self) -> None:
        self._lines.clear()

    def explain(self, error: BaseException | None) -> str | None:
        if not (lines := list(self._lines)):
            return None
        text = ["As on a TPU, the float32 inputs of these products were rounded to bfloat16:"]
        text += [f"  {line}{_NOTES[precision]}" for line, precision in lines[:_MOST_LINES]]
        if len(lines) > _MOST_LINES:
            text.append(f"  and {len(lines) - _MOST_LINES} more")
        setter = (
            "torch_xla.backends.set_mat_mul_precision"
            if hasattr(_XLAC, "_xla_get_mat_mul_precision")
            else "torch_xla._XLAC._xla_set_mat_mul_precision"
        )
        text.append("If that is why the test fails, widen its tolerance.")
        if any(precision != _FIXED for _, precision in lines):
            text.append(f'For float32, first call {setter}("highest").')
        if any(precision == _FIXED for _, precision in lines[:_MOST_LINES]):
            text.append(
                "(*) set_mat_mul_precision does not reach einsum, transposed convolutions or the"
                " gradients\nof convolutions. It does reach matmul, which can replace an einsum."
            )
        return "\n".join(text)

    def _choose(self, noun: str, factors: Sequence[Any], rounds: bool, precision: str) -> str:
        """Counts a product, and gives its precision: "highest" if it is to be left alone."""
        types = {factor.dtype for factor in factors}
        counts = self.checked
        if types & {torch.float16, torch.float64, torch.complex128}:
            counts, noun = self.unchecked, f"{noun} in float16 or float64"
        elif not all(type(size) is int for factor in factors for size in factor.shape):
            counts, noun = self.unchecked, f"{noun} of dynamic shapes"
        with self._counting:
            counts[noun] += 1
        if counts is self.unchecked or not rounds or not any(map(rounding.applies_to, factors)):
            return "highest"
        if precision != "highest":
            self._lines[_call_site(), precision] = None
        return precision

    def _matrix_product(self, name: str, first: int, run: _Operator, *args: Any, **kw: Any) -> Any:
        if name.startswith("addmm") and (kw.get("alpha", 1), kw.get("beta", 1)) != (1, 1):
            return run(*args, **kw)
        left, right = factors = args[first : first + 2]
        columns = right.shape[-1:] if right.dim() > 1 else ()
        rounds = products.rounds_a_matrix_product(left.shape[-2:-1], left.shape[-1:], columns)
        precision = self._choose("matrix products", factors, rounds, rounding.setting())
        return _multiply(run, args, kw, first, precision)

    def _convolution(self, run: _Operator, *args: Any) -> Any:
        _, weight, _, _, _, _, transposed, _, groups = args
        features = weight.shape[0] // groups if transposed else weight.shape[1]
        rounds = products.rounds_a_convolution(features, weight.shape[2:])
        wanted = _FIXED if transposed else rounding.setting()
        return _multiply(run, args, {}, 0, self._choose("convolutions", args[:2], rounds, wanted))

    def _convolution_backward(self, run: _Operator, *args: Any) -> Any:
        gradient, images, weight, *options, needed = args
        transposed, groups = options[3], options[5]
        features = weight.shape[1] if transposed else weight.shape[0] // groups
        summed = (images if transposed else gradient).shape
        choose = functools.partial(self._choose, "convolutions", args[:3])
        of_images = choose(
            products.rounds_a_convolution(features, weight.shape[2:]),
            rounding.setting() if transposed else _FIXED,  # which is a plain convolution
        )
        of_weight = choose(products.rounds_a_convolution(summed[0], summed[2:]), _FIXED)
        if of_images == of_weight == "highest":
            return run(*args)

        @functools.cache
        def gradients(precision: str) -> Sequence[Any]:
            def convolve(*factors: Any) -> Any:
                return run(*factors, *options, [True] * 3)[:2]

            return _passes(convolve, convolve, args[:3], precision)

        def compute() -> Sequence[Any]:
            of_bias = gradient.sum([0, *range(2, gradient.dim())])  # no product, so not rounded
            return gradients(of_images)[0], gradients(of_weight)[1], of_bias

        results = rounding.as_one_operation(compute)
        return tuple(found if need else None for found, need in zip(results, needed, strict=True))

    def _rounds_einsum(self, equation: str, factors: Sequence[Any]) -> bool:
        if not torch_einsum.is_one_product(equation, factors):
            return False  # if it multiplies at all, it comes back as bmm
        rounds = torch_einsum.rounds(equation, factors)
        return self._choose("matrix products", factors, rounds, _FIXED) == _FIXED

    def _einsum(self, equation: str, factors: Sequence[Any], **kwargs: Any) -> Any:
        if self._rounds_einsum(equation, factors):
            return torch_einsum.Rounded.apply(equation, self._rounds_einsum, *factors)
        return torch_einsum.native(equation, factors, **kwargs)

    def _einsum_without_autograd(
        self, run: _Operator, equation: str, factors: Sequence[Any], **kwargs: Any
    ) -> Any:
        if self._rounds_einsum(equation, factors):
            return _multiply(lambda *both: run(equation, both), factors, {}, 0, _FIXED)
        return run(equation, factors, **kwargs)

    def _dot_general(
        self, run: _Operator, lhs: Any, rhs: Any, dimension_numbers: Any, *args: Any, **kwargs: Any
    ) -> Any:
        contracting, batch = dimension_numbers
        rounds = products.rounds_a_dot(lhs.shape, rhs.shape, contracting, batch or ((), ()))
        precision = self._choose("matrix products", (lhs, rhs), rounds, _FIXED)
        return _multiply(run, (lhs, rhs, dimension_numbers, *args), kwargs, 0, precision)

    def _hash_a_compiled_graph(self, get_hash: _Operator, outputs: Sequence[Any]) -> Any:
        found = get_hash(outputs)
        if rounding.has_rounded(outputs):
            self._rounding_graphs.add(found)
        return found

    def _run_a_compiled_graph(self, run: _Operator, graph: bytes, *args: Any) -> Any:
        if graph in self._rounding_graphs:
            line = _call_site()
            if not any((line, precision) in self._lines for precision in _NOTES):
                self._lines[line, "default"] = None
            with self._counting:
                self.checked["runs of compiled graphs"] += 1
        return run(graph, *args)


def _intercept(name: str, model: _Operator) -> None:
    """Send an operator's calls on the device to ``model``, which gets the real kernel first."""
    packet, _, overload = name.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, packet), overload or "default").redispatch

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys & _BACKENDS
        if keys.highestPriorityTypeId() != _XLA:
            return redispatch(keys, *args, **kwargs)
        return model(functools.partial(redispatch, keys), *args, **kwargs)

    add_kernel("aten", name, kernel, "BackendSelect", with_keyset=True)


def _multiply(
    run: _Operator, args: Sequence[Any], kwargs: dict[str, Any], first: int, precision: str
) -> Any:
    """Runs an operator whose two factors start at ``args[first]``."""
    before, factors, after = args[:first], args[first : first + 2], args[first + 2 :]
    if precision == "highest" or not all(factor.is_xla for factor in factors):
        return run(*args, **kwargs)

    def whole(*factors: Any) -> Sequence[Any]:
        return [run(*before, *factors, *after, **kwargs)]

    def without_bias(*factors: Any) -> Sequence[Any]:
        options = {name: _zeroed(value) for name, value in kwargs.items()}
        return [run(*map(_zeroed, before), *factors, *map(_zeroed, after), **options)]

    return rounding.as_one_operation(lambda: _passes(whole, without_bias, factors, precision))[0]


def _passes(
    whole: _Operator, without_bias: _Operator, factors: Sequence[Any], precision: str
) -> Sequence[Any]:
    if precision != "high":
        inputs = factors if precision == "highest" else map(rounding.to_bfloat16, factors)
        return list(whole(*inputs))
    # Three passes are the whole product but for that of the two low parts.
    results = whole(*map(rounding.to_two_parts, factors))
    if not all(map(rounding.applies_to, factors)):
        return list(results)
    left_out = without_bias(*map(rounding.to_low_part, factors))
    return [result.sub_(part) for result, part in zip(results, left_out, strict=True)]


def _zeroed(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else value


def _call_site() -> str:
    """Return the user's line. In a thread of autograd's, take that of the thread that waits."""
    if line := user_line(sys._getframe()):
        return line
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_name == "_engine_run_backward" and (line := user_line(frame)):
                return line
    return "a thread of torch's"
