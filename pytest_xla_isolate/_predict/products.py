"""Any process: decides which products a TPU computes from rounded inputs, without a framework.

A TPU's matrix unit multiplies bfloat16 and adds in float32. Its vector unit does both in float32,
whatever precision was asked for. The compiler that chooses between them is closed, so these rules
follow its open part, XLA's ``algebraic_simplifier.cc``, and results that were published from TPUs.
Where those leave a doubt, nothing is rounded: a false alarm costs more than a miss.

On the matrix unit, "default" is one pass, over the inputs rounded to the nearest bfloat16. "high"
splits each input into its first 16 bits and the rounded rest, and makes three passes: all but rest
times rest. (With the nearest bfloat16 as the first part, the error would be smaller than
torch_xla's own test allows on a TPU.) "highest" makes six, which is as good as float32.
"""

from collections.abc import Sequence

# Sizes are only compared with 1, so they may be symbolic.
Shape = Sequence[object]


def rounds_a_matrix_product(rows: Shape, contracted: Shape, columns: Shape) -> bool:
    """Whether a TPU rounds a product whose rows, sums and columns have dimensions of these sizes.

    Batch dimensions make no difference. The simplifier drops dimensions of size 1. If nothing is
    then contracted, it multiplies element by element. If either side is a vector, it multiplies and
    sums ("dot strength reduction").
    """
    return all(map(_has_several, (rows, contracted, columns)))


def rounds_a_dot(
    lhs: Shape,
    rhs: Shape,
    contracting: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> bool:
    """Whether a TPU rounds XLA's ``DotGeneral`` with these shapes and dimension numbers."""
    rows, columns = (
        [size for axis, size in enumerate(shape) if axis not in (*summed, *batched)]
        for shape, summed, batched in zip((lhs, rhs), contracting, batch, strict=True)
    )
    return rounds_a_matrix_product(rows, [lhs[axis] for axis in contracting[0]], columns)


def rounds_a_convolution(input_features: object, window: Shape) -> bool:
    """Whether a TPU rounds a convolution.

    ``input_features`` are those of one group, and ``window`` is the kernel's spatial shape.
    Depthwise convolutions are rounded too: Keras's tests of them need more room on a TPU. One that
    sums nothing is a multiplication, which the simplifier may write as such.
    """
    return _has_several([input_features, *window])


def _has_several(sizes: Shape) -> bool:
    return any(size != 1 for size in sizes)
