import numpy as np
import tensorflow as tf

from oracle import Row, noise, table

VALUES, LENGTHS = noise(6), [2, 0, 3, 1]
NOTHING = [[noise(0), [0, 0]], [noise(0), np.int32([])]]
raw = tf.raw_ops


def ragged(values, *lengths):
    return tf.RaggedTensor.from_nested_row_lengths(
        values, [tf.cast(n, tf.int64) for n in lengths], validate=False
    )


def parts(x):
    if isinstance(x, tf.SparseTensor):
        return x.indices, x.values, x.dense_shape
    return (x.flat_values, x.nested_row_splits) if isinstance(x, tf.RaggedTensor) else x


def from_row_numbers(values, rows, count):
    return tf.RaggedTensor.from_value_rowids(values, rows, count, validate=False).to_tensor(-1.0)


def through_a_variant(values, lengths):
    packed = ragged(values, lengths)._to_variant(batched_input=True)
    return parts(tf.RaggedTensor._from_variant(packed, tf.float32, 1, 0))


ROWS = [
    Row("to_tensor", lambda x, n: ragged(x, n).to_tensor(), VALUES, LENGTHS, more=NOTHING),
    Row(
        "to_tensor_of_given_shape",
        lambda x, n: [
            ragged(x, n).to_tensor(9.0, shape=shape) for shape in ([None, 2], [6, 5], [1, None], [0, 0])
        ],
        VALUES,
        LENGTHS,
        more=NOTHING,
    ),
    Row("to_tensor_of_vectors", lambda x, n: ragged(x, n).to_tensor([7.0, 8.0]), noise(6, 2), LENGTHS),
    Row("to_tensor_nested", lambda x, m, n: ragged(x, m, n).to_tensor(), VALUES, [3, 0, 1], LENGTHS),
    Row(
        "splits_of_row_numbers",
        lambda x, rows: ragged(
            tf.RaggedTensor.from_value_rowids(x, rows, 5, validate=False), [2, 3]
        ).to_tensor(),
        VALUES,
        np.int64([0, 0, 2, 2, 2, 3]),
    ),
    Row("to_tensor_of_strings", lambda x, n: ragged(x, n).to_tensor(), ["a", "b", "c"], [1, 2]),
    Row(
        "from_row_numbers",
        from_row_numbers,
        VALUES,
        [0, 0, 2, 2, 2, 3],
        5,
        more=[[noise(0), np.int32([]), 2]],
    ),
    Row("to_sparse", lambda x, n: parts(ragged(x, n).to_sparse()), VALUES, LENGTHS, more=NOTHING),
    Row(
        "to_sparse_nested",
        lambda x, m, n: parts(ragged(x, m, n).to_sparse()),
        noise(6, 2, 1),
        [3, 0, 1],
        LENGTHS,
    ),
    Row(
        "gather",
        lambda x, n, i: parts(tf.gather(ragged(x, n), i)),
        noise(6, 2),
        LENGTHS,
        [2, 1, 2, 0],
        more=[[noise(6, 2), LENGTHS, np.int32([])]],
    ),
    Row(
        "gather_nested",
        lambda x, m, n, i: [parts(tf.gather(ragged(x, m, n), j)) for j in (i, i[0, 0])],
        VALUES,
        [3, 0, 1],
        LENGTHS,
        [[0, 2], [1, 0]],
    ),
    Row("range", lambda *x: parts(tf.ragged.range(*x)), [0, 5, 8, 2], [3, 3, -1, 9], [1, 1, -4, 3]),
    Row(
        "fill_empty_rows",
        lambda rows, x: raw.RaggedFillEmptyRows(value_rowids=rows, values=x, nrows=5, default_value=9.0),
        np.int64([0, 0, 2, 2, 2, 3]),
        VALUES,
    ),
    Row("range_of_scalars", lambda x: parts(tf.ragged.range(x)), 3, more=[[0]]),
    Row("range_of_floats", lambda *x: parts(tf.ragged.range(*x)), 0.5, [2.0, 0.0, 1.0], 0.25),
    Row("from_tensor", lambda x, n: parts(tf.RaggedTensor.from_tensor(x, n)), noise(4, 3), LENGTHS),
    Row("variant", through_a_variant, VALUES, LENGTHS),
    Row(
        "map_over_rows",
        lambda x, n: tf.map_fn(tf.reduce_sum, ragged(x, n), fn_output_signature=tf.float32),
        VALUES,
        LENGTHS,
    ),
]
test_rows = table(ROWS)
