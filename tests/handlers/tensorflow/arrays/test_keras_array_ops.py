"""What `keras.ops` makes of its array functions, which is often a dozen ops."""

import numpy as np
from keras import ops

from oracle import Fixed, Row, noise, table

X = Fixed(noise(2, 4, 6), [None, 4, 6])
PICKS = Fixed(np.random.default_rng(0).integers(-4, 4, (2, 3, 6), np.int32), [None, 3, 6])
OTHER_BATCH = [[noise(3, 4, 6)]]
FUNCTIONS = {
    "append": lambda x: [ops.append(x, x), ops.append(x, x, 1)],
    "diag": lambda x: [ops.diag(x[0], 1), ops.diag(x[0, 0], -1), ops.diagflat(x[0, :2, :2])],
    "diagonal": lambda x: [ops.diagonal(x, 1, 1, 2), ops.trace(x, -1, 1, 2)],
    "diff": lambda x: ops.diff(x, 2, 1),
    "flip": lambda x: [ops.flip(x), ops.flip(x, 1), ops.rot90(x, 3, (1, 2))],
    "full_like": lambda x: [ops.full_like(x, 3), ops.ones_like(x), ops.zeros_like(x, "int32")],
    "move_axes": lambda x: [ops.moveaxis(x, 0, -1), ops.swapaxes(x, 0, 2), ops.ravel(x)],
    "multi_hot": lambda x: [ops.multi_hot(ops.argmax(x, 1), 4), ops.one_hot(ops.argmax(x, 1), 4, 1)],
    "nonzero": lambda x: [ops.nonzero(x > 0), ops.count_nonzero(x > 0, 1)],
    "pad": lambda x: [ops.pad(x, [[0, 0], [1, 2], [2, 0]], mode) for mode in ("reflect", "symmetric")],
    "repeat": lambda x: [ops.repeat(x, 2, 1), ops.tile(x, [2, 1]), ops.kron(x[0, :2], x[0, :, :2])],
    "roll": lambda x: [ops.roll(x, 5), ops.roll(x, -2, 1)],
    "scatter": lambda x: [
        ops.scatter([[1], [1]], x[0, :2], (3, 6)),
        ops.scatter_update(x, [[0, 1]], x[0, :1]),
    ],
    "select": lambda x: ops.select([x > 1, x < 0], [x, -x], 7.0),
    "sequences": lambda x: ops.extract_sequences(x, 3, 2),
    "slice": lambda x: [ops.slice(x, [0, 1, 2], [1, 2, 3]), ops.slice_update(x, [1, 1, 2], x[:1, :2, :3])],
    "split": lambda x: [ops.split(x, [1, 3], 2), ops.unstack(x, axis=1)],
    "stacks": lambda x: [ops.hstack([x, x]), ops.vstack([x, x]), ops.stack([x, x], -1)],
    "triangles": lambda x: [ops.tril(x, -1), ops.triu(x, 2), ops.tri(4, 6, 1) * x],
}
ROWS = [
    *(Row(name, function, X, more=OTHER_BATCH) for name, function in FUNCTIONS.items()),
    Row("take", lambda x, i: [ops.take(x, i, 1), ops.take(x, i), ops.take_along_axis(x, i, 1)], X, PICKS),
    Row("unravel_index", lambda i: ops.unravel_index(ops.abs(i), (2, 3)), Fixed([4, -1, 0])),
]
test_rows = table(ROWS)
