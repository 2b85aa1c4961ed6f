import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_oracle import JaxRow, TextRow, ints, jax_table, main
from oracle import awkward, noise

X, ODD, IMAGES = noise(5, 6), awkward(5, 6), noise(2, 7, 8, 3)
TIES = np.float32([[2, 1, 2, 0, -0.0, 1], [np.inf, np.nan, 3, np.nan, -np.inf, 3], [-np.inf] * 6])
ANY_SIZE = "n, h + 4, w + 4, _"


def pool(initial, op, *window, **dilations):
    return lambda x: lax.reduce_window(x, x.dtype.type(initial), op, *window, **dilations)


def sum_and_maximum(x):
    return lax.reduce((x, x * 2), (0.0, -np.inf), lambda p, q: (p[0] + q[0], jnp.maximum(p[1], q[1])), (1,))


def maximum_and_its_place(x):
    pick = lambda p, q: tuple(jnp.where(p[0] >= q[0], a, b) for a, b in zip(p, q))
    places = lax.broadcasted_iota(np.int32, x.shape, 1)
    return lax.reduce_window((x, places), (-np.inf, -1), pick, (2, 3), (1, 2), "SAME")


def pool_gradient(window, strides, padding):
    def gradient(x):
        y, backward = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, padding), x)
        return backward(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) + 1)

    return gradient


# Ties, a NaN, and a window of only -infinity.
TO_SELECT = np.float32([[[1, 1, 0, np.nan, 2], [1, 3, 3, 0, 2], [-np.inf, -np.inf, 5, 5, 4]]] * 2)

JAX_ROWS = [
    JaxRow(
        "pool_gradient", pool_gradient((1, 2, 3), (1, 1, 2), "VALID"), TO_SELECT, shapes="n, h + 1, w + 2"
    ),
    JaxRow("padded_pool_gradient", pool_gradient((1, 1, 2), (1, 2, 2), "SAME"), TO_SELECT),
    TextRow(
        "select_and_scatter_never_selects_the_padding",
        main(
            ["6xf32", "5xf32", "f32"],
            """%r0 = "stablehlo.select_and_scatter"(%a, %b, %c) ({
                ^bb0(%x: tensor<f32>, %y: tensor<f32>):
                %stays = stablehlo.compare LE, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
                stablehlo.return %stays : tensor<i1>
            }, {
                ^bb0(%x: tensor<f32>, %y: tensor<f32>):
                %sum = stablehlo.add %x, %y : tensor<f32>
                stablehlo.return %sum : tensor<f32>
            }) {window_dimensions = array<i64: 3>, window_strides = array<i64: 2>,
                padding = dense<[[4, 2]]> : tensor<1x2xi64>}
                : (tensor<6xf32>, tensor<5xf32>, tensor<f32>) -> tensor<6xf32>""",
            ["6xf32"],
        ),
        np.float32([3, 1, 1, np.nan, 2, 4]),
        noise(5),
        np.float32(1),
    ),
    JaxRow("plain", lambda x: (x.sum(0), x.max(1), x.min((0, 1)), x.prod(0)), ODD, shapes="n, m", Loop=0),
    JaxRow("integers", lambda x: (x.sum(0), x.max(1), x.prod(0)), (X * 4).astype(np.int32), shapes="n, m"),
    JaxRow("booleans", lambda x: ((x > 1).any(0), (x > -1).all(1), (x[:0] > 0).all(0)), X),
    JaxRow("an_initial_value", lambda x: lax.reduce(x, 0.5, lax.max, (0,)), X, shapes="n, m"),
    JaxRow(
        "a_body_of_its_own",
        lambda x: lax.reduce(x, np.int32(0), lax.bitwise_xor, (0, 1)),
        (X * 99).astype(np.int32),
        shapes="n, m",
    ),
    JaxRow("two_at_once", sum_and_maximum, X[:, :3], shapes="n, m"),
    JaxRow(
        "argmax",
        lambda x: (jnp.argmax(x, 1), jnp.argmin(x, 1), jnp.argmax(x, 0)),
        TIES,
        shapes="n, m",
        Loop=0,
    ),
    JaxRow("argmax_of_integers", lambda x: jnp.argmax(x), ints(1, 5, 5), ArgMax=1, Where=0),
    JaxRow(
        "cumsum", lambda x: (jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)), X, shapes="n, m", CumSum=2
    ),
    JaxRow(
        "running_totals",
        lambda x: (jnp.cumprod(x, 1), lax.cummax(x, 0, True), lax.cumlogsumexp(x, 1)),
        X,
        shapes="n, m",
    ),
    JaxRow(
        "max_pool",
        pool(-np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        IMAGES,
        shapes=ANY_SIZE,
        MaxPool=1,
        Pad=0,
    ),
    JaxRow(
        "sum_pool",
        pool(0, lax.add, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
        IMAGES,
        shapes=ANY_SIZE,
        Conv=1,
    ),
    JaxRow(
        "channels_first",
        pool(-np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 1), "VALID"),
        IMAGES,
        MaxPool=1,
        Transpose=0,
    ),
    JaxRow("min_pool", pool(np.inf, lax.min, (2, 2), (1, 2), [(1, 0), (0, 3)]), X, shapes="n, m"),
    JaxRow("a_window_on_every_axis", pool(0, lax.add, (2, 2, 2, 2), (1, 2, 3, 1), "SAME"), IMAGES),
    JaxRow(
        "dilated_windows",
        pool(0, lax.add, (2, 3), (1, 2), [(2, -1), (0, 1)], base_dilation=(2, 1), window_dilation=(1, 2)),
        X,
        shapes="n + 1, m + 4",
    ),
    JaxRow("windows_with_a_body", maximum_and_its_place, X),
    JaxRow(
        "sort",
        lambda x: (jnp.sort(x), jnp.argsort(x, 0), jnp.argsort(x, descending=True)),
        TIES,
        shapes="n, m",
    ),
    JaxRow("sort_of_integers", jnp.sort, ints(3, -1, 3, 0), TopK=1),
    JaxRow("sort_by_two_keys", lambda x, y: lax.sort((x, y, -y), num_keys=2), TIES, ODD[:3], shapes="n, m"),
    JaxRow(
        "top_k",
        lambda x: lax.top_k(x, 3),
        np.float32([[2, 1, 2, 5], [1, np.nan, 3, 3]]),
        shapes="n, m + 2",
        TopK=1,
    ),
    JaxRow("top_k_of_any_size", lambda x: lax.top_k(x, x.shape[0]), X, shapes="n, n + 1"),
    JaxRow(
        "approximate_top_k",
        lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, x.shape[0] - 2, 0)),
        X,
        shapes="n + 2, m + 1",
    ),
    TextRow(
        "sort_with_a_comparator",
        main(
            ["3x6xf32"],
            """%r0 = "stablehlo.sort"(%a) ({ ^bb0(%x: tensor<f32>, %y: tensor<f32>):
                %p = stablehlo.abs %x : tensor<f32>
                %q = stablehlo.abs %y : tensor<f32>
                %c = stablehlo.compare GT, %p, %q : (tensor<f32>, tensor<f32>) -> tensor<i1>
                stablehlo.return %c : tensor<i1> }) {dimension = 1 : i64, is_stable = true}
                : (tensor<3x6xf32>) -> tensor<3x6xf32>""",
            ["3x6xf32"],
        ),
        np.round(X[:3] * 2),
    ),
    TextRow(
        "the_old_top_k",
        main(
            ["5x6xf32"],
            """%r0, %r1 = stablehlo.custom_call @mhlo.topk(%a) {mhlo.attributes = {k = 2 : i64},
                mhlo.version = 1 : i64}
                : (tensor<5x6xf32>) -> (tensor<5x2xf32>, tensor<5x2xi32>)""",
            ["5x2xf32", "5x2xi32"],
        ),
        X,
        like=lambda x: lax.top_k(x, 2),
    ),
]
test_rows = jax_table(JAX_ROWS)
