"""A small language model in plain TensorFlow, whose parts a test can swap, and a way to run its folder."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

from flow2onnx.pipeline import requests
from flow2onnx.readers.in_memory import read_function
from flow2onnx.runtimes.onnxruntime import open_session
from flow2onnx.source.language_model import DIMS_OF_IDS, LanguageModel

VOCABULARY, HEADS, KV_HEADS, SIZE = 70, 4, 2, 8
WIDTH = HEADS * SIZE


def distances(length):
    """Return how far each query lies behind each key."""
    return tf.range(length)[:, None] - tf.range(length)[None]


def causal(scores, length):
    return tf.where(distances(length) >= 0, scores, -1e9)


def windowed(size):
    return lambda scores, length: tf.where(distances(length) < size, causal(scores, length), -1e9)


def rotated(x, length, frequency=1.0):
    angles = tf.cast(tf.range(length), tf.float32)[:, None] * (frequency * 0.3 ** np.arange(SIZE // 2))
    cos, sin = (function(angles)[None, :, None] for function in (tf.cos, tf.sin))
    first, second = tf.split(x, 2, axis=-1)
    return tf.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def unchanged(x, length):
    return x


def decoder(mask=causal, rotate=rotated, embed=unchanged, layers=2, shares_keys=False):
    """Return the whole call of a transformer with grouped heads and a tied embedding."""
    random = np.random.default_rng(0)
    weight = lambda *shape: tf.constant(random.normal(0, 1.2 * WIDTH**-0.5, shape), tf.float32)
    embedding = weight(VOCABULARY, WIDTH) * 4 + 0.5
    blocks = [
        [weight(WIDTH, heads * SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)] for _ in range(layers)
    ]

    def whole_call(input_ids):
        batch, length = tf.shape(input_ids)[0], tf.shape(input_ids)[1]
        split = lambda x: tf.reshape(x, [batch, length, x.shape[-1] // SIZE, SIZE])
        x = embed(tf.gather(embedding, input_ids), length)
        for index, (to_q, to_k, to_v, to_output) in enumerate(blocks):
            q = rotate(split(x @ to_q), length)
            if not (shares_keys and index):
                k, v = rotate(split(x @ to_k), length), split(x @ to_v)
            keys, values = (tf.repeat(each, HEADS // KV_HEADS, axis=2) for each in (k, v))
            scores = mask(tf.einsum("bqhd,bkhd->bhqk", q, keys) * SIZE**-0.5, length)
            attended = tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), values)
            x = tf.tanh(x + tf.reshape(attended, [batch, length, WIDTH]) @ to_output)
        x /= 8  # or else the model only ever repeats a token
        return {"logits": tf.matmul(x, embedding, transpose_b=True)}

    return whole_call


def logits_of(whole_call, ids):
    return whole_call(tf.constant(np.asarray(ids, np.int64)))["logits"].numpy()


def source_of(whole_call, oracle=None):
    """Read a whole call as the reader of KerasHub's models does. `oracle` stands for it in the check."""
    model = read_function(whole_call, [tf.TensorSpec([None, None], tf.int64, "input_ids")])
    last_logits = lambda ids, count: logits_of(oracle or whole_call, ids)[:, -count:]
    inputs = [replace(model.inputs[0], shape=DIMS_OF_IDS)]
    return replace(model, inputs=inputs, language_model=LanguageModel("Tiny", VOCABULARY, last_logits))


def generate_folder(whole_call, oracle=None, **request):
    """Convert to the folder `out`, by default without verification, and return the report."""
    request = {"task": "text-generation", "output": "out", "verify": False, **request}
    return requests.convert(source_of(whole_call, oracle), request)


def graph_of_folder():
    return onnx.load("out/model.onnx", load_external_data=False).graph


def genai_config():
    return json.loads(Path("out/genai_config.json").read_text())


def logits_by_piece(ids, mask, ends):
    """Feed the folder `out` a batch in pieces that end at these places, and return each piece's logits."""
    session = open_session(Path("out/model.onnx"))
    names = [each.name for each in session.get_outputs()]
    ports = {each.name: each for each in session.get_inputs()}
    feed = {
        name: np.zeros((len(ids), port.shape[1], 0, port.shape[3]), np.float32)
        for name, port in ports.items()
        if name.startswith("past")
    }
    positions, pieces = (mask.cumsum(axis=1) - 1).clip(0), []
    for start, end in zip([0, *ends], ends):
        feed |= {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        feed |= {"position_ids": positions[:, start:end]}
        logits, *cache = session.run(names, {name: feed[name] for name in ports})
        feed |= {name.replace("present", "past_key_values"): x for name, x in zip(names[1:], cache)}
        pieces.append(logits)
    return pieces
