"""Dilated convolutions as other converters leave them: SpaceToBatch and back, spelled with standard ops."""

import numpy as np

from graphs import Rewrite, conv, rewrite_table, weights

IMAGE, LINE = ["n", "h", "w", 3], ["n", "w", 3]
SIZES = (7, 8, 9, 12)


def by_reshapes(b, x, rates, middle, order=1):
    count, (_, *sizes, channels) = len(rates), b.dims(x)
    outer = [size / rate for size, rate in zip(sizes, rates)]
    x = b.reshape(x, [-1, *(dim for pair in zip(outer, rates) for dim in pair), channels], zero_copies=True)
    x = b.transpose(x, [*range(2, 2 * count + 1, 2)[::order], 0, *range(1, 2 * count, 2), 2 * count + 1])
    y = middle(b.reshape(x, [-1, *outer, channels], zero_copies=True))
    _, *outer, channels = b.dims(y)
    y = b.reshape(y, [*rates, -1, *outer, channels], zero_copies=True)
    y = b.transpose(y, [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1])
    return b.reshape(y, [-1, *(size * rate for size, rate in zip(outer, rates)), channels], zero_copies=True)


def by_depth(b, x, rates, middle):
    x = b.op("SpaceToDepth", b.transpose(x, [3, 0, 1, 2]), blocksize=rates[0])
    y = b.transpose(middle(b.transpose(x, [1, 2, 3, 0])), [3, 0, 1, 2])
    return b.transpose(b.op("DepthToSpace", y, blocksize=rates[0]), [1, 2, 3, 0])


def spelled(move, rates, middle=conv, fill=None, crop=lambda extra: extra, **options):
    def build(b, x):
        extra = [-size % rate for size, rate in zip(b.dims(x)[1:], rates)]
        x = b.pad(x, [0, *rates, 0], [0, *(size + rate for size, rate in zip(extra, rates)), 0], fill)
        y = move(b, x, rates, lambda blocks: middle(b, blocks), **options)
        crops = b.vector([crop(size) for size in extra])
        is_zero = b.op("Equal", crops, 0)
        ends = b.cast(is_zero, np.int64) * (2**31 - 1) - b.cast(~is_zero, np.int64) * crops
        return b.slice(y, [0] * len(rates), ends, range(1, len(rates) + 1))

    return build


def as_an_image(b, x):
    kernel = weights(4, 3, 1, 3)
    return b.squeeze(b.channels_last(b.op("Conv", b.channels_first(b.unsqueeze(x, [1])), kernel)), [1])


def twice(b, x):
    return spelled(by_reshapes, [3, 2])(b, b.op("Relu", spelled(by_depth, [2, 2])(b, x)))


def fused(name, build, shape=IMAGE, Conv=1):
    gone = dict.fromkeys(["Pad", "Slice", "Shape", "Reshape", "SpaceToDepth", "DepthToSpace"], 0)
    return Rewrite(name, build, shape, sizes=SIZES, Conv=Conv, **gone)


test_rewrites = rewrite_table([
    fused("reshapes", spelled(by_reshapes, [3, 2])),
    fused("depth", spelled(by_depth, [2, 2])),
    fused("fixed size", spelled(by_depth, [3, 3]), [1, 8, 10, 3]),
    fused("depthwise", spelled(by_depth, [2, 2], lambda b, x: conv(b, x, 6, group=3))),
    fused("one axis", spelled(by_reshapes, [3], as_an_image), LINE),
    fused("one after another", twice, Conv=2),
    Rewrite("not with blocks that return elsewhere", spelled(by_reshapes, [2, 2], order=-1), IMAGE,
            sizes=SIZES, Pad=1, Slice=1),
    Rewrite("not with a stride", spelled(by_depth, [2, 2], lambda b, x: conv(b, x, strides=[2, 2])), IMAGE,
            sizes=SIZES, SpaceToDepth=1),
    Rewrite("the pad stays if it is not zeros", spelled(by_depth, [2, 2], fill=1.0), IMAGE,
            sizes=SIZES, Pad=1, SpaceToDepth=0),
    Rewrite("the pad stays if the crop is another", spelled(by_depth, [2, 2], crop=lambda extra: 1 - extra),
            IMAGE, sizes=SIZES, Pad=1, SpaceToDepth=0),
])  # fmt: skip
