import numpy as np
import tensorflow as tf

from oracle import Row, noise, table

X = noise(3, 4)


def while_(cond, body, *state, **options):
    return tf.while_loop(cond, body, state, **options)


def raw_if(condition):
    """tf.cond would squeeze and cast its predicate."""
    branches = [tf.function(lambda n=n: tf.constant(n)).get_concrete_function() for n in (1, 0)]
    return tf.raw_ops.If(
        cond=condition, input=[], Tout=[tf.int32], then_branch=branches[0], else_branch=branches[1]
    )


def nested_branches(x, p, q):
    return tf.cond(p, lambda: tf.cond(q, lambda: (x + 1, x), lambda: (x * 2, -x)), lambda: (x[:1], x))


def five_cases(x, index):
    return tf.switch_case(index, [lambda n=n: x * n for n in range(5)])


def stateful_cases(x, index):
    def checked():
        with tf.control_dependencies([tf.Assert(index > -9, [index])]):
            return x + 1

    return tf.switch_case(index, [checked, lambda: x])


def nested_loops(x, n):
    def outer(i, y):
        _, y = while_(lambda j, _: j < i, lambda j, z: (j + 1, z * 0.5 + tf.cast(j, tf.float32)), 0, y)
        return i + 1, tf.cond(i % 2 == 0, lambda: y + x, lambda: -y)

    return while_(lambda i, _: i < n, outer, 0, x)


def growing(x, n):
    shapes = tf.TensorShape([]), tf.TensorShape([None, None])
    body = lambda i, y: (i + 1, tf.concat([y, y[-1:] * 2], 0))
    _, y = while_(lambda i, _: i < n, body, 0, x, shape_invariants=shapes)
    return y, tf.shape(y), tf.reshape(y, [-1])


def size_of_a_later_round(x):
    def body(i, y):
        return i + 1, tf.cond(i > 0, lambda: tf.reshape(y, [2, 2])[0], lambda: tf.concat([y, y[:1]], 0))

    return while_(
        lambda i, _: i < 2, body, 0, x, shape_invariants=(tf.TensorShape([]), tf.TensorShape([None]))
    )


def swapping(x, y, n):
    return while_(lambda i, *_: i < n, lambda i, a, b: (i + 1, b, a), 0, x, y)


def dead_unsupported_state(x):
    unsupported = lambda y: tf.numpy_function(np.sort, [y], tf.float32, stateful=False)
    body = lambda i, y, z: (i + 1, y * 2, tf.reshape(unsupported(z), []))
    return while_(lambda i, *_: i < 3, body, 0, x, 0.0)[1]


def complex_state(x, p):
    z = tf.complex(x, x * 2)
    z = while_(lambda i, _: i < 2, lambda i, z: (i + 1, z * z), 0, z)[1]
    return tf.math.imag(tf.cond(p, lambda: z, lambda: z * z))


COUNTED = {"Loop": 1, "Less": 0, "And": 0}
ROWS = [
    Row(
        "if",
        lambda x, p: tf.cond(p, lambda: x + 1, lambda: x * x),
        X,
        True,
        more=[(X, False)],
        counts={"If": 1},
    ),
    Row("if_nested", nested_branches, X, True, False, more=[(X, True, True), (X, False, True)]),
    Row(
        "if_on_a_shape", lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: x[2], lambda: x[0]), X, more=[(X[:1],)]
    ),
    Row("if_same_result", lambda x, p: tf.cond(p, lambda: x, lambda: x), X, True, counts={"If": 0}),
    Row("if_of_two_ranks", lambda x, p: tf.cond(p, lambda: x, lambda: x[0]), X, True, more=[(X, False)]),
    Row("if_on_a_number", raw_if, 0.0, more=[(np.nan,), (-2.0,)]),
    Row("if_on_a_vector", raw_if, [False], more=[(np.zeros(0, bool),)]),
    Row("if_on_any_rank", lambda x: raw_if(tf.squeeze(x)), [0], more=[([3],), ([0, 0],), (np.int32([]),)]),
    Row("to_bool", lambda x: tf.raw_ops.ToBool(input=x), "", more=[("a",)]),
    Row("device_index", lambda x: x + tf.raw_ops.DeviceIndex(device_names=["GPU", "CPU"]), 1),
    Row("case", five_cases, X, 2, more=[(X, n) for n in (-1, 0, 1, 3, 4, 9)], counts={"If": 4}),
    Row("case_stateful", stateful_cases, X, 0, more=[(X, 1)]),
    Row(
        "while_counted",
        lambda x, n: while_(lambda i, _: i < n, lambda i, y: (i + 1, y * x), 2, x),
        X,
        5,
        more=[(X, 2), (X, -3)],
        counts=COUNTED,
    ),
    Row(
        "while_on_data",
        lambda x: while_(lambda y: tf.norm(y) < 50, lambda y: [y * 2], x),
        X,
        more=[(X * 99,)],
    ),
    Row(
        "while_with_a_limit",
        lambda x: while_(lambda y: tf.norm(y) < 50, lambda y: [y * 2], x, maximum_iterations=2),
        X,
        more=[(X * 10,), (X * 99,)],
    ),
    Row(
        "while_with_a_moving_end",
        lambda n: while_(lambda i, m: i < m, lambda i, m: (i + 1, m - 2), 0, n),
        10,
        more=[(0,)],
    ),
    Row("while_by_twos", lambda n: while_(lambda i: i < n, lambda i: [i + 2], 0), 7, more=[(0,)]),
    Row(
        "while_never",
        lambda x: while_(lambda i, _: i < 0, lambda i, y: (i + 1, -y), 0, x),
        X,
        counts={"Loop": 0},
    ),
    Row("while_nested", nested_loops, X, 4, more=[(X, 0), (X[:1], 1)], counts={"Loop": 2, "If": 1}),
    Row("while_growing", growing, X, 3, more=[(X, 0)]),
    Row("while_with_a_size_of_a_later_round", size_of_a_later_round, noise(3)),
    Row("while_swapping", swapping, X, -X, 3, more=[(X, X[:1], 1), (X, X[:1], 2)]),
    Row("while_with_dead_state", dead_unsupported_state, X),
    Row("complex_state", complex_state, X, True, more=[(X, False)], tolerance=1e-4),
]

test_rows = table(ROWS)
