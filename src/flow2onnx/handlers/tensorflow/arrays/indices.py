"""Index arithmetic that the array ops share."""

from collections.abc import Sequence

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.builder.shape_values import elements
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import INT32, INT64


def fixed_length(what: str, *vectors: Value) -> int:
    """The length that these vectors share, which one of them must know."""
    for vector in vectors:
        if vector.known_shape and isinstance(vector.shape[0], int):
            return vector.shape[0]
    raise UnsupportedError(f"the length of {what} is unknown; give it a fixed length")


def scalars(b: Builder, vector: Value, count: int) -> list[Value]:
    """Each element as an int64 scalar, which is a constant wherever the element is known."""
    return [b.cast(b.gather(vector, i), INT64) for i in range(count)]


def known(scalar: Value) -> Dim | None:
    return (elements(scalar) or [None])[0]


def is_at_least(scalar: Value, bound: int) -> bool:
    dim = known(scalar)
    return dim is not None and dims.bounds(dim)[0] >= bound


def is_count_to(b: Builder, indices: Value, limit: Value) -> bool:
    """Whether `indices` is certainly 0, 1, ... below `limit`. Equal computations are one value."""
    if indices.is_const:
        return known(limit) == indices.array().size and indices.ints() == list(range(indices.array().size))
    return indices is b.op("Range", 0, b.cast(limit, indices.dtype), 1)


def as_index(b: Builder, indices: Value) -> Value:
    """In a type that Gather takes."""
    return indices if indices.dtype in (INT32, INT64) else b.cast(indices, INT64)


def positions(b: Builder, size: int | Value, axis: int, rank: int) -> Value:
    """0, 1, ... along one of `rank` axes."""
    return b.unsqueeze(b.range(size), [other for other in range(rank) if other != axis % rank])


def stack_last(b: Builder, coordinates: Sequence[Value], shape: Value) -> Value:
    """The coordinates, broadcast to `shape`, as the indices that GatherND and ScatterND take."""
    return b.concat([b.unsqueeze(b.expand(part, shape), [-1]) for part in coordinates], -1)


def places_like(b: Builder, x: Value) -> Value:
    """The number of each element of `x`, in its shape."""
    return b.reshape(b.range(b.op("Size", x)), b.shape(x))


def trailing_dims(b: Builder, x: Value, first: int) -> Value:
    return b.slice(b.shape(x), [first], [END])


def leading_dims(b: Builder, x: Value, end: int) -> Value:
    return b.slice(b.shape(x), [0], [end])


def merge_leading(b: Builder, x: Value, count: int) -> Value:
    """With its first `count` axes as one."""
    if count == 1:
        return x
    return b.reshape(
        x, [b.reduce("Prod", b.vector([1, leading_dims(b, x, count)])), trailing_dims(b, x, count)]
    )


def row_major_strides(b: Builder, shape: Value, rank: int) -> Value:
    strides = [b.const(1)]
    for size in reversed(scalars(b, shape, rank)[1:]):
        strides.insert(0, strides[0] * size)
    return b.vector(strides[:rank])


def ravel(b: Builder, coordinates: Value, shape: Value) -> Value:
    """The row-major number of each tuple of coordinates, which lie along the last axis."""
    rank = coordinates.shape[-1]
    rank = rank if isinstance(rank, int) else fixed_length("the shape", shape)
    if rank == 1:
        return b.cast(b.squeeze(coordinates, [-1]), INT64)
    return b.cast(coordinates, INT64) @ row_major_strides(b, shape, rank)


def unravel(b: Builder, places: Value, shape: Value) -> Value:
    """Undoes `ravel`."""
    strides = row_major_strides(b, shape, fixed_length("the shape", shape))
    return (
        b.unsqueeze(b.cast(places, INT64), [-1]) / b.op("Max", strides, 1) % b.op("Max", b.vector(shape), 1)
    )


def where_true(b: Builder, flags: Value) -> Value:
    """The places of the true elements of a vector."""
    return b.squeeze(b.op("NonZero", flags), [0])


def largest(b: Builder, vector: Value, least: int = 0) -> Value:
    """The largest element, and `least` if all are below it or there is none."""
    return b.reduce("Max", b.vector([vector, least]))


def sorting_order(b: Builder, keys: Value) -> Value:
    """The places of a vector's elements in rising order. Equal ones keep theirs."""
    return b.ops("TopK", 2, keys, b.shape(keys), axis=0, largest=0)[1]


def inverse_permutation(b: Builder, order: Value) -> Value:
    return b.op("ScatterElements", order, order, b.cast(b.range(b.dim(order, 0)), order.dtype))


def flags_at(b: Builder, places: Value, size: Value) -> Value:
    """A vector that is true at `places`."""
    return b.op("ScatterElements", b.expand(False, [size]), places, b.expand(True, b.shape(places)))


def distinct(b: Builder, vector: Value) -> tuple[Value, Value]:
    """The distinct elements in rising order, and the place of each element among them."""
    values, _, places = b.ops("Unique", 3, vector)
    return b.assume(values, [None]), b.assume(places, vector.known_shape or [None])
