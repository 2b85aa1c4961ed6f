import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_oracle import JaxRow, TextRow, ints, jax_table, main
from oracle import awkward, noise

X, CUBE = noise(5, 6), noise(3, 4, 5)
AT = ints(1, -2, 9, -7, 1)
ANY, FIRST = ["n, m", "k"], ["n + 1, _, _", "k"]


def windows_scattered(x, at):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
    return lax.scatter_add(
        x, jnp.stack([at, at[::-1] + 1], 1), jnp.ones((at.shape[0], 2, 3)), numbers, mode="drop"
    )


def scan_with_more_rounds_than_rows(x):
    def step(state):
        i, rows = state
        row = lax.dynamic_slice(x, (i, 0), (1, 6), allow_negative_indices=False) + i
        return i + 1, lax.dynamic_update_slice(rows, row[:, :4], (i, 0), allow_negative_indices=False)

    return lax.while_loop(lambda state: state[0] < 7, step, (0, x[:3]))[1]


JAX_ROWS = [
    JaxRow(
        "arrangements",
        lambda x: (
            x.transpose(2, 0, 1).reshape(-1, x.shape[1]),
            jnp.flip(x, (0, 2)),
            jnp.concatenate([x, x * 2], 1),
        ),
        CUBE,
        shapes="n, m, _",
    ),
    JaxRow(
        "broadcasts",
        lambda x: (jnp.broadcast_to(x[:, None], (2, x.shape[0], 3, 6)), jnp.ones_like(x)),
        X,
        shapes="n, _",
    ),
    JaxRow("implicit_broadcasts", lambda x: x * x[:, :1] + jnp.exp(x[0]) - 2, X, shapes="n, m", Expand=0),
    JaxRow(
        "iota",
        lambda x: (jnp.tril(x), lax.broadcasted_iota(np.uint8, x.shape, 1), x.shape[0] // 2),
        X,
        shapes="n, m",
    ),
    JaxRow(
        "nothing", lambda x: (lax.erfc(x[:0]), x[:0].sum(0), x[:, :0] @ x[:0], jnp.concatenate([x[:0], x])), X
    ),
    JaxRow("slices", lambda x: (x[1:, ::2], x[:-1], x[::-2]), X, shapes="n + 2, _"),
    JaxRow("split", lambda x: jnp.split(x, 2, 1), X, shapes="n, _", Shape=0),
    JaxRow("pad", lambda x: lax.pad(x, x[0, 0], [(1, -1, 2), (-7, 8, 0)]), X, shapes="n, m"),
    JaxRow(
        "pad_by_sizes",
        lambda x: lax.pad(x, 0.5, [(x.shape[1], 0, 1), (0, 1 - x.shape[0], 0)]),
        X,
        shapes="n, n + 1",
    ),
    JaxRow(
        "dynamic_slice_is_clamped",
        lambda x, at: [lax.dynamic_slice(x, (at[i], at[i + 1]), (2, x.shape[1] - 1)) for i in range(3)],
        X,
        AT,
        shapes=["n + 1, m + 1", "_"],
    ),
    JaxRow(
        "dynamic_update_slice_is_clamped",
        lambda x, at: [lax.dynamic_update_slice(x, -x[:2, 1:], (at[i], at[i + 1])) for i in range(3)],
        X,
        AT,
        shapes=["n + 1, m + 1", "_"],
    ),
    JaxRow("embedding", lambda x, at: x[at], X, AT, shapes=["_, _", "k"], Gather=1, GatherND=0, Transpose=0),
    JaxRow("take_fills", lambda x, at: jnp.take(x, at, 1), X, AT, shapes=ANY, Transpose=0),
    JaxRow(
        "several_indices", lambda x, at: (x[at, :, at[::-1]], x[1:, at[:, None], at]), CUBE, AT, shapes=FIRST
    ),
    JaxRow("take_along_axis", lambda x: jnp.take_along_axis(x, jnp.argsort(x, 1), 1), CUBE, shapes="n, m, _"),
    JaxRow(
        "gathered_windows",
        lambda x, at: jax.vmap(lambda k: lax.dynamic_slice(x, (k, 1, k + 1), (2, 2, 5)))(at),
        CUBE,
        AT,
        shapes=FIRST,
    ),
    JaxRow("scatter_set", lambda x, at: x.at[at].set(7), X, AT, shapes=ANY),
    JaxRow("scatter_add", lambda x, at: x.at[:, at].add(x[:, at]), X, AT, shapes=ANY, Loop=0),
    JaxRow("scatter_multiply", lambda x, at: x.at[at, at].multiply(3), X, AT, shapes=ANY),
    JaxRow(
        "scatter_extremes", lambda x, at: (x.at[at].max(x[::-1]), x.at[at].min(x[::-1])), awkward(5, 6), AT
    ),
    JaxRow("scatter_with_a_body", lambda x, at: x.at[at].apply(jnp.sin), X, AT, shapes=ANY, Loop=1),
    JaxRow("scatter_of_windows", windows_scattered, X, ints(0, 2, 4, -1, 1), shapes=["n + 1, m + 2", "k"]),
    JaxRow("scatter_in_a_batch", jax.vmap(lambda row, k: row.at[k].add(1)), X, AT, shapes=["n, m", "n"]),
    JaxRow("scatter_of_booleans", lambda x, at: (x > 0).at[at].max(True), X, AT),
    JaxRow(
        "case",
        lambda x, at: [lax.switch(i, [jnp.sin, lambda y: y * x, jnp.abs], x) for i in at[:3]],
        X,
        AT,
        shapes=["n, m", "_"],
    ),
    JaxRow(
        "while",
        lambda x: lax.while_loop(lambda y: abs(y).max() < 50, lambda y: y * 2 + x, x),
        X,
        shapes="n, m",
    ),
    JaxRow(
        "scan",
        lambda x: [
            lax.scan(lambda c, row: (c + row, c * row), x[0], x, reverse=back) for back in (False, True)
        ],
        CUBE,
        shapes="n + 1, m, _",
        Loop=2,
        Concat=0,
    ),
    JaxRow(
        "nested_scans", lambda x: lax.map(lambda m: lax.map(jnp.cumsum, m) + x[0], x), CUBE, shapes="n, m, _"
    ),
    JaxRow("scan_with_more_rounds_than_rows", scan_with_more_rounds_than_rows, X),
    JaxRow("hints", lambda x: lax.optimization_barrier(jax.checkpoint(jnp.sin)(x)), X, Sin=1),
    TextRow(
        "tuples_if_and_map",
        main(
            ["5x6xf32", "i1"],
            """%t = stablehlo.tuple %a, %b : tuple<tensor<5x6xf32>, tensor<i1>>
            %p = stablehlo.get_tuple_element %t[1] : (tuple<tensor<5x6xf32>, tensor<i1>>) -> tensor<i1>
            %r0 = "stablehlo.if"(%p) ({ stablehlo.return %a : tensor<5x6xf32> }, {
                %n = stablehlo.negate %a : tensor<5x6xf32>
                stablehlo.return %n : tensor<5x6xf32> }) : (tensor<i1>) -> tensor<5x6xf32>
            %r1 = "stablehlo.map"(%a, %r0) ({ ^bb0(%x: tensor<f32>, %y: tensor<f32>):
                %s = stablehlo.subtract %x, %y : tensor<f32>
                stablehlo.return %s : tensor<f32> }) {dimensions = array<i64: 0, 1>}
                : (tensor<5x6xf32>, tensor<5x6xf32>) -> tensor<5x6xf32>
            %r2 = stablehlo.broadcast %a, sizes = [2] : (tensor<5x6xf32>) -> tensor<2x5x6xf32>
            %r3 = stablehlo.broadcast_in_dim %a, dims = [2, 0] : (tensor<5x6xf32>) -> tensor<6x2x5xf32>""",
            ["5x6xf32", "5x6xf32", "2x5x6xf32", "6x2x5xf32"],
        ),
        X,
        np.array(False),
    ),
    TextRow(
        "scatter_of_two",
        main(
            ["5xf32", "5xi32"],
            """%i = stablehlo.constant dense<[[1], [3], [1], [7], [0]]> : tensor<5x1xi32>
            %r0, %r1 = "stablehlo.scatter"(%a, %b, %i, %a, %b) ({
                ^bb0(%x: tensor<f32>, %k: tensor<i32>, %y: tensor<f32>, %l: tensor<i32>):
                %s = stablehlo.add %x, %y : tensor<f32>
                %m = stablehlo.maximum %k, %l : tensor<i32>
                stablehlo.return %s, %m : tensor<f32>, tensor<i32> }) {scatter_dimension_numbers =
                #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0],
                index_vector_dim = 1>} : (tensor<5xf32>, tensor<5xi32>, tensor<5x1xi32>, tensor<5xf32>,
                tensor<5xi32>) -> (tensor<5xf32>, tensor<5xi32>)""",
            ["5xf32", "5xi32"],
        ),
        noise(5),
        AT,
    ),
]
test_rows = jax_table(JAX_ROWS)
