"""The sizes to try for the dynamic dims of an ordinary sample, the likeliest first.

A model seldom says which sizes it takes: a U-Net wants multiples of 32, and a dense layer behind a dynamic
dim wants exactly one size. So the sampler goes through `candidate_shapes` until the source accepts some.
They come in three groups: usual sizes, sizes that stand in the graph's constants, and random ones.

Each of a model's first three samples starts from other sizes, so that a size that was wrongly built into
the file shows. A tuple of three, such as `(3, 2, 1)[number]`, holds the value for each of those samples.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.random import Generator

from flow2onnx.source.graph import SourceNode
from flow2onnx.verify.samples.sizes import (
    MOST_ELEMENTS,
    all_equal,
    dynamic_axis_count,
    element_count,
    fill,
    takes_signal,
)
from flow2onnx.verify.samples.spec import InputSpec, Role, Shapes

SAMPLES_WITH_NEW_SIZES = 3
_SMALL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16)
_COMMON_SIZES = (24, 96, 224, 256, 512, 1024, 4096, 16000, 48000)  # of images, sequences and sound
_MOST_CONSTANT_SIZES = 16
_LARGEST_CONSTANT_SIZE = 100_000
_LONGEST_SHAPE = 8


def candidate_shapes(
    specs: Sequence[InputSpec],
    number: int,
    is_large: bool,
    constant_sizes: Callable[[], Sequence[int]],
    rng: Generator,
) -> Iterator[Shapes]:
    """Yield shapes for the sample of this number, without end. Those with too many elements are left out.

    `constant_sizes` gives the result of `sizes_in_constants`. Few models need it, so it is called only
    once the usual sizes are used up.
    """
    fixed_dims = [dim for spec in specs for dim in spec.shape or () if isinstance(dim, int)]

    def candidates() -> Iterator[Shapes]:
        yield from _usual_shapes(specs, number, is_large, fixed_dims)
        from_graph = constant_sizes()
        # A later sample can fall back on the first one's shapes, and is not worth these runs.
        if number == 0:
            for size in from_graph:
                yield fill(specs, 2, [size])
                yield all_equal(specs, size)
        yield from _random_shapes(specs, [*_SMALL_SIZES, *fixed_dims, *from_graph], rng)

    # Inputs whose fixed dims alone are huge must still get a batch of three.
    most_elements = max(MOST_ELEMENTS, 3 * element_count(all_equal(specs, 1)))
    return (shapes for shapes in candidates() if element_count(shapes) <= most_elements)


def sizes_in_constants(nodes: Iterable[SourceNode]) -> list[int]:
    """List the sizes that the graph's constants suggest for a dynamic dim, in the order of the nodes.

    These are the dims of weights, and the values of small integer constants, which may be shapes. A
    product with a [37, 20] matrix suggests 37 and 20, and a Reshape to [-1, 28, 28] suggests 28 and 784.
    Small sizes are left out, since the random shapes are made of them anyway.
    """
    sizes: dict[int, None] = {}
    for node in nodes:
        value = node.attrs.get("value")
        if not isinstance(value, np.ndarray):
            continue
        suggested = list(value.shape)
        if value.dtype.kind == "i" and value.size <= _LONGEST_SHAPE:
            dims = value[value > 0].tolist()
            suggested = [*dims, math.prod(dims)]
        for size in suggested:
            if 0 < size < _LARGEST_CONSTANT_SIZE and size not in _SMALL_SIZES:
                sizes[size] = None
    return list(sizes)[:_MOST_CONSTANT_SIZES]


def _usual_shapes(
    specs: Sequence[InputSpec], number: int, is_large: bool, fixed_dims: Sequence[int]
) -> Iterator[Shapes]:
    """Yield the shapes that nearly every model accepts one of. Each group answers one kind of refusal."""
    batch = _batch_size(specs, number, is_large)
    preferred = _preferred_sizes(specs, number, is_large)
    yield fill(specs, batch, preferred)

    # The model halves its sizes several times, and needs them to come out even.
    multiples = ((2, 3, 1), (3, 2, 2), (1, 1, 1))[number]
    for stride in (8, 32, 128):
        yield fill(specs, batch, [stride * multiple for multiple in multiples])

    # It takes only one item, or splits its batch into parts.
    yield fill(specs, 1, preferred)
    yield fill(specs, (12, 24, 36)[number], preferred)

    # Its dynamic dims must equal each other, or one of the fixed dims.
    for size in ((6, 4, 2)[number], *dict.fromkeys(fixed_dims)):
        yield all_equal(specs, size)
        yield fill(specs, batch, [size])

    # It was made for one size, or needs a long input.
    for size in _COMMON_SIZES[number:]:
        yield fill(specs, min(batch, 2), [size])

    # An input of unknown rank is no matrix, which all of the above took it for.
    if any(spec.shape is None for spec in specs):
        for rank, size in itertools.product((4, 1, 3, 0), (3, 32)):
            yield fill(specs, batch, [size, size, 3], rank)


def _batch_size(specs: Sequence[InputSpec], number: int, is_large: bool) -> int:
    """Choose the batch size. Rows of features are cheap and hold few values, so there are more of them."""
    if is_large:
        return (2, 1, 3)[number]
    if _highest_rank(specs) > 2:
        return (3, 2, 1)[number]
    return (19, 6, 1)[number]


def _preferred_sizes(specs: Sequence[InputSpec], number: int, is_large: bool) -> Sequence[int]:
    """Choose the sizes to try first. Odd sizes show faults of padding, and unequal ones swapped axes.

    A large model is likely a deep one, whose strides would leave nothing of a small image or a short sound.
    A voice makes thousands of values of each token, so a few tokens are long in most of its layers.
    """
    rank = _highest_rank(specs)
    if is_large and any(spec.has_role(Role.SPEED) for spec in specs):
        return ((11, 18, 7), (8, 15, 8), (6, 5, 3))[number]
    if takes_signal(specs):
        lengths = (16001, 4000, 700) if is_large and rank < 2 else (403, 128, 9)
        return [lengths[number]]
    if is_large and (rank > 3 or any(dynamic_axis_count(spec) > 1 for spec in specs)):
        return ((67, 93, 19), (96, 64, 32), (40, 33, 9))[number]
    first = (45, 18, 7) if rank < 4 else (13, 18, 7)
    return (first, (24, 15, 8), (6, 5, 3))[number]


def _highest_rank(specs: Sequence[InputSpec]) -> int:
    return max((spec.rank for spec in specs), default=0)


def _random_shapes(specs: Sequence[InputSpec], pool: Sequence[int], rng: Generator) -> Iterator[Shapes]:
    """Yield shapes whose dynamic dims are drawn from `pool`, without end.

    They are for dims that must agree in a pattern that we do not know, as in a product of two inputs. So
    the attempts cycle through several patterns. Every other attempt uses only two sizes, so that many dims
    agree by chance. Half of the attempts draw sizes for each input apart, and half of those also a batch.
    """

    def draw(choices: Sequence[int]) -> list[int]:
        return [int(size) for size in rng.choice(choices, 4)]

    for attempt in itertools.count():
        two_sizes = rng.choice(pool, 2).tolist()
        choices = two_sizes if attempt % 2 else pool
        batch, *sizes = draw(choices)
        if attempt % 4 < 2:
            yield fill(specs, batch, sizes)
            continue
        shapes: Shapes = ()
        for spec in specs:
            own_batch = batch if attempt % 8 < 4 else draw(choices)[0]
            shapes += fill([spec], own_batch, draw(choices))
        yield shapes
