import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, awkward, noise, table

X = noise(3, 4, 2)
REPEATED = Fixed([[0, 1], [2, 3], [0, 1], [0, 1], [2, 0]], [None, 2])
NO_CELLS = np.zeros((0, 2), np.int32)
UPDATES = noise(5, 2)
MANY = np.random.default_rng(0).integers(0, 3, (5000, 1), np.int32)
raw = tf.raw_ops
SCATTERS = [getattr(raw, f"TensorScatter{kind}") for kind in ("Update", "Add", "Sub", "Max", "Min")]


def all_scatters(x, cells, updates, **options):
    return [scatter(tensor=x, indices=cells, updates=updates, **options) for scatter in SCATTERS]


def update_slice(x, update):
    bounds = {"begin": [0, 3, 1], "end": [0, 0, 2], "strides": [1, -2, 1]}
    return raw.TensorStridedSliceUpdate(input=x, value=update, end_mask=1, shrink_axis_mask=4, **bounds)


ROWS = [
    Row(
        "scatter_nd_sums",
        lambda cells, updates: tf.scatter_nd(cells, updates, [3, 4, 2]),
        REPEATED,
        UPDATES,
        more=[[NO_CELLS, noise(0, 2)]],
    ),
    Row("scatter_nd_at_run_time", tf.scatter_nd, Fixed([[[1]], [[1]]]), noise(2, 1, 3), Fixed([2, 3])),
    Row("scatter_nd_of_flags", lambda cells, x: tf.scatter_nd(cells, x, [3, 4, 2]), REPEATED, UPDATES > 0),
    Row("duplicates", all_scatters, X, REPEATED, UPDATES, more=[[X, NO_CELLS, noise(0, 2)]]),
    Row("thousands_of_duplicates", all_scatters, np.zeros(3, np.int64), Fixed(MANY), np.arange(5000)),
    Row("constant_duplicates", lambda x, updates: all_scatters(x, REPEATED.array, updates), X, UPDATES),
    Row(
        "distinct_constant_cells",
        lambda x, updates: all_scatters(x, [[2, 1], [0, 3]], updates),
        X,
        noise(2, 2),
        counts={"ScatterND": 5, "Loop": 0},
    ),
    Row("nan", all_scatters, [np.nan, 1.0, 2.0], Fixed([[0], [1], [2], [2]]), [1.0, np.nan, np.nan, 5.0]),
    Row("nan_in_distinct_cells", lambda x, y: all_scatters(x, [[0], [1]], y), [np.nan, 1.0], [1.0, np.nan]),
    Row("halves", all_scatters, np.float16([1, 2]), Fixed([[1], [1]]), np.float16([0.5, 4])),
    Row("bytes_wrap", all_scatters, np.uint8([1, 200]), Fixed([[1], [1], [0]]), np.uint8([100, 7, 9])),
    Row("strings", tf.tensor_scatter_nd_update, ["a", "b"], Fixed([[1], [1]]), ["c", "d"]),
    Row(
        "strays_ignored",
        lambda *inputs: all_scatters(*inputs, bad_indices_policy="IGNORE"),
        X,
        Fixed([[0, 1], [-1, 3], [0, 4], [0, 1], [3, 0]], [None, 2]),
        UPDATES,
    ),
    Row(
        "non_aliasing_add",
        lambda x, cells, updates: raw.ScatterNdNonAliasingAdd(input=x, indices=cells, updates=updates),
        X,
        REPEATED,
        UPDATES,
    ),
    Row("update_slice", update_slice, X, noise(3, 2)),
    Row("update_slice_by_broadcast", update_slice, X, 7.0, more=[[noise(0, 4, 2), 7.0]]),
    Row("invert_permutation", tf.math.invert_permutation, [3, 0, 2, 1], more=[[np.int32([])]]),
    Row(
        "partition",
        lambda x, labels: tf.dynamic_partition(x, labels, 3),
        X,
        [2, 0, 2],
        more=[[X[:0], np.int32([])]],
    ),
    Row("partition_cells", lambda x: tf.dynamic_partition(x, tf.cast(x[..., 0] > 0, tf.int32), 2), X),
    Row("partition_by_scalar", lambda x, label: tf.dynamic_partition(x, label, 2), X, 1),
    Row(
        "stitch",
        lambda i, j, x, y: tf.dynamic_stitch([i, j], [x, y]),
        [[2, 0], [3, 2]],
        1,
        noise(2, 2, 3),
        noise(3),
    ),
    Row(
        "stitch_constant",
        lambda x, y: tf.dynamic_stitch([[2, 0], [1, 2]], [x, y]),
        noise(2, 3),
        noise(2, 3) + 1,
    ),
    Row(
        "parallel_stitch",
        lambda i, x: raw.ParallelDynamicStitch(indices=[i], data=[x]),
        [1, 0],
        noise(2, 3),
        more=[[np.int32([]), noise(0, 3)]],
    ),
    Row(
        "list_difference",
        lambda x, y: raw.ListDiff(x=x, y=y),
        [5, 1, 5, 2, 7],
        [2, 9, 2],
        more=[[[1], np.int32([])], [np.int32([]), np.int32([])]],
    ),
    Row("list_difference_of_floats", lambda x, y: raw.ListDiff(x=x, y=y), awkward(12), [-0.0, np.nan, 2.5]),
    Row("list_difference_of_strings", lambda x, y: raw.ListDiff(x=x, y=y), ["b", "", "a"], ["a"]),
]
test_rows = table(ROWS)
