"""Choosing a random crop that covers a box, and drawing boxes."""

from functools import partial

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.images.warps import truncated
from flow2onnx.handlers.tensorflow.math.random.draws import Fresh
from flow2onnx.handlers.tensorflow.nn.windows import with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.translate.registry import tf_op


@tf_op("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
def sample_crop(
    b: Builder,
    image_shape: Value,
    boxes: Value,
    least_cover: Value | None = None,
    *,
    aspect_ratio_range: list[float],
    area_range: list[float],
    max_attempts: int,
    seed: int,
    seed2: int,
    use_image_if_no_bounding_boxes: bool,  # if not, TensorFlow fails where we use the image
    min_object_covered: float = 0,
) -> list[Value]:
    """All the attempts are made at once. The first that suits wins; the whole image comes last."""
    draws = Fresh(b, (seed, seed2)).uniform(b.vector([4, max_attempts, 1]), FLOAT32)
    shape_draw, size_draw, *place_draws = (b.gather(draws, i) for i in range(4))
    image = b.cast(b.gather(image_shape, [0, 1]), FLOAT32)
    narrowest, widest = aspect_ratio_range
    sizes, fits = _crop_sizes(b, image, shape_draw * (widest - narrowest) + narrowest, size_draw, area_range)
    starts = b.op("Floor", b.concat(place_draws, 1) * (image - sizes))

    cover = least_cover or b.const(min_object_covered, FLOAT32)
    suits = fits & _covers_a_box(b, starts, sizes, boxes, image, cover)
    winner = b.op("ArgMax", b.pad(b.cast(b.squeeze(suits, [1]), FLOAT32), [0], [1], 1), keepdims=0)
    start = b.gather(b.pad(starts, [0, 0], [1, 0]), winner)
    size = b.gather(b.concat([sizes, b.unsqueeze(image, [0])], 0), winner)
    corners = b.concat([start / image, (start + size) / image], 0)
    return [
        *(b.cast(b.vector([part, last]), image_shape.dtype) for part, last in ((start, 0), (size, -1))),
        b.unsqueeze(corners, [0, 1]),
    ]


def _crop_sizes(
    b: Builder, image: Value, ratios: Value, draws: Value, area_range: list[float]
) -> tuple[Value, Value]:
    """A height and width for each aspect ratio, and whether they fit the image and the range of areas."""
    image_height, image_width = b.gather(image, 0), b.gather(image, 1)
    least, most = (image_height * image_width * share for share in area_range)

    def width_at(height: Value) -> Value:
        return b.op("Round", height * ratios)

    lowest, highest = (b.op("Round", b.op("Sqrt", area / ratios)) for area in (least, most))
    highest = b.op("Min", highest, image_height, b.op("Floor", (image_width + 0.5) / ratios))
    highest -= b.cast(width_at(highest) > image_width, FLOAT32)
    lowest = b.op("Min", lowest, highest)
    height = lowest + b.op("Floor", draws * (highest - lowest + 1))
    height += b.cast(height * width_at(height) < least, FLOAT32)
    height -= b.cast(height * width_at(height) > most, FLOAT32)
    width = width_at(height)
    area = height * width
    fits = (area >= least) & (area <= most) & (area > 0) & (height <= image_height) & (width <= image_width)
    return b.concat([height, width], 1), fits


def _covers_a_box(b: Builder, starts: Value, sizes: Value, boxes: Value, image: Value, share: Value) -> Value:
    """The whole image stands in for the boxes if there are none."""
    boxes = b.reshape(boxes, [-1, 4])
    whole = b.cast(b.op("Equal", b.dim(boxes, 0), 0), FLOAT32) * [[0, 0, 1, 1]]
    boxes = b.concat([boxes, whole], 0)
    low, high = (truncated(b, b.gather(boxes, pair, 1) * image) for pair in ([0, 1], [2, 3]))
    starts, ends = b.unsqueeze(starts, [1]), b.unsqueeze(starts + sizes, [1])
    shared = b.reduce("Prod", b.op("Relu", b.op("Min", ends, high) - b.op("Max", starts, low)), [2])
    areas = b.reduce("Prod", high - low, [1])
    is_covered = (areas >= 1) & (shared / areas >= share)
    return b.reduce("Max", b.cast(is_covered, FLOAT32), [1], keepdims=True) > 0


_PALETTE = np.array(
    [
        *[[1, 1, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]],
        *[[0.5, 0.5, 0], [0.5, 0, 0], [0, 0, 0.5], [0, 1, 1], [1, 0, 1]],
    ],
    FLOAT32,
)


@tf_op("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_boxes(b: Builder, images: Value, boxes: Value, colours: Value | None = None) -> Value:
    """Each pixel takes the colour of the last box whose outline passes through it."""
    images, boxes = with_rank(b, images, 4), with_rank(b, boxes, 3)
    spans, edges = [], []
    for axis in (1, 2):
        size, other = b.dim(images, axis), 4 - axis
        places = b.cast(b.range(size), FLOAT32)
        low, high = (
            truncated(b, b.gather(boxes, [i], 2) * b.cast(size - 1, FLOAT32)) for i in (axis - 1, axis + 1)
        )
        spans.append(b.unsqueeze((places >= low) & (places <= high), [other]))
        edges.append(b.unsqueeze(b.op("Equal", places, low) | b.op("Equal", places, high), [other]))
    numbers = b.unsqueeze(b.cast(b.range(b.dim(boxes, 1)) + 1, FLOAT32), [1, 2])
    outlines = b.where(spans[0] & spans[1] & (edges[0] | edges[1]), numbers, 0)
    last = b.reduce("Max", b.pad(outlines, [0, 1, 0, 0], [0] * 4), [1])  # there may be no boxes

    depth = b.dim(images, 3)
    first_channels = partial(b.slice, starts=[0], ends=[depth], axes=[1])
    table = first_channels(b.const(np.pad(_PALETTE, [(0, 0), (0, 1)], constant_values=1)))
    count = b.const(len(_PALETTE))
    if colours is not None:  # an empty table stands for the palette
        colours = b.reshape(first_channels(with_rank(b, colours, 2)), [b.dim(colours, 0), depth])
        table = b.concat([colours, table], 0)
        count = b.where(b.dim(colours, 0) > 0, b.dim(colours, 0), count)
    paint = b.gather(b.cast(table, images.dtype), (b.cast(last, INT64) - 1) % count)
    return b.where(b.unsqueeze(last > 0, [3]), paint, images)
