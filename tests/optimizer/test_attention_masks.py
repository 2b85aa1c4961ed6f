"""Fused attention gives the source's result when scores outweigh a mask, and for rows of -infinity."""

import numpy as np
import pytest

from flow2onnx.optimizer import optimize
from flow2onnx.targets.attention.score_bounds import largest_magnitude
from graphs import assert_same, built, checked_session, finished, op_counts, weights

LENGTH = 6
HEADS = ["n", 2, LENGTH, 4]
VISIBLE = np.tri(LENGTH, dtype=bool)
FIRST_KEYS = np.arange(LENGTH).reshape(1, 1, 1, LENGTH) < 4


def attention(mask, after=lambda b, probabilities: probabilities):
    def build(b, q, k, v, *fed):
        scores = mask(b, q @ b.transpose(k, [0, 1, 3, 2]) * 0.5, *fed)
        return after(b, b.op("Softmax", scores, axis=3)) @ v

    return build


def added(flags, number):
    return lambda b, scores: scores + np.where(flags, 0, number).astype(np.float32)


def filled(flags, number):
    return lambda b, scores: b.where(flags, scores, number)


def whole_numbers(factor, *shape, seed=0):
    """Their products are exact, so that rounding cannot decide between two large scores."""
    return np.round(weights(*shape, seed=seed) * 2) * np.float32(factor)


def heads(factor):
    q, k = (whole_numbers(factor, 3, *HEADS[1:], seed=seed) for seed in (0, 1))
    return {"x0": q, "x1": k, "x2": weights(3, *HEADS[1:], seed=2)}


def optimized(build, *shapes, opset=23):
    optimize(b := built(build, *shapes, opset=opset))
    return finished(b)


def assert_same_as_unfused(build, shapes, feed, opset=23):
    expected = checked_session(finished(built(build, *shapes, opset=opset)), optimized=False).run(None, feed)
    model = optimized(build, *shapes, opset=opset)
    assert_same(checked_session(model).run(None, feed), expected, 1e-4)
    return op_counts(model)


MASKS = {
    "causal, added": added(VISIBLE, -1e4),
    "causal, added and very low": added(VISIBLE, -1e9),
    "causal, filled": filled(VISIBLE, -1e4),
    "padding, filled": filled(FIRST_KEYS, -1e4),
    "filled and then added": lambda b, s: added(FIRST_KEYS, -1e4)(b, filled(VISIBLE, -1e4)(b, s)),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("factor", [1, 128, 2**16])
def test_scores_may_outweigh_the_mask(name, factor):
    counts = assert_same_as_unfused(attention(MASKS[name]), [HEADS] * 3, heads(factor))
    assert (counts["Attention"], counts["Softmax"]) == (1, 0)


def test_a_nan_in_one_row_of_the_batch_leaves_the_others_right():
    feed = heads(128)
    feed["x0"][0] = np.nan
    assert_same_as_unfused(attention(MASKS["causal, filled"]), [HEADS] * 3, feed)


def test_scores_near_a_very_low_fill_raise_an_error():
    build = attention(filled(VISIBLE, -1e9))
    assert assert_same_as_unfused(build, [HEADS] * 3, heads(128))["Attention"] == 1
    with pytest.raises(Exception, match="as large as their mask"):
        checked_session(optimized(build, *[HEADS] * 3)).run(None, heads(2**16))


def test_masked_probabilities_are_not_fused_where_the_scores_may_outweigh_the_mask():
    def build(b, q, k, v, m):
        flags = b.unsqueeze(m > 0, [1, 2])
        return attention(filled(flags, -1e4), lambda b, p: b.where(flags, p, 0))(b, q, k, v)

    feed = heads(128) | {"x3": weights(3, LENGTH)}
    assert assert_same_as_unfused(build, [*[HEADS] * 3, ["n", LENGTH]], feed)["Attention"] == 0


def self_attention(mask, *, is_normalized):
    def build(b, x, *fed):
        y = b.op("LayerNormalization", x, weights(8), weights(8, seed=1), axis=2) if is_normalized else x
        split = (
            b.reshape(y @ whole_numbers(0.125, 8, 8, seed=seed), [-1, LENGTH, 2, 4]) for seed in range(3)
        )
        mixed = attention(mask)(b, *(b.transpose(each, [0, 2, 1, 3]) for each in split), *fed)
        return b.reshape(b.transpose(mixed, [0, 2, 1, 3]), [-1, LENGTH, 8]) @ weights(8, 8) + x

    return build


@pytest.mark.parametrize("mask", [added(VISIBLE, -1e9), filled(VISIBLE, -1e9), filled(VISIBLE, -1e4)])
def test_a_normalized_input_bounds_the_scores_so_that_a_causal_mask_costs_nothing(mask):
    build, shapes = self_attention(mask, is_normalized=True), [["n", LENGTH, 8]]
    counts = assert_same_as_unfused(build, shapes, {"x0": weights(3, LENGTH, 8) * 1e6})
    assert (counts["Attention"], counts["ReduceL2"]) == (1, 0)
    assert b"is_causal" in optimized(build, *shapes)


def test_a_fill_that_scores_may_outweigh_stays_a_fill_below_opset_23():
    mask = lambda b, scores, m: b.where(b.unsqueeze(m > 0, [1, 2]), scores, -1e4)
    feed = {"x0": whole_numbers(512, 9, LENGTH, 8), "x1": weights(9, LENGTH) - 0.5}
    shapes = ["n", LENGTH, 8], ["n", LENGTH]
    for is_normalized in (False, True):
        counts = assert_same_as_unfused(self_attention(mask, is_normalized=is_normalized), shapes, feed, 18)
        assert counts["Where"] == (0 if is_normalized else 1)


def test_a_row_of_minus_infinity_gives_nan():
    mask = np.where(VISIBLE, 0, -np.inf).astype(np.float32)
    mask[2] = -np.inf
    mask[3] = np.finfo(np.float32).min
    fed = attention(lambda b, scores, mask: scores + mask)
    counts = assert_same_as_unfused(fed, [*[HEADS] * 3, [LENGTH, LENGTH]], heads(1) | {"x3": mask})
    assert counts["Attention"] == 1
    constant = self_attention(lambda b, scores: scores + mask, is_normalized=False)
    counts = assert_same_as_unfused(constant, [["n", LENGTH, 8]], {"x0": weights(3, LENGTH, 8)})
    assert counts["Attention"] == 1


def test_a_finite_mask_gets_no_nodes_for_rows_of_minus_infinity():
    mask = lambda b, scores, m: scores + (1 - b.unsqueeze(m, [1, 2])) * -1e4
    counts = op_counts(optimized(attention(mask), *[HEADS] * 3, ["n", LENGTH]))
    assert (counts["Attention"], counts["ReduceMax"]) == (1, 0)


def test_the_bound_of_a_normalized_projection_is_reached_by_no_input():
    def build(b, x):
        return b.op("LayerNormalization", x, weights(8), weights(8, seed=1), axis=1) @ weights(8, 3) - 2

    b = built(build, ["n", 8])
    bound = largest_magnitude(b.model.graph.outputs[0])
    assert largest_magnitude(b.model.graph.inputs[0] * 0) == np.inf
    (y,) = checked_session(finished(b)).run(
        None, {"x0": np.concatenate([weights(999, 8), np.eye(8, dtype="f4")])}
    )
    assert np.abs(y).max() <= bound < 20 * np.abs(y).max()
