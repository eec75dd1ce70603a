"""A test's process: rewrites a StableHLO module so that its products round as on a TPU.

In StableHLO, every way of writing a product is one of three operations, whether it came from a
gradient, a ragged dot, an interpreted kernel or an exported program. ``reduce_precision`` rounds,
because the CPU's compiler drops a conversion to bfloat16 and back.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax._src.interpreters.mlir import make_ir_context, module_to_bytecode
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

from . import products

_DOT = "stablehlo.dot_general"
_CONVOLUTIONS = ("stablehlo.convolution", "stablehlo.dynamic_conv")
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
_OF_INTEREST = {_DOT, *_CONVOLUTIONS, *_CALLEES, "stablehlo.custom_call"}
_ROUNDED_TYPES = {"f32", "complex<f32>", "bf16"}
_UNKNOWN_TYPES = {"f16": "float16", "f64": "float64", "complex<f64>": "complex128"}
# How many bfloat16 numbers stand for one of an input. Three are as good as the float32.
_PARTS = {"DEFAULT": 1, "HIGH": 2, "HIGHEST": 3}
_PARTS_BY_PASSES = {1: 1, 3: 2}
_EXACT = 3
_SAMPLE = """
func.func @main(%x: tensor<2x2xcomplex<f32>>) -> tensor<2x2xcomplex<f32>> {
  %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0], precision = [HIGH, HIGH]
    : (tensor<2x2xcomplex<f32>>, tensor<2x2xcomplex<f32>>) -> tensor<2x2xcomplex<f32>>
  return %y : tensor<2x2xcomplex<f32>>
}
"""


class Rounded(NamedTuple):
    """A product whose inputs are rounded."""

    how: str
    function: str  # of the module
    location: str  # as MLIR prints it


class Survey:
    """The products of one module, and what a TPU does with each."""

    def __init__(self, module: Any) -> None:
        self.rounded: list[Rounded] = []
        self.checked: Counter[str] = Counter()
        self.unchecked: Counter[str] = Counter()
        self.calls: dict[str, list[tuple[str, str]]] = defaultdict(list)  # function and location
        found = list(_operations(module))
        for function, operation in found:
            self._add(function, operation)
        for function, operation in found if self.rounded else ():
            if attribute := _CALLEES.get(operation.name):
                callee = operation.attributes[attribute].value
                self.calls[callee].append((function, str(operation.location)))

    def _add(self, function: str, operation: Any) -> None:
        if "CustomSPMDPartitioning" in _attribute(operation, "call_target_name"):
            self.unchecked["functions with custom partitioning"] += 1
        if not _is_a_product(operation):
            return
        types = [_element_type(value) for value in operation.operands[:2]]
        if parts := _parts(operation):
            how = "bfloat16" if min(parts) == 1 else "three passes"
            if set(types) == {"bf16"} and not _attribute(operation, "algorithm"):
                how = "given as bfloat16"
            self.rounded.append(Rounded(how, function, str(operation.location)))
            self.checked["rounded products"] += 1
        elif unknown := _UNKNOWN_TYPES.get(types[0]):
            self.unchecked[f"products of {unknown}"] += 1
        else:
            self.checked["products that a TPU does not round"] += 1


def with_rounding(module: Any) -> Any:
    """Return a copy whose products round. The test may still print or export the original."""
    copy = ir.Module.parse(module_to_bytecode(module), context=module.context)
    for _, operation in list(_operations(copy)):
        if _is_a_product(operation) and (parts := _parts(operation)):
            with copy.context, operation.location, ir.InsertionPoint(operation):
                _round(operation, parts)
    return copy


def try_out() -> None:
    """Rewrite a sample, and raise if this release's MLIR bindings cannot. It starts no runtime."""
    module = ir.Module.parse(_SAMPLE, context=make_ir_context())
    if not Survey(module).rounded or "reduce_precision" not in str(with_rounding(module)):
        raise LookupError("its products were not recognized")


def _operations(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield each product and call of a module, after the name of the function that has it."""
    found = []

    def visit(operation: Any) -> Any:
        if operation.name in _OF_INTEREST:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    for function in module.body.operations:
        function.operation.walk(visit)
        yield from ((function.attributes["sym_name"].value, operation) for operation in found)
        found.clear()


def _is_a_product(operation: Any) -> bool:
    return operation.name in (_DOT, *_CONVOLUTIONS)


def _attribute(operation: Any, name: str) -> str:
    return str(operation.attributes[name]) if name in operation.attributes else ""


def _element_type(value: Any) -> str:
    return str(value.type.element_type)


def _parts(product: Any) -> list[int] | None:
    """Return how many bfloat16 numbers stand for each input, or None if nothing is rounded."""
    types = {_element_type(value) for value in product.operands[:2]}
    is_on_the_host = '_xla_compute_type = "host"' in _attribute(product, "mhlo.frontend_attributes")
    if is_on_the_host or not types <= _ROUNDED_TYPES:
        return None
    if "algorithm" in product.attributes:  # XLA keeps to it, even with a vector
        algorithm = hlo.DotAlgorithm(product.attributes["algorithm"])
        count = _PARTS_BY_PASSES.get(algorithm.num_primitive_operations)
        return [count, count] if count and str(algorithm.lhs_precision_type) == "bf16" else None
    names = re.findall("DEFAULT|HIGHEST|HIGH", _attribute(product, "precision_config"))
    parts = [_PARTS[name] for name in names] or [1, 1]
    return parts if min(parts) < _EXACT and _needs_the_matrix_unit(product) else None


def _needs_the_matrix_unit(product: Any) -> bool:
    lhs, rhs = (value.type.shape for value in product.operands[:2])
    if product.name == _DOT:
        axes = hlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
        contracting = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
        batch = axes.lhs_batching_dimensions, axes.rhs_batching_dimensions
        return products.rounds_a_dot(lhs, rhs, contracting, batch)
    axes = hlo.ConvDimensionNumbers(product.attributes["dimension_numbers"])
    window = [rhs[axis] for axis in axes.kernel_spatial_dimensions]
    return products.rounds_a_convolution(rhs[axes.kernel_input_feature_dimension], window)


def _round(product: Any, parts: list[int]) -> None:
    if "algorithm" in product.attributes:  # the CPU would ignore it, or refuse it
        del product.attributes["algorithm"]
    rests = []
    for index, count in enumerate(parts):
        given = product.operands[index]
        if count < _EXACT:
            product.operands[index] = first = _on_floats(_nearest if count == 1 else _cut, given)
        if count == 2:
            rests.append(_on_floats(_rest, given))
            product.operands[index] = hlo.add(first, rests[-1])
    if len(rests) == 2:  # three passes are all four but this one, and 0 never meets an infinity
        whole, fourth = product.clone(), product.clone()
        fourth.operands[0], fourth.operands[1] = rests
        product.result.replace_all_uses_with(hlo.subtract(whole.result, fourth.result))
        product.erase()


def _on_floats(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function of float32 to a value of any of the rounded types."""
    if _element_type(value) == "f32":
        return function(value)
    if _element_type(value) == "bf16":  # which the CPU may be holding in a float32, unrounded
        wide = ir.RankedTensorType.get(value.type.shape, ir.F32Type.get())
        return hlo.convert(value.type, function(hlo.convert(wide, value)))
    return hlo.complex(function(hlo.real(value)), function(hlo.imag(value)))


def _nearest(value: Any) -> Any:
    return hlo.reduce_precision(value, exponent_bits=8, mantissa_bits=7)


def _cut(value: Any) -> Any:
    integer = ir.IntegerType.get_signless(32)
    bits = ir.RankedTensorType.get(value.type.shape, integer)
    mask = hlo.constant(ir.DenseElementsAttr.get_splat(bits, ir.IntegerAttr.get(integer, -65536)))
    return hlo.bitcast_convert(value.type, hlo.and_(hlo.bitcast_convert(bits, value), mask))


def _rest(value: Any) -> Any:
    first = _cut(value)
    zeros = hlo.constant(ir.DenseElementsAttr.get_splat(value.type, ir.FloatAttr.get_f32(0)))
    return hlo.select(hlo.is_finite(first), _nearest(hlo.subtract(value, first)), zeros)
