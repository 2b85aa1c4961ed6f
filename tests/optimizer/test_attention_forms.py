"""Attention with groups of heads, soft caps, biases and float16, and in the layouts that JAX gives it."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from converting import converted
from flow2onnx.builder import Builder
from flow2onnx.ir import Model
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.optimizer import PASSES, optimize
from flow2onnx.options import Options
from flow2onnx.targets import lower
from flow2onnx.targets.onnxruntime.needed_release import oldest_release
from flow2onnx.targets.registry import target_for
from graphs import assert_same, built, checked_session, finished, op_counts, optimized_counts, weights
from jax_oracle import JaxRow, ints

Q, KV, PADDING = ["n", "s", 4, 4], ["n", "s", 2, 4], ["n", "s"]


def flags(b, m):
    """Causal and padding flags, with queries that see no key."""
    positions = b.range(b.dim(m, 1))
    return b.unsqueeze(m > 0, [1, 2]) & (b.unsqueeze(positions, [1]) >= positions)


def tiled(b, x, axis=3):
    repeats = [2 if i == axis else 1 for i in range(5)]
    return b.reshape(b.op("Tile", b.unsqueeze(x, [axis]), repeats), [0, 0, 4, 4], zero_copies=True)


def layer(steps=lambda b, s, m: s, repeat=tiled, after=lambda b, p, m: p, before=lambda b, x, i: x):
    def build(b, q, k, v, m):
        q, k = before(b, q, 0), before(b, k, 1)
        scores = b.transpose(q, [0, 2, 1, 3]) @ b.transpose(repeat(b, k), [0, 2, 3, 1])
        probabilities = after(b, b.op("Softmax", steps(b, scores, m), axis=3), m)
        return b.transpose(probabilities @ b.transpose(repeat(b, v), [0, 2, 1, 3]), [0, 2, 1, 3])

    return build


def filled(b, scores, m, number=-1e9):
    return b.where(flags(b, m), scores, number)


def zeroed(b, probabilities, m):
    return b.where(flags(b, m), probabilities, 0)


def capped(b, scores):
    return b.op("Tanh", scores * 0.5 / 3) * 3


def alibi(b, m):
    return b.cast(b.range(b.dim(m, 1)), np.float32) * weights(4, 1, 1)


def as_gemma(b, q, k, v, m):
    """The groups have an axis of their own, along which k and v broadcast."""
    q = b.transpose(b.reshape(q * 0.5, [0, 0, 2, 2, 4], zero_copies=True), [0, 2, 3, 1, 4])
    visible = b.unsqueeze(flags(b, m), [1])
    scores = capped(b, q @ b.unsqueeze(b.transpose(k, [0, 2, 3, 1]), [2]))
    probabilities = b.where(visible, b.op("Softmax", b.where(visible, scores, -1e9), axis=4), 0)
    y = probabilities @ b.unsqueeze(b.transpose(v, [0, 2, 1, 3]), [2])
    return b.reshape(b.transpose(y, [0, 3, 1, 2, 4]), [0, 0, 4, 4], zero_copies=True)


def shuffled(*orders):
    return lambda b, x, i: b.gather(x, orders[i], 3)


# The graph, and the ops that it has at opset 23 beside one Attention.
FUSED = {
    "tiled heads": (layer(), {"Tile": 0, "Transpose": 0}),
    "gathered heads": (layer(repeat=lambda b, x: b.gather(x, [0, 0, 1, 1], 2)), {"Gather": 0}),
    "heads that take turns are no groups": (layer(repeat=lambda b, x: tiled(b, x, 2)), {"Tile": 2}),
    "an axis of groups": (as_gemma, {"Tanh": 0, "Transpose": 0}),
    "a soft cap": (layer(lambda b, s, m: filled(b, capped(b, s), m)), {"Tanh": 0, "ReduceL2": 0}),
    "a bias and a fill": (layer(lambda b, s, m: filled(b, s + alibi(b, m), m), after=zeroed), {"Slice": 0}),
    "a scale after a bias": (layer(lambda b, s, m: filled(b, (s + alibi(b, m)) * 0.3, m)), {"Slice": 0}),
    "a scale after a fill": (layer(lambda b, s, m: filled(b, s, m) / 2), {"Div": 0}),
    "q and k shuffled alike": (layer(before=shuffled([2, 0, 3, 1], [2, 0, 3, 1])), {"Gather": 0}),
    "q and k shuffled differently": (layer(before=shuffled([2, 0, 3, 1], [0, 2, 1, 3])), {"Gather": 2}),
    "a feature taken twice": (layer(before=shuffled([0, 0, 3, 1], [0, 0, 3, 1])), {"Gather": 2}),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_layer_is_one_op_or_plain_ops_without_a_resize(name):
    build, wanted = FUSED[name]
    plain = optimized_counts(build, Q, KV, KV, PADDING, tolerance=1e-4)
    assert (plain["Softmax"], plain["Resize"], plain["Tile"]) == (1, 0, wanted.get("Tile", 0))
    counts = optimized_counts(build, Q, KV, KV, PADDING, opset=23, sizes=(1, 5), tolerance=1e-4)
    assert {op: counts[op] for op in ("Attention", "Softmax", *wanted)} == {
        "Attention": 1,
        "Softmax": 0,
    } | wanted


LOOK_ALIKES = {
    "a cap after the mask": layer(lambda b, s, m: capped(b, filled(b, s, m))),
    "two caps": layer(lambda b, s, m: capped(b, capped(b, s))),
    "a negative cap": layer(lambda b, s, m: b.op("Tanh", s) * -2),
    "a fill that is scaled up": layer(lambda b, s, m: filled(b, s, m) * 2),
    "a bias that may be a mask": layer(
        lambda b, s, m: filled(b, s + b.unsqueeze(m, [1, 2]), m), after=zeroed
    ),
    "rounded probabilities": layer(after=lambda b, p, m: b.cast(b.cast(p, np.float16), np.float32)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_softmax(name):
    counts = optimized_counts(LOOK_ALIKES[name], Q, KV, KV, PADDING, opset=23, tolerance=1e-4)
    assert (counts["Attention"], counts["Softmax"], counts["Resize"]) == (0, 1, 0)


def feed(dtype=np.float32):
    arrays = [weights(2, 5, heads, 4, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    arrays.append(np.array([[0, 0, 1, 1, 0], [0, 0, 0, 0, 0]]))
    return {f"x{i}": x.astype(dtype) for i, x in enumerate(arrays)}


def test_a_bias_that_could_outweigh_the_fill_raises_an_error():
    bias = lambda b, m: b.cast(b.cast(b.unsqueeze(m, [1, 2]), np.int32), np.float32) * -8
    build = layer(lambda b, s, m: filled(b, s + bias(b, m), m), after=zeroed)
    optimize(b := built(build, Q, KV, KV, PADDING, opset=23))
    inputs = feed()
    inputs["x3"] *= 2**28
    with pytest.raises(Exception, match="as large as their mask"):
        checked_session(finished(b)).run(None, inputs)


def test_an_optimizer_that_stops_early_leaves_no_private_op():
    run = lambda b: optimize(b, PASSES[:-1])
    assert optimized_counts(as_gemma, Q, KV, KV, PADDING, opset=23, tolerance=1e-4, run=run)["Softmax"] == 1


def test_layers_share_a_mask_that_each_expands_to_its_own_input():
    def block(b, x, m):
        causal = b.expand(b.squeeze(flags(b, m), [1]), [b.dim(x, 0), 1, 1])
        visible = b.unsqueeze(b.cast(causal, np.int32), [1]) > 0
        return layer(lambda b, s, m: b.where(visible, s, -1e30), lambda b, x: x)(b, x, x, x, m)

    optimize(b := built(lambda b, x, m: block(b, block(b, x, m), m), Q, ["m", "s"], opset=23))
    first, second = (node for node in b.model.graph.nodes if node.op == "Attention")
    assert first[3] is second[3]


def widened(steps):
    return lambda b, s, m: steps(b, b.cast(s, np.float32), m)


def narrowed(steps=lambda b, p, m: p):
    return lambda b, p, m: b.cast(steps(b, p, m), np.float16)


def added(b, m, dtype, number):
    return b.where(flags(b, m), b.const(0, dtype), number)


# The graph, and the type in which the op runs.
FLOAT16 = {
    "no mask": (layer(), np.float16),
    "filled": (layer(lambda b, s, m: filled(b, s, m, -65504)), np.float16),
    "zeroed": (layer(lambda b, s, m: filled(b, s, m, -3e4), after=zeroed), np.float16),
    "a wide softmax": (layer(widened(filled), after=narrowed(zeroed)), np.float16),
    "added": (layer(lambda b, s, m: s + b.unsqueeze(m, [1, 2])), np.float16),
    "added wide": (
        layer(widened(lambda b, s, m: s + added(b, m, np.float32, -1e9)), after=narrowed()),
        np.float32,
    ),
}


@pytest.mark.parametrize("name", FLOAT16)
def test_float16_keeps_the_results_of_queries_that_see_no_key(name):
    build, dtype = FLOAT16[name]
    graph = lambda: built(build, Q, KV, KV, PADDING, opset=23, dtype=np.float16)
    expected = checked_session(finished(graph()), optimized=False).run(None, feed(np.float16))
    optimize(b := graph())
    assert [node.output.dtype for node in b.model.graph.nodes if node.op == "Attention"] == [dtype]
    assert_same(checked_session(finished(b)).run(None, feed(np.float16)), expected, 1e-2)


def for_target(name, build, padding=PADDING, dtype=np.float32):
    target = target_for(Options(targets=(name,) if name else ()))
    b = Builder(Model(23), target)
    shapes = Q, KV, KV, padding
    b.output(build(b, *(b.input(np.dtype(dtype), shape, f"x{i}") for i, shape in enumerate(shapes))), "y")
    optimize(b)
    lower(b, target)
    return b.model


@pytest.mark.parametrize(
    ("name", "build", "options"),
    [
        ("onnxruntime", as_gemma, {}),
        ("onnxruntime:1.23", as_gemma, {}),
        ("onnxruntime:1.23", layer(), {"dtype": np.float16}),
        ("openvino", as_gemma, {}),
        ("tract", layer(lambda b, s, m: s + b.unsqueeze(m, [1, 2])), {"padding": ["m", "s"]}),
    ],
)
def test_a_target_keeps_plain_ops_where_its_op_falls_short(name, build, options):
    assert op_counts(bytes(encode(for_target(None, build, **options))))["Attention"] == 1
    assert op_counts(bytes(encode(for_target(name, build, **options))))["Attention"] == 0


def test_a_soft_cap_with_a_mask_needs_a_release_that_caps_first():
    assert oldest_release(for_target(None, as_gemma)) == ("1.32",)
    assert oldest_release(for_target(None, layer(filled))) == ("1.23",)


@pytest.mark.parametrize("mask_length", [1, 2])
def test_a_mask_that_is_shorter_than_the_keys_hides_the_rest_beside_is_causal(mask_length):
    """From opset 24 such a mask is padded, not broadcast. For tract, `is_causal` joins the mask."""
    target = target_for(Options(targets=("tract",)))
    b = Builder(Model(24), target)
    x = b.input(np.dtype(np.float32), [1, 2, "s", 4], "x")
    b.output(b.op("Attention", x, x, x, weights(3, mask_length), is_causal=1), "y")
    lower(b, target)
    model, array = bytes(encode(b.model)), weights(1, 2, 3, 4)
    assert b"is_causal" not in model
    seen = array[:, :, :mask_length]
    scores = array @ seen.swapaxes(2, 3) / 2 + weights(3, mask_length)
    expected = jax.nn.softmax(np.where(np.tri(3, mask_length), scores, -np.inf)) @ seen
    assert_same(checked_session(model).run(None, {"x": array}), [np.asarray(expected)])


def heads(*shapes):
    return [weights(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def attend(**options):
    return lambda *tensors: jax.nn.dot_product_attention(*tensors, **options)


GROUPS = heads((2, 5, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8))
BY_HEAD, VISIBLE = weights(2, 4, 5, 5), weights(2, 1, 5, 5) > 0.5
JAX_ROWS = [
    JaxRow("causal", attend(is_causal=True), *GROUPS, shapes="n, t, _, _"),
    JaxRow("a window", attend(local_window_size=(2, 1), scale=0.3), *GROUPS),
    JaxRow("a bias and a mask", attend(), *GROUPS, BY_HEAD, VISIBLE),
    JaxRow("a mask by head", attend(mask=BY_HEAD > 0.5), *GROUPS),
    JaxRow("lengths", attend(query_seq_lengths=ints(3, 5), key_value_seq_lengths=ints(0, 4)), *GROUPS),
    JaxRow("one shared head", attend(), *heads((2, 3, 4, 8), (2, 5, 1, 8), (2, 5, 1, 8))),
    JaxRow("one query", attend(), *heads((1, 1, 4, 8), (1, 5, 2, 8), (1, 5, 2, 8))),
    JaxRow("no batch", attend(is_causal=True), *(x[0] for x in GROUPS)),
    JaxRow("a batch of one", lambda q: jax.nn.softmax(q @ q.swapaxes(2, 3) / 2) @ q, weights(1, 2, 3, 4)),
    JaxRow(
        "float16",
        lambda q: jax.nn.softmax(q @ q.swapaxes(2, 3) / 2) @ q,
        weights(2, 2, 3, 4).astype(np.float16),
        tolerance=1e-2,
    ),
]


@pytest.mark.parametrize("row", JAX_ROWS, ids=lambda row: row.name)
def test_attention_of_jax(row):
    expected = [np.asarray(jax.jit(row.function)(*row.inputs))]
    for opset, wanted in ((18, (0, 1, 0)), (23, (1, 0, 0))):
        model = converted(row.sources[-1], opset)
        counts = op_counts(model)
        assert (counts["Attention"], counts["Softmax"], counts["Exp"]) == wanted
        names = [x.name for x in onnx.load_from_string(model).graph.input]
        assert_same(checked_session(model).run(None, dict(zip(names, row.inputs))), expected, row.tolerance)


def test_a_maximum_of_reordered_scores_is_no_softmax():
    def build(b, x):
        exponentials = b.op("Exp", x - b.reduce("Max", b.reshape(x, [3, 1, 3]), [2], keepdims=True))
        return exponentials / b.reduce("Sum", exponentials, [2], keepdims=True)

    assert optimized_counts(build, [3, 3])["Softmax"] == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_tanh_form_of_gelu_is_one_op(dtype):
    fast = lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))
    row = JaxRow("gelu", lambda x: jax.nn.gelu(x) * fast(x + 1), weights(1, 3, 4).astype(dtype))
    model = converted(row.sources[0], 20)
    assert op_counts(model) == {"Gelu": 2, "Add": 1, "Mul": 1}
    found = checked_session(model).run(None, {"x0": row.inputs[0]})
    assert_same(found, [np.asarray(row.function(*row.inputs))], 1e-5 if dtype == np.float32 else 1e-2)


def as_whisper(b, x, past_k, past_v, memory):
    """One step of a decoder, whose caches each have their own name for the batch size."""
    batch = b.dim(x, 0)
    split = lambda seed: b.transpose(b.reshape(x @ weights(8, 8, seed=seed), [batch, 1, 2, 4]), [0, 2, 1, 3])
    merge = lambda y: b.reshape(y, [batch * 2, -1, 4])
    attend = lambda q, k, v: b.op("Softmax", merge(q) @ b.transpose(merge(k), [0, 2, 1]), axis=2) @ merge(v)
    k, v = b.concat([past_k, split(1)], 2), b.concat([past_v, split(2)], 2)
    return [attend(split(0), k, v), attend(split(3), memory, -memory), k, v]


def test_a_step_of_a_decoder_with_merged_heads_and_caches():
    shapes = ["n", 1, 8], ["a", 2, "p", 4], ["b", 2, "q", 4], ["c", 2, 5, 4]
    inputs = {f"x{i}": x for i, x in enumerate(heads((3, 1, 8), (3, 2, 2, 4), (3, 2, 2, 4), (3, 2, 5, 4)))}
    expected = checked_session(finished(built(as_whisper, *shapes, opset=23))).run(None, inputs)
    optimize(b := built(as_whisper, *shapes, opset=23))
    assert sorted(len(node.outputs) for node in b.model.graph.nodes if node.op == "Attention") == [1, 3]
    assert_same(checked_session(finished(b)).run(None, inputs), expected, 1e-4)
