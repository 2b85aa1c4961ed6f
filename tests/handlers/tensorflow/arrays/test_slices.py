import itertools

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from oracle import Fixed, Row, noise, table

X = noise(3, 4, 5)
OTHER_SIZES = [[noise(2, 7, 3)]]
WORDS = [["a", "b", "c"], ["", "é", "f"]]
raw = tf.raw_ops
BOUNDS = [None, -9, -5, -1, 0, 2, 5, 2**31 - 1]


def all_spans(x):
    return [x[start:end:step] for start, end, step in itertools.product(BOUNDS[::2], BOUNDS[1::2], (2, -1))]


def masked(**masks):
    return lambda x: raw.StridedSlice(input=x, begin=[1, -1, 2], end=[3, 0, -1], strides=[1, -2, 1], **masks)


ROWS = [
    Row("spans", all_spans, noise(5), more=[[noise(0)], [noise(1)], [noise(12)]]),
    Row("open_ends", lambda x: [x[:2], x[-2:], x[::-1], x[:-9:-1], x[9::-2], x[:0:-1]], X, more=OTHER_SIZES),
    Row("whole", lambda x: x[:, 0:, ...] + 1, X, counts={"Slice": 0}),
    Row("one_slice_for_all_axes", lambda x: x[1:, ::2, :-1], X, counts={"Slice": 1}),
    Row("picks", lambda x: [x[0], x[-1, 1], x[:, -1, -2], x[1, 1:3, 2], x[-1, -1, -1]], X, more=OTHER_SIZES),
    Row("ellipsis", lambda x: [x[..., 1], x[1, ...], x[0, ..., 1:], x[0, 1, ..., 2]], X, more=OTHER_SIZES),
    Row(
        "new_axes",
        lambda x: [
            x[..., None, None],
            x[None, ..., None, -1],
            x[:, None, 1, ..., None],
            x[-1, None, ..., 1::2],
        ],
        X,
    ),
    Row("new_axis_of_scalar", lambda x: [x[None], x[...], x[None, ..., None]], 2.0),
    Row("begin_and_end_masks", masked(begin_mask=0b011, end_mask=0b110), X),
    Row("new_axis_beats_shrink", masked(new_axis_mask=0b001, shrink_axis_mask=0b101), X),
    Row("ellipsis_beats_new_axis", masked(ellipsis_mask=0b001, new_axis_mask=0b101), X),
    Row("shrink_beats_begin_mask", masked(begin_mask=0b101, shrink_axis_mask=0b101), X),
    Row("mask_bits_past_the_end", masked(new_axis_mask=0b11000, shrink_axis_mask=0b1000), X),
    Row(
        "bounds_at_run_time",
        lambda x, start, end, step: [x[start:end:step], x[start::step], x[:end:step], x[::step]],
        noise(5),
        1,
        4,
        2,
        more=[[noise(5), *span] for span in itertools.product((-7, -5, 0, 4, 9), (-7, -1, 0, 9), (-2, 1))],
    ),
    Row("largest_end_backward", lambda x, end: x[3:end:-1], noise(5), 2**31 - 1, more=[[noise(5), -(2**31)]]),
    Row("picks_at_run_time", lambda x, i, j: [x[i, :, j], x[..., i, j], x[i, None, 1]], X, -1, 2),
    Row("bounds_from_shapes", lambda x: x[: tf.shape(x)[0] - 1, tf.shape(x)[1] // 2 :], X, more=OTHER_SIZES),
    Row("vectors_of_bounds", tf.strided_slice, X, Fixed([0, 3]), [2, 0], [1, -2]),
    Row("unknown_rank", lambda x: [x[..., 1:, 0], x[0, ..., None]], Fixed(X, tf.TensorShape(None))),
    Row("strings_and_flags", lambda x, y: [x[::-1, 1:], x[1, 1], y[..., ::-2]], WORDS, X > 0),
    Row("slice", lambda x: [tf.slice(x, [1, 0, 2], [-1, 2, 1]), tf.slice(x, [0, 4, 0], [2, 0, -1])], X),
    Row("slice_at_run_time", tf.slice, X, [1, 0, 2], [-1, 2, 0], more=[[X, [3, 1, 0], [-1, -1, 5]]]),
    Row(
        "slice_partly_known",
        lambda x, n: [tf.slice(x, [n, 0, 1], [1, -1, n]), tf.slice(x, [0, 0, 1], [-1, n - 3, -1])],
        X,
        2,
    ),
    Row("slice_of_scalar", lambda x: tf.slice(x, np.int32([]), np.int32([])), 1.0),
    Row(
        "window",
        lambda x, starts: xla.dynamic_slice(x, starts, [2, 4, 1]),
        X,
        [1, 0, 2],
        more=[[X, [-3, 2, 9]]],
    ),
    Row(
        "update_window",
        xla.dynamic_update_slice,
        X,
        noise(2, 4, 1),
        [1, 0, 2],
        more=[[X, noise(2, 3, 2), [-3, 2, 9]], [X, noise(0, 1, 1), [1, 1, 1]]],
    ),
    Row(
        "update_of_a_cache",
        lambda x, update, i: xla.dynamic_update_slice(x, update, [0, i, 0]),
        Fixed(X),
        Fixed(noise(3, 1, 5)),
        2,
        counts={"Slice": 2, "Concat": 1},
    ),
    Row("reverse", lambda x: [tf.reverse(x, axes) for axes in ([0], [-1, 1], np.int32([]))], X),
    Row("reverse_empty", lambda x: tf.reverse(x, [0, 1]), noise(0, 3)),
    Row("reverse_at_run_time", tf.reverse, X, [0, -1], more=[[X, [1]], [X, np.int32([])]]),
    Row("reverse_by_flags", lambda x: raw.Reverse(tensor=x, dims=[True, False, True]), X),
]
test_rows = table(ROWS)
