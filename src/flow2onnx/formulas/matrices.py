"""Rows, columns and diagonals of a batch of matrices [..., rows, columns], and a loop to work through them.

The algorithms of linear algebra are built from these. They change whole matrices at once, and choose the
entries that a step changes with a mask: `row_numbers(b, x) > k` is true below row k.
"""

from collections.abc import Callable, Sequence

from flow2onnx.builder import Builder
from flow2onnx.formulas.elementwise import equal
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import DType

_MOST_UNROLLED_STEPS = 4


def transposed(b: Builder, x: Value) -> Value:
    """Transpose each matrix of the batch."""
    return b.move_axis(x, -1, -2)


def row_numbers(b: Builder, x: Value) -> Value:
    """Return 0, 1, ... in the shape [rows, 1], which broadcasts to the row number of each entry of `x`."""
    return b.unsqueeze(b.range(b.dim(x, -2)), [1])


def column_numbers(b: Builder, x: Value) -> Value:
    """Return 0, 1, ... in the shape [columns], which broadcasts to the column number of each entry of `x`."""
    return b.range(b.dim(x, -1))


def row(b: Builder, x: Value, index: Value) -> Value:
    """Return one row of each matrix, in the shape [..., 1, columns]."""
    return b.gather(x, b.unsqueeze(index, [0]), -2)


def column(b: Builder, x: Value, index: Value) -> Value:
    """Return one column of each matrix, in the shape [..., rows, 1]."""
    return b.gather(x, b.unsqueeze(index, [0]), -1)


def first_columns(b: Builder, x: Value, count: Value) -> Value:
    return b.slice(x, [0], [count], [-1])


def smaller_side(b: Builder, x: Value) -> Value:
    """Return the number of rows or of columns, whichever is smaller."""
    return b.op("Min", *b.dims(x, [-2, -1]))


def column_sums(b: Builder, x: Value) -> Value:
    """Return the sum of each column, in the shape [..., 1, columns]."""
    return b.reduce("Sum", x, [-2], keepdims=True)


def without_scale(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Divide `x` by the sum of its magnitudes along `axes`, unless that is 0. Return both.

    The squares of the result neither overflow nor all vanish, as those of 1e200 or 1e-200 would.
    """
    scale = b.reduce("Sum", b.op("Abs", x), axes, keepdims=True)
    return x / b.where(equal(b, scale, 0), 1, scale), scale


def identity(b: Builder, size: Value, dtype: DType) -> Value:
    """Return the identity matrix [size, size]."""
    numbers = b.range(size)
    return b.cast(equal(b, b.unsqueeze(numbers, [1]), numbers), dtype)


def diagonal(b: Builder, x: Value) -> Value:
    """Return each matrix's diagonal in the shape [..., columns]. A column past the last row gets a 0."""
    is_on_diagonal = equal(b, row_numbers(b, x), column_numbers(b, x))
    return b.reduce("Sum", b.where(is_on_diagonal, x, 0), [-2])


def for_each_matrix(b: Builder, x: Value, matrices: Value) -> Value:
    """Broadcast `x` to the batch axes of `matrices`: [3, 1] becomes [5, 3, 1] for matrices [5, 3, 3]."""
    return b.expand(x, [*b.dims(matrices)[:-2], 1, 1])


def repeat(b: Builder, count: Value, step: Callable[..., Sequence[Value]], *state: Value) -> Sequence[Value]:
    """Apply `step(index, *state)` `count` times, and return the last state. A step keeps the state's shapes.

    A small constant count is unrolled, and any other becomes a Loop.
    """

    def step_with_shapes(index: Value, *before: Value) -> list[Value]:
        return [b.assume(new, old.known_shape) for new, old in zip(step(index, *before), before)]

    if not count.is_const or count.item() > _MOST_UNROLLED_STEPS:
        return b.loop(lambda *arguments: [None, *step_with_shapes(*arguments)], state, count=count)
    for index in range(count.item()):
        state = tuple(step_with_shapes(b.const(index), *state))
    return state
