import numpy as np
import pytest

from flow2onnx.builder.builder import END
from flow2onnx.optimizer import optimize
from graphs import built, optimized_counts, weights

SHAPE = ["n", "steps", 4]


def normalized(b, x):
    return b.op("LayerNormalization", x, weights(4), weights(4, seed=1), axis=2)


def feed_forward(b, x):
    return b.op("Tanh", x @ weights(4, 6) + weights(6)) @ weights(6, 4)


def norm_last(b, x):
    return normalized(b, x + feed_forward(b, x))


def norm_first(b, x):
    return x + feed_forward(b, normalized(b, x))


def first(b, x):
    return b.gather(x, 0, 1)


def last(b, x):
    return b.slice(x, [-1], [2**62], [1])


def at_a_computed_position(b, x):
    return b.gather(x, b.dim(b.model.graph.inputs[0], 0) - 1, 1)


def rows_of_products(build, shape=SHAPE):
    """Check the numbers, and return for each product how many rows of a sequence it computes."""
    assert optimized_counts(build, shape)
    b = built(build, shape)
    optimize(b)
    products = [node.output for node in b.model.graph.nodes if node.op in ("Gemm", "MatMul")]
    return [
        "one" if each.rank == 2 or each.shape[1] != b.model.graph.inputs[0].shape[1] else "all"
        for each in products
    ]


@pytest.mark.parametrize("pick", [first, last, at_a_computed_position])
@pytest.mark.parametrize("block", [norm_last, norm_first])
def test_only_the_picked_row_is_computed(block, pick):
    assert rows_of_products(lambda b, x: pick(b, block(b, x)), ["n", 7, 4]) == ["one", "one"]


def test_a_bias_for_each_position_is_picked_too():
    build = lambda b, x: b.gather(feed_forward(b, x) + weights(3, 4), -2, 1)
    assert rows_of_products(build, ["n", 3, 4]) == ["one", "one"]


def test_a_slice_may_have_int32_bounds():
    bounds = [np.array([each], np.int32) for each in (0, 1, 1)]
    build = lambda b, x: b.op("Slice", feed_forward(b, x), *bounds)
    assert rows_of_products(build, ["n", 7, 4]) == ["one", "one"]


def test_the_picked_range_may_be_empty():
    build = lambda b, x: b.slice(norm_last(b, x), [4], [5], [1])  # there are 3 steps in the first run
    assert rows_of_products(build) == ["one", "one"]


@pytest.mark.parametrize("steps", [7, "steps"])
@pytest.mark.parametrize("bounds", [(1, END, 1), (0, -1, 1), (-1, -END, -1)], ids=["1:", ":-1", "::-1"])
def test_a_slice_that_keeps_most_rows_stays_behind_the_products(bounds, steps):
    start, end, step = ([each] for each in bounds)
    b = built(lambda b, x: b.slice(norm_first(b, x), start, end, [1], step), ["n", steps, 4])
    optimize(b)
    assert [node for node in b.model.graph.nodes if node.op == "Slice"] == [b.model.graph.outputs[0].node]


def test_a_product_does_not_move_into_a_subgraph():
    def build(b, x):
        y = feed_forward(b, x)
        return b.cond(b.dim(x, 0) > 3, lambda: [first(b, y)], lambda: [first(b, x)])[0]

    assert rows_of_products(build) == ["all", "all"]


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: first(b, b.op("Softmax", feed_forward(b, x), axis=1)),
        lambda b, x: first(b, y := feed_forward(b, x)) + b.reduce("Max", y, [1]),
        lambda b, x: b.slice(feed_forward(b, x), [0], [1], [2]),
        lambda b, x: b.gather(feed_forward(b, x), [0] * 9, 1),
        lambda b, x: first(b, feed_forward(b, x) * b.reduce("Max", x, [1], keepdims=True)),
    ],
    ids=["rows are mixed", "all are read", "a feature is picked", "more rows", "a broadcast"],
)
def test_look_alikes_compute_all_rows(build):
    assert rows_of_products(build) == ["all", "all"]
