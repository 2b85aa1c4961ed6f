import keras
import numpy as np
import tensorflow as tf

from oracle import AWKWARD, Row, noise, table

bits = tf.bitwise
WORDS = np.int32([0, 1, -1, 5, -6, 2**31 - 1, -(2**31), 123456789])
FLOATS = np.float32([*AWKWARD, 1e-42, 3e38, 1.1754944e-38, 0.1, -1234.5])
SHIFTS = np.int32([0, 1, 7, 31, 32, 70, -2])


def combinations(x, y):
    return [bits.bitwise_and(x, y), bits.bitwise_or(x, y), bits.bitwise_xor(x, y), bits.invert(x)]


def shifts(x, y):
    return [bits.left_shift(x, y), bits.right_shift(x, y)]


ROWS = [
    Row("combinations", combinations, WORDS[:, None], WORDS[None]),
    Row("wide_combinations", combinations, np.int64(WORDS)[:, None] * 2**32 + 9, np.int64(WORDS)[None]),
    Row("shifts", shifts, WORDS[:, None], SHIFTS[None]),
    Row("wide_shifts", shifts, np.int64(WORDS)[:, None] * 2**32 + 9, np.int64(SHIFTS)[None]),
    Row("unsigned_shifts", shifts, WORDS.astype(np.uint8)[:, None], SHIFTS.astype(np.uint8)[None]),
    Row("population_count", lambda x: tf.raw_ops.PopulationCount(x=x), WORDS),
    Row("bitcast_integers", lambda x: [tf.bitcast(x, t) for t in ("uint32", "int8", "uint16")], WORDS),
    Row("bitcast_joins", lambda x: tf.bitcast(x, "int64"), WORDS.reshape(4, 2)),
    Row("bits_of_floats", lambda x: [tf.bitcast(x, "int32"), tf.bitcast(x, "uint8")], FLOATS),
    Row("bits_of_float64", lambda x: tf.bitcast(x, "int64"), np.float64([*AWKWARD, 1e-310, 1.7e308, 0.1])),
    Row("bits_of_float16", lambda x: tf.bitcast(x, "int16"), np.float16([*AWKWARD, 1e-6, 65504])),
    Row("floats_of_bits", lambda x: tf.bitcast(x, "float32"), FLOATS.view(np.int32), tolerance=0),
    Row(
        "float64_of_bits",
        lambda x: tf.bitcast(x, "float64"),
        noise(3, dtype="d")[:, None].view("u1"),
        tolerance=0,
    ),
    Row("sign_bit", keras.ops.signbit, FLOATS, counts={"Log": 0, "BitwiseAnd": 0, "Where": 0}),
    Row("keras_argmax", lambda x: keras.ops.argmax(x, 1), [[-0.0, 0.0, -1.0], [1, 3, 3]], counts={"Log": 0}),
    Row("sign_of_changed_bits", lambda x: tf.bitcast(x, "int32") - 1 < 0, FLOATS),
    Row(
        "sign_of_a_choice",
        lambda x: [tf.where(x > 0, *pair) < 0 for pair in [(-1, 0), (-1, -2), (0, -1)]],
        WORDS,
    ),
    Row("next_after", tf.math.nextafter, FLOATS[2:12, None], FLOATS[None, :12], tolerance=0),
]

test_rows = table(ROWS)
