"""Rotary position embeddings in their spellings, which become RotaryEmbedding from opset 23."""

import numpy as np

from graphs import Rewrite, rewrite_table, weights

X, HEADS_FIRST = ["n", "s", 2, 8], ["n", 2, "s", 8]


def angles(b, x, pairs=4, axis=1):
    """One row for each position, which broadcasts against x."""
    positions = b.cast(b.range(b.dim(x, axis)), np.float32)
    return b.unsqueeze(positions, range(1, x.rank - axis)) * weights(pairs)


def part(b, x, start, end=99, step=1):
    return b.slice(x, [start], [end], [x.rank - 1], [step])


def stacked(b, parts, axis):
    """Join the parts one after the other (axis -2) or interleaved (axis -1), by a stack and a reshape."""
    rank = parts[0].rank
    joined = b.concat([b.unsqueeze(each, [rank + 1 + axis]) for each in parts], axis)
    return b.reshape(joined, [*[0] * (rank - 1), 2 * parts[0].shape[-1]], zero_copies=True)


def by_halves(b, x, doubled=None, axis=1, sign=-1):
    half = x.shape[-1] // 2
    doubled = doubled or b.concat([angles(b, x, half, axis)] * 2, -1)
    turned = b.concat([part(b, x, half) * sign if sign > 0 else -part(b, x, half), part(b, x, 0, half)], -1)
    return x * b.op("Cos", doubled) + turned * b.op("Sin", doubled)


def as_keras_hub(b, x):
    u, v = b.ops("Split", 2, x, axis=3, split=[4, 4])
    doubled = stacked(b, [angles(b, x)] * 2, -2)
    return x * b.op("Cos", doubled) + stacked(b, [-v, u], -2) * b.op("Sin", doubled)


def as_gptj(b, x):
    cos, sin = (stacked(b, [b.op(op, angles(b, x, x.shape[-1] // 2))] * 2, -1) for op in ("Cos", "Sin"))
    return x * cos + stacked(b, [-part(b, x, 1, step=2), part(b, x, 0, step=2)], -1) * sin


def by_pairs(b, x, is_interleaved=False, is_inverse=False, theta=None):
    cos, sin = (b.op(op, theta or angles(b, x)) for op in ("Cos", "Sin"))
    u, v = (part(b, x, i, step=2) if is_interleaved else part(b, x, 4 * i, 4 * i + 4) for i in (0, 1))
    pair = [u * cos + v * sin, v * cos - u * sin] if is_inverse else [u * cos - v * sin, v * cos + u * sin]
    return stacked(b, pair, -1) if is_interleaved else b.concat(pair, -1)


def partial(rotate, rest=lambda b, x: part(b, x, 4)):
    return lambda b, x: b.concat([rotate(b, part(b, x, 0, 4)), rest(b, x)], 3)


def looked_up(table):
    return lambda b, x: by_halves(b, x, b.gather(table, b.range(b.dim(x, 1))))


def fused(name, build, *shapes, **counts):
    return Rewrite(name, build, *shapes, opset=23, sizes=(1, 3), **{"RotaryEmbedding": 1, "Sub": 0} | counts)


def kept(name, build, *shapes, opset=23):
    return Rewrite(name, build, *shapes, opset=opset, sizes=(3,), RotaryEmbedding=0)


TABLE = weights(9, 1, 4)
REWRITES = [
    fused("halves", by_halves, X, Neg=0, Slice=0),
    fused("halves by a stack", as_keras_hub, X, Neg=0, Split=0),
    fused("heads first", lambda b, x: by_halves(b, x, axis=2), HEADS_FIRST, Reshape=0),
    fused("heads transposed", lambda b, x: by_halves(b, b.transpose(x, [0, 2, 1, 3]), axis=2), X, Neg=0),
    fused("no axis of heads", by_halves, ["n", "s", 8], Neg=0),
    fused("interleaved", as_gptj, X, Neg=0, Slice=0),
    fused("pairs of halves", by_pairs, X, Slice=0),
    fused("pairs of neighbours", lambda b, x: by_pairs(b, x, is_interleaved=True), X, Slice=0),
    fused("backwards", lambda b, x: by_pairs(b, x, is_inverse=True), X, Neg=1),
    fused("partial", partial(by_halves), X, Concat=1),
    fused("partial and interleaved", partial(as_gptj), X, Concat=1),
    fused("the rest comes from elsewhere", partial(by_halves, lambda b, x: part(b, x, 2, 6)), X, Concat=2),
    fused(
        "a part of a wider tensor",
        lambda b, x: partial(by_halves)(b, part(b, x, 8, 16)),
        [2, 3, 2, 24],
        Slice=1,
    ),
    fused("a stored table", looked_up(np.concatenate([TABLE, TABLE], 2)), X, Neg=0),
    fused("angles for each row", lambda b, x, t: by_pairs(b, x, theta=t), X, ["n", "s", 1, 4], Slice=0),
    fused(
        "angles that enlarge the batch", lambda b, x, t: by_pairs(b, x, theta=t), [1, 3, 2, 8], ["n", 3, 1, 4]
    ),
    fused(
        "tables built once",
        lambda b, x, y: [by_halves(b, x), by_halves(b, y)],
        X,
        X,
        RotaryEmbedding=2,
        Cos=1,
        Expand=2,
    ),
    kept("an older opset", by_halves, X, opset=22),
    kept("a reflection", lambda b, x: by_halves(b, x, sign=1), X),
    kept("a stored table with unequal halves", looked_up(np.concatenate([TABLE, TABLE + 1], 2)), X),
    kept("a table that is fed", by_halves, X, ["s", 1, 8]),
    kept("a table in the other layout", lambda b, x: by_halves(b, x, stacked(b, [angles(b, x)] * 2, -1)), X),
    kept("angles for each head", lambda b, x, t: by_pairs(b, x, theta=t), X, ["s", 2, 4]),
]
test_rewrites = rewrite_table(REWRITES)
