"""The step gives the whole call's logits through its cache, is lean, and is refused where it cannot be."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf

from commands import scratch  # noqa: F401
from flow2onnx.errors import UnsupportedError
from tiny_decoders import (
    HEADS,
    VOCABULARY,
    WIDTH,
    causal,
    decoder,
    distances,
    genai_config,
    generate_folder,
    graph_of_folder,
    logits_by_piece,
    logits_of,
    rotated,
    unchanged,
    windowed,
)

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(4, 14))
# A prompt of 7 places and 7 steps. The texts have no padding, and have it on the left, the right and within.
MASK = np.ones_like(IDS)
MASK[1, :6], MASK[2, 2:7], MASK[3, [0, 2, 3]] = 0, 0, 0
ENDS = range(7, 15)
POSITIONS = np.random.default_rng(2).normal(size=(20, WIDTH)).astype(np.float32)
SLOPES = np.float32(0.5) ** np.arange(1, HEADS + 1, dtype=np.float32)[:, None, None]
FORMS = {"plain": {}, "Attention": {"opset": 23}, "GroupQueryAttention": {"target": "onnxruntime"}}


def as_floats(x):
    return tf.cast(x, tf.float32)


def alibi(scores, length):
    return causal(scores + SLOPES * as_floats(tf.range(length)), length)


def learned_positions(x, length):
    return x + tf.slice(POSITIONS, [0, 0], [length, WIDTH])


def rescaled_when_long(x, length):
    return rotated(x, length, tf.where(length > 16, 0.5, 1.0))


MODELS = {
    "rotary": {},
    "window": {"mask": windowed(3)},
    "soft cap": {"mask": lambda scores, length: causal(2 * tf.tanh(scores / 2), length)},
    "added mask": {"mask": lambda scores, length: scores - 1e9 * as_floats(distances(length) < 0)},
    "alibi": {"mask": alibi, "rotate": unchanged},
    "learned positions": {"embed": learned_positions, "rotate": unchanged},
    "rescaled when long": {"rotate": rescaled_when_long},
    "shared keys": {"shares_keys": True},
}


def ops():
    return Counter(node.op_type for node in graph_of_folder().node)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_each_text_of_a_padded_batch_gets_the_logits_of_the_whole_call(name, form):
    model = decoder(**MODELS[name])
    generate_folder(model, **FORMS[form])
    prompt, *steps = logits_by_piece(IDS, MASK, ENDS)
    for row, (ids, mask) in enumerate(zip(IDS, MASK)):
        (expected,) = logits_of(model, [ids[mask == 1]])
        of_prompt = prompt[row] if form == "GroupQueryAttention" else prompt[row][mask[:7] == 1]
        actual = np.concatenate([of_prompt, *(step[row] for step in steps)])
        np.testing.assert_allclose(actual, expected[-len(actual) :], rtol=1e-4, atol=1e-4)

    has_shared_keys = name == "shared keys"  # which GroupQueryAttention cannot have
    fused = {op: count for op, count in ops().items() if op.endswith("Attention")}
    assert fused == ({} if form == "plain" else {"Attention" if has_shared_keys else form: 2})
    config = genai_config()
    assert config["search"]["past_present_share_buffer"] == ("GroupQueryAttention" in fused)
    assert config["model"]["decoder"]["num_hidden_layers"] == (1 if has_shared_keys else 2)
    assert ("position_ids" in config["model"]["decoder"]["inputs"]) == (name != "alibi")


def test_the_interface_is_the_ecosystem_s(opset):
    generate_folder(decoder(layers=1), opset=opset)
    graph = graph_of_folder()
    onnx.checker.check_model("out/model.onnx", full_check=True)
    declared = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }
    past = ["batch_size", 2, "past_sequence_length", 8]
    present = ["batch_size", 2, "past_sequence_length+sequence_length", 8]
    assert declared == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": ["batch_size", "sequence_length"],
        "past_key_values.0.key": past,
        "past_key_values.0.value": past,
        "logits": ["batch_size", "sequence_length", VOCABULARY],
        "present.0.key": present,
        "present.0.value": present,
    }
    assert {value.type.tensor_type.elem_type for value in graph.input[:3]} == {onnx.TensorProto.INT64}


@pytest.mark.parametrize("form", FORMS)
def test_the_cache_is_neither_transposed_nor_repeated_and_the_embedding_is_stored_once(form):
    generate_folder(decoder(), **FORMS[form])
    graph = graph_of_folder()
    assert sum(VOCABULARY in each.dims for each in graph.initializer) == 1
    is_cache = lambda name: name.startswith(("past_key_values.", "present."))
    readers = {node.op_type for node in graph.node if any(map(is_cache, node.input))}
    assert readers - {"Shape"} == ({"Concat", "MatMul"} if form == "plain" else {form})


def test_for_onnxruntime_only_the_last_token_goes_through_the_end_of_the_model():
    generate_folder(decoder(), target="onnxruntime")
    order = [node.op_type for node in graph_of_folder().node]
    assert order[order.index("GatherND") :].count("MatMul") == 1
    assert logits_by_piece(IDS, MASK, [7])[0].shape == (4, 1, VOCABULARY)


@pytest.mark.parametrize(("name", "limit"), [("learned positions", 20), ("rescaled when long", 16)])
def test_a_text_past_the_end_of_the_positions_is_an_error(name, limit):
    model = decoder(**MODELS[name], layers=1)
    generate_folder(model)
    assert genai_config()["model"]["context_length"] == limit
    ids = np.resize(IDS, (1, limit + 1))
    (logits,) = logits_by_piece(ids, np.ones_like(ids), [limit])
    np.testing.assert_allclose(logits, logits_of(model, ids[:, :limit]), rtol=1e-4, atol=1e-4)
    with pytest.raises(Exception, match="out of data bounds"):
        logits_by_piece(ids, np.ones_like(ids), [limit, limit + 1])


def test_a_window_too_long_to_look_at_limits_the_context(monkeypatch):
    monkeypatch.setattr("flow2onnx.generation.reach._LONGEST_PROBE", 12)
    generate_folder(decoder(windowed(13), layers=1))
    assert genai_config()["model"]["context_length"] == 12
    logits_by_piece(IDS, np.ones_like(IDS), [12])
    with pytest.raises(Exception, match="over 12 tokens"):
        logits_by_piece(IDS, np.ones_like(IDS), [12, 13])


def test_a_stored_mask_limits_the_context_and_a_mask_s_number_does_not():
    stored = np.tri(12, dtype=bool)
    generate_folder(
        decoder(lambda scores, n: tf.where(tf.slice(stored, [0, 0], [n, n]), scores, -1e9), layers=1)
    )
    assert genai_config()["model"]["context_length"] == 12
    generate_folder(decoder(lambda scores, n: scores + as_floats(distances(n) < 0) * -1e4, layers=1))
    assert genai_config()["model"]["context_length"] == 32768


def masked_by(is_visible):
    return lambda scores, length: tf.where(is_visible(distances(length)), scores, -1e9)


NOT_CAUSAL, MIXES = "masks of attention are not causal", "may mix the tokens"
LOOK_ALIKES = {
    "no mask": ({"mask": unchanged}, "sees the tokens that follow"),
    "one token ahead": ({"mask": masked_by(lambda far: far >= -1)}, NOT_CAUSAL),
    "every second token": ({"mask": masked_by(lambda far: (far >= 0) & (far % 2 == 0))}, NOT_CAUSAL),
    "a gap far back": ({"mask": masked_by(lambda far: (far >= 0) & (far != 100))}, NOT_CAUSAL),
    "a weak mask": ({"mask": lambda scores, n: tf.where(distances(n) >= 0, scores, -5.0)}, NOT_CAUSAL),
    "a bias that is not linear": (
        {"mask": lambda scores, n: causal(scores - SLOPES * as_floats(distances(n)) ** 2, n)},
        NOT_CAUSAL,
    ),
    "a running sum": ({"embed": lambda x, n: tf.cumsum(x, axis=1)}, MIXES),
    "a mean over the text": ({"embed": lambda x, n: x - tf.reduce_mean(x, 1, keepdims=True)}, MIXES),
    "a shift": ({"embed": lambda x, n: x + tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1]}, MIXES),
    "a reversal": ({"embed": lambda x, n: x[:, ::-1]}, MIXES),
    "a softmax over the text": ({"embed": lambda x, n: tf.nn.softmax(x, axis=1)}, MIXES),
    "a scale by the length": ({"embed": lambda x, n: x / as_floats(n)}, "length of the whole text"),
    "positions from the end": (
        {"embed": lambda x, n: x + as_floats(tf.range(n, 0, -1))[:, None]},
        "positions of the first tokens change",
    ),
    "no attention": ({"layers": 0}, "no layer of attention"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_model_that_no_cache_can_follow_is_refused_without_verification(name):
    parts, reason = LOOK_ALIKES[name]
    with pytest.raises(UnsupportedError, match=f"cannot run token by token.*{reason}"):
        generate_folder(decoder(**{"layers": 1, **parts}))
    assert not Path("out").exists()
