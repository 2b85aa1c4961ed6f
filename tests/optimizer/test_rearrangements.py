import numpy as np

from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from graphs import Rewrite, rewrite_table, weights


def moved(b, x, split, perm, merged):
    return b.reshape(b.transpose(b.reshape(x, split), perm), merged)


def shuffle(split, perm, merged):
    return lambda b, x: moved(b, x, [-1, *split], [0, *perm], [-1, *merged])


def shuffled_channels(b, x):
    y = moved(b, x, [-1, 2, 4, 3, 5], [0, 2, 1, 3, 4], [-1, 8, 3, 5])
    return b.op("DepthToSpace", y, blocksize=2, mode="DCR")


def repeated(b, x, axis, copies_first=False):
    place = axis + (not copies_first)
    y = b.op("Tile", b.unsqueeze(x, [place]), [2 if a == place else 1 for a in range(5)])
    return b.reshape(y, [-1], offset=axis, count=2)


def in_slices(b, x, order):
    parts = b.ops("Split", 3, x, axis=2, split=[1, 1, 1])
    return b.concat([parts[index] for index in order], 2)


def doubled(b, x, axis):
    scales = np.float32([1 + (a == axis) for a in range(x.rank)])
    return b.op(
        "Resize",
        x,
        None,
        scales,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


DEEP, WIDE = ["n", 8, 3, 5], ["n", 2, 6, 10]

test_shuffles = rewrite_table([
    Rewrite("depth first", shuffle([2, 2, 2, 3, 5], [3, 4, 1, 5, 2], WIDE[1:]), DEEP,
            DepthToSpace=1, Reshape=0),
    Rewrite("depth last", shuffle([2, 2, 2, 3, 5], [1, 4, 2, 5, 3], WIDE[1:]), DEEP,
            DepthToSpace=1, Reshape=0),
    Rewrite("to depth", shuffle([2, 3, 2, 5, 2], [3, 5, 1, 2, 4], DEEP[1:]), WIDE, SpaceToDepth=1, Reshape=0),
    Rewrite("not with the block turned", shuffle([2, 2, 2, 3, 5], [3, 4, 2, 5, 1], WIDE[1:]), DEEP,
            DepthToSpace=0, Transpose=1),
    Rewrite("into the mode", shuffled_channels, DEEP, DepthToSpace=1, Transpose=0),
    Rewrite("undone",
            lambda b, x: b.transpose(moved(b, x, [-1, 8, 15], [0, 2, 1], [-1, 3, 5, 8]), [0, 3, 1, 2]),
            DEEP, Transpose=0, Reshape=0),
    Rewrite("upsampling", lambda b, x: repeated(b, repeated(b, x, 2), 3), DEEP, Resize=1, Tile=0, Reshape=0),
    Rewrite("upsampling across an axis of size 1",
            lambda b, x: doubled(b, b.unsqueeze(doubled(b, x, 2), [3]), 4), DEEP, Resize=1),
    Rewrite("not across other axes",
            lambda b, x: doubled(b, b.reshape(doubled(b, x, 2), [-1, 8, 5, 6]), 3), DEEP, Resize=2),
    Rewrite("repeated slices", lambda b, x: in_slices(b, x, [0, 0, 1, 1, 2, 2]), DEEP, Resize=1, Split=0),
    Rewrite("not slices in turn", lambda b, x: in_slices(b, x, [0, 1, 2, 0, 1, 2]), DEEP, Resize=0),
    Rewrite("not whole copies", lambda b, x: repeated(b, x, 2, copies_first=True), DEEP, Resize=0),
])  # fmt: skip


def as_torch_flattens(b, x):
    sizes = [b.unsqueeze(size, [0]) for size in (b.dim(x, 0), b.dim(x, 1) * b.dim(x, 2))]
    return b.op("Reshape", x, b.concat([*sizes, np.array([-1])], 0))


def reversed_dims(b, x):
    sizes = b.cast(b.shape(x), INT32)
    return b.reshape(x, b.concat([b.unsqueeze(b.gather(sizes, axis), [0]) for axis in (2, 1, 0)], 0))


def casts(*dtypes):
    def build(b, x):
        x = x * 100
        for dtype in dtypes:
            x = b.cast(x, dtype)
        return x

    return build


def looked_up(size):
    def build(b, x):
        indices = b.cast(b.op("Sign", x), INT64)
        return b.gather(weights(5, 2), b.where(indices < 0, indices + size, indices))

    return build


def flat_product(b, x, order=(0, 1)):
    return b.reshape(b.reshape(x, [-1, 4]) @ weights(4, 5) + weights(5), [*b.dims(x, order), 5])


def weighted_mean(b, x, weight):
    total, count = (b.reduce("Sum", y, [1]) for y in (x, b.expand(np.float32(weight), b.shape(x))))
    return b.where(b.op("Equal", count, 0), 0, total / count)


test_clean_up = rewrite_table([
    Rewrite("sum over count", lambda b, x: b.reduce("Sum", x, [1]) / 3, ["n", 3], ReduceMean=1, Div=0),
    Rewrite("not over another number", lambda b, x: b.reduce("Sum", x, [1]) / 2, ["n", 3], Div=1),
    Rewrite("equal weights", lambda b, x: weighted_mean(b, x, 1), ["n", "m"], ReduceMean=1, Where=0),
    Rewrite("not other weights", lambda b, x: weighted_mean(b, x, 2), ["n", "m"], ReduceMean=0),
    Rewrite("whole reversal", lambda b, x: b.op("ReverseSequence", x, [4, 4]), [4, 2, 3], Slice=1),
    Rewrite("not a partial one", lambda b, x: b.op("ReverseSequence", x, [4, 3]), [4, 2, 3], Slice=0),
    Rewrite("one column", lambda b, x: b.unsqueeze(b.gather(x, 2, 1), [1]), ["n", "m", 3], sizes=[3],
            Unsqueeze=0),
    Rewrite("not a moved column", lambda b, x: b.unsqueeze(b.gather(x, 1, 1), [2]), ["n", "m", 3],
            Unsqueeze=1),
    Rewrite("wrapped indices", looked_up(5), [9], Where=0),
    Rewrite("not indices that wrap elsewhere", looked_up(4), [9], Where=1),
    Rewrite("flattened product", flat_product, ["n", "m", 4], MatMul=1, Reshape=0, Shape=0),
    Rewrite("not one that ends in other dims", lambda b, x: flat_product(b, x, (1, 0)), ["n", "m", 4],
            Gemm=1),
    Rewrite("chain", lambda b, x: b.unsqueeze(b.reshape(b.reshape(x, [-1, 24]), [-1, 6, 4]), [1]),
            ["n", 2, 3, 4], Reshape=1, Unsqueeze=0),
    Rewrite("chain on an empty batch", lambda b, x: b.unsqueeze(b.unsqueeze(x, [1]), [3]), ["m", "n"],
            sizes=[0], Unsqueeze=1, Reshape=0),
    Rewrite("chain back", lambda b, x: -b.squeeze(b.unsqueeze(x, [1]), [1]), ["n", "m"],
            Squeeze=0, Reshape=0),
    Rewrite("constant target", as_torch_flattens, ["n", 2, 3, "m"], Reshape=1, Shape=0),
    Rewrite("no constant target", as_torch_flattens, ["n", "h", "w", "m"], Reshape=1, Shape=1),
    Rewrite("dims from the shape", reversed_dims, ["n", "h", "w"], Gather=1, Cast=0, Concat=0),
    Rewrite("kept dims", lambda b, x: b.unsqueeze(b.reduce("Max", x, [1]), [1]), ["n", 3, 4], Unsqueeze=0),
    Rewrite("not other dims", lambda b, x: b.unsqueeze(b.reduce("Max", x, [1]), [2]), ["n", 3, 4],
            Unsqueeze=1),
    Rewrite("widening cast", casts(FLOAT64, FLOAT32), [9], Cast=0),
    Rewrite("not a rounding cast", casts(FLOAT16, FLOAT32), [9], Cast=2),
    Rewrite("not a truncating cast", casts(INT64, FLOAT32), [9], Cast=2),
    Rewrite("neutral operands", lambda b, x: -((x + 0) * np.ones(3, np.float32) / 1), [2, 3],
            Add=0, Mul=0, Div=0),
    Rewrite("not one that broadcasts", lambda b, x: x * np.ones(3, np.float32), [2, 1], Mul=1),
    Rewrite("expand", lambda b, x, y: b.expand(x, b.shape(y)) + y, [1, 3], ["n", 3], Expand=0),
    Rewrite("not an expand that shows", lambda b, x, y: b.expand(x, [4, 3]) + y, [1, 3], [3], Expand=1),
    Rewrite("two negations", lambda b, x: ~~(x > 0), [4], Not=0),
    Rewrite("not three", lambda b, x: ~~~(x > 0), [4], Not=1),
    Rewrite("two slices", lambda b, x: b.slice(b.slice(x, [1], [4], [0]), [-1], [0], [1], [-2]), [5, 6],
            Slice=1),
    Rewrite("not of one axis", lambda b, x: b.slice(b.slice(x, [1], [5], [1]), [1], [3], [-1]), [5, 6],
            Slice=2),
    Rewrite("duplicates", lambda b, x: b.op("Tanh", x + 0) + b.op("Tanh", x), [4], Tanh=1),
    Rewrite("dead nodes", lambda b, x: (b.op("Tanh", x), -x)[1], [4], Tanh=0),
])  # fmt: skip
