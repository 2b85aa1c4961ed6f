import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, awkward, noise, table

raw = tf.raw_ops
TIES = np.float32([[1, 3, 3, 0, 3], [-2, -2, -2, -2, -2], [0, np.inf, 0, -np.inf, 5]])
EDGES = np.float32([[-1, 0, 0, 2.5], [-np.inf, 1, 1, 1]])
ROWS_OF_DATA = noise(6, 2)
NO_IDS = np.zeros(0, np.int32)
COUNTED = np.int32([[1, 1, 4, 9], [0, 3, 3, 3]])
KINDS = ("Sum", "Prod", "Max", "Min")


def sides(edges, x):
    return [tf.searchsorted(edges, x, "left"), tf.searchsorted(edges, x, "right", tf.int64)]


def unsorted(x, ids, count):
    return [getattr(raw, f"UnsortedSegment{op}")(data=x, segment_ids=ids, num_segments=count) for op in KINDS]


def in_order(x, ids):
    return [getattr(raw, f"Segment{op}")(data=x, segment_ids=ids) for op in (*KINDS, "Mean")]


@tf.function(jit_compile=True)  # only XLA has these
def in_order_with_count(x, ids):
    return [getattr(raw, f"Segment{op}V2")(data=x, segment_ids=ids, num_segments=6) for op in KINDS]


def of_chosen_rows(x, chosen, ids):
    functions = tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n
    return [function(x, chosen, ids, count) for function in functions for count in (None, 5)]


def bins(values, weights):
    return [
        tf.math.bincount(values, axis=-1),
        tf.math.bincount(values, weights, minlength=5, maxlength=5, axis=-1),
        tf.math.bincount(values, binary_output=True, axis=-1),
    ]


ROWS = [
    Row("top_k", lambda x: [tf.math.top_k(x, k) for k in (0, 1, 4)], TIES, more=[[noise(0, 5)]]),
    Row("top_computed_k", tf.math.top_k, TIES, 2),
    Row("top_k_with_narrow_indices", lambda x: tf.math.top_k(x, 2, index_type=tf.int16), TIES),
    Row(
        "sorting", lambda x: [tf.sort(x, 0), tf.argsort(x, stable=True), tf.argsort(x, 1, "DESCENDING")], TIES
    ),
    Row("sorting_integers", lambda x: [tf.sort(x), tf.argsort(x)], [3, -(2**31), 7, 2**31 - 1]),
    Row(
        "approximate_top_k",
        tf.function(lambda x: tf.math.approx_min_k(x, 2), jit_compile=True),
        Fixed(noise(2, 9)),
    ),
    Row("nth", lambda x: [raw.NthElement(input=x, n=1, reverse=flag) for flag in (False, True)], TIES),
    Row("search", sides, EDGES, awkward(2, 6), more=[[EDGES[:, :0], noise(2, 3)]]),
    Row("search_among_many", sides, np.sort(np.round(noise(2, 50), 1)), np.round(noise(2, 40), 1)),
    Row("buckets", lambda x: raw.Bucketize(input=x, boundaries=[-1, 0, 2.5]), awkward(3, 5)),
    Row("many_buckets", lambda x: raw.Bucketize(input=x, boundaries=list(range(40))), COUNTED * 5 - 1),
    Row("unique", tf.unique, [4, 1, 4, -7, 1], more=[[NO_IDS]]),
    Row("unique_floats", tf.unique_with_counts, np.float32([2, np.nan, 0, 2, np.nan, -0.0, np.inf])),
    Row("unique_strings", lambda x: tf.unique_with_counts(x, tf.int64), ["b", "", "b", "ü"]),
    Row("unique_rows", lambda x: raw.UniqueV2(x=x, axis=[0]), [[2, 1], [0, 5], [2, 1]]),
    Row("unique_columns", lambda x: raw.UniqueWithCountsV2(x=x, axis=[1]), TIES[:2]),
    Row("bincount", lambda x: raw.Bincount(arr=x, size=5, weights=NO_IDS), COUNTED, more=[[COUNTED[:0]]]),
    Row("bins_of_a_vector", bins, COUNTED[0], noise(4)),
    Row("bins_of_rows", bins, COUNTED, noise(2, 4)),
    Row("sparse_bins", lambda x: tf.math.bincount(tf.sparse.from_dense(x), minlength=3, axis=-1), COUNTED),
    Row(
        "ragged_bins",
        lambda x: tf.math.bincount(tf.RaggedTensor.from_row_lengths(x, [1, 0, 3]), axis=-1),
        COUNTED[0],
    ),
    Row(
        "histogram", lambda x: tf.histogram_fixed_width(x, [-1.0, 1.5], 5), [-9.0, -1.0, -0.5, 0.1, 1.5, 7.0]
    ),
    Row("unsorted_segments", unsorted, ROWS_OF_DATA, [3, 0, 3, -1, 0, 3], 5, more=[[noise(0, 2), NO_IDS, 2]]),
    Row("unsorted_integer_segments", unsorted, np.int64([2**60 + 1, 3, -5]), [1, 1, 2], 4),
    Row("segments_by_a_matrix_of_ids", unsorted, noise(2, 3, 2), [[0, 2, 0], [1, 1, 0]], 3),
    Row("segments_with_infinities", unsorted, [np.inf, 1.0, -np.inf, 2.0], [0, 0, 1, 2], 3),
    Row("segments", in_order, ROWS_OF_DATA, [0, 0, 2, 2, 2, 3], more=[[noise(0, 2), NO_IDS]]),
    Row("integer_segments", in_order, [7, -8, -3, -4, 5], [1, 1, 2, 2, 4]),
    Row("segments_with_a_count", in_order_with_count, ROWS_OF_DATA, [0, 0, 2, 2, 2, 3]),
    Row("segments_of_chosen_rows", of_chosen_rows, ROWS_OF_DATA, [5, 0, 0, 2], Fixed([0, 0, 0, 3])),
]

test_rows = table(ROWS)
