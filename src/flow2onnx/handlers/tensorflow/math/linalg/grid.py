"""What the algorithms share: rows and columns of a batch of matrices, and the loop over them."""

from collections.abc import Callable, Sequence

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.math.common import equal
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import DType

_MOST_UNROLLED = 4


def row_numbers(b: Builder, x: Value) -> Value:
    return b.unsqueeze(b.range(b.dim(x, -2)), [1])


def column_numbers(b: Builder, x: Value) -> Value:
    return b.range(b.dim(x, -1))


def row(b: Builder, x: Value, index: Value) -> Value:
    return b.gather(x, b.unsqueeze(index, [0]), -2)


def column(b: Builder, x: Value, index: Value) -> Value:
    return b.gather(x, b.unsqueeze(index, [0]), -1)


def first_columns(b: Builder, x: Value, count: Value) -> Value:
    return b.slice(x, [0], [count], [-1])


def identity(b: Builder, size: Value, dtype: DType) -> Value:
    numbers = b.range(size)
    return b.cast(equal(b, b.unsqueeze(numbers, [1]), numbers), dtype)


def diagonal(b: Builder, x: Value) -> Value:
    """With one entry for each column."""
    return b.reduce("Sum", b.where(equal(b, row_numbers(b, x), column_numbers(b, x)), x, 0), [-2])


def for_each_matrix(b: Builder, x: Value, matrices: Value) -> Value:
    """`x`, broadcast to the batch of `matrices`."""
    return b.expand(x, [*b.dims(matrices)[:-2], 1, 1])


def repeat(b: Builder, count: Value, step: Callable[..., Sequence[Value]], *state: Value) -> Sequence[Value]:
    """`step(index, *state)` gives the next state, of the same shapes."""

    def kept(index: Value, *before: Value) -> list[Value]:
        return [b.assume(new, old.known_shape) for new, old in zip(step(index, *before), before)]

    if not count.is_const or count.item() > _MOST_UNROLLED:
        return b.loop(lambda *arguments: [None, *kept(*arguments)], state, count=count)
    for index in range(count.item()):
        state = tuple(kept(b.const(index), *state))
    return state
