import numpy as np
import tensorflow as tf

from oracle import Row, awkward, noise, table

X = awkward(3, 4)
PADS = [[2, 0], [1, 3]]
NO_PADS = np.zeros((0, 2), np.int32)
MODES = ("CONSTANT", "REFLECT", "SYMMETRIC")
TYPES = [X > 0, *(np.arange(-6, 6).reshape(3, 4).astype(t) for t in ("u1", "i2", "i8", "f2", "f8"))]

ROWS = [
    Row("zeros", lambda x: tf.pad(x, PADS), X, more=[[noise(0, 2)], [noise(0, 0)]], counts={"Pad": 1}),
    Row("fill", lambda x: [1 / tf.pad(x, PADS, constant_values=c) for c in (-0.0, 2.0, np.nan)], X),
    Row("at_run_time", lambda x, pads, c: tf.pad(x, pads, constant_values=c), X, PADS, -1.0),
    Row("scalar", lambda x: [tf.pad(x, NO_PADS, mode) for mode in MODES], 1.0),
    Row("mirrors", lambda x: [tf.pad(x, PADS, mode) for mode in MODES[1:]], X, more=[[noise(5, 6)]]),
    Row("mirrors_of_nothing", lambda x: tf.pad(x, [[0, 0], [1, 1]], "SYMMETRIC"), noise(0, 3)),
    Row("mirror_of_the_whole", lambda x: tf.pad(x, [[3, 3], [0, 4]], "SYMMETRIC"), X),
    Row("mirror_of_the_edge", lambda x: tf.pad(x, [[1, 0], [1, 1]], "SYMMETRIC"), X, counts={"Pad": 1}),
    Row("mirrors_at_run_time", lambda x, pads: [tf.pad(x, pads, mode) for mode in MODES[1:]], X, PADS),
    Row("other_types", lambda *xs: [tf.pad(x, PADS, mode) for x in xs for mode in MODES[:2]], *TYPES),
    Row("large_integers", lambda x: tf.pad(x, [[1, 1]], constant_values=2**60 + 1), np.int64([2**62 + 1])),
    Row(
        "strings",
        lambda x: [tf.pad(x, [[1, 2]], constant_values="?"), *(tf.pad(x, [[1, 1]], mode) for mode in MODES)],
        ["a", "é"],
    ),
]
test_rows = table(ROWS)
