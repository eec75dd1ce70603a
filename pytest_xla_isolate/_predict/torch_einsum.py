"""A test's process: torch_xla's ``einsum``, from rounded inputs.

It is the one product that torch_xla differentiates by itself, and its backward pass does not go
through torch's dispatcher. So it needs a backward pass of ours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import products
from . import torch_rounding as rounding

__tracebackhide__ = True

_Key = torch._C.DispatchKey
_keys_of, _is_transformed = torch._C._dispatch_keys, torch._C._are_functorch_transforms_active
_run_at = torch.ops.aten.einsum.default._op_dk
# torch_xla 2.6 has its kernel only where ours replaces it. torch's own gives the same numbers.
_HAS_ITS_OWN = torch._C._dispatch_has_kernel_for_dispatch_key("aten::einsum", "XLA")


def native(equation: str, factors: Sequence[Any], **kwargs: Any) -> Any:
    key = _Key.XLA if _HAS_ITS_OWN else _Key.CompositeImplicitAutograd
    return _run_at(key, equation, factors, **kwargs)


def is_one_product(equation: str, factors: Sequence[Any]) -> bool:
    """Whether torch_xla lowers this einsum whole (``EquationIsValid``), or torch splits it up."""
    terms = _terms(equation)
    if len(factors) != 2 or len(terms) != 3 or "->" not in equation or _is_transformed():
        return False
    if not all(factor.is_xla and not _keys_of(factor).has(_Key.Python) for factor in factors):
        return False  # such as the fake tensors with which torch.compile traces
    return all(sum(label in term for term in terms) > 1 for label in "".join(terms))


def rounds(equation: str, factors: Sequence[Any]) -> bool:
    *inputs, output = _terms(equation)
    left, right = (_sizes(term, factor.shape) for term, factor in zip(inputs, factors, strict=True))
    rows = [size for label, size in left.items() if label not in right]
    columns = [size for label, size in right.items() if label not in left]
    contracted = [size for label, size in left.items() if label in right and label[0] not in output]
    return products.rounds_a_matrix_product(rows, contracted, columns)


class Rounded(torch.autograd.Function):  # type: ignore[misc]
    """An einsum from rounded inputs. ``note`` is told of each product of the backward pass."""

    @staticmethod
    def forward(context: Any, equation: str, note: Callable[..., object], *factors: Any) -> Any:
        context.equation, context.note = equation, note
        context.save_for_backward(*factors)
        return _multiply([(equation, factors)])[0]

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        left, right, output = _terms(context.equation)
        first, second = context.saved_tensors
        both = [
            (f"{output},{right}->{left}", (gradient, second)),
            (f"{left},{output}->{right}", (first, gradient)),
        ]
        for product in both:
            context.note(*product)
        return None, None, *_multiply(both)


def _multiply(wanted: Sequence[tuple[str, Sequence[Any]]]) -> Sequence[Any]:
    return rounding.as_one_operation(
        lambda: [
            native(equation, [rounding.to_bfloat16(factor) for factor in factors])
            for equation, factors in wanted
        ]
    )


def _terms(equation: str) -> list[str]:
    return "".join(equation.split()).replace("->", ",").split(",")


def _sizes(term: str, shape: Sequence[int]) -> dict[str, int]:
    """Map each label to its size. An ellipsis's axes are numbered from the right, to broadcast."""
    before, _, after = term.partition("...")
    unnamed = [f".{n}" for n in reversed(range(len(shape) - len(before) - len(after)))]
    return dict(zip([*before, *unnamed, *after], shape, strict=False))
