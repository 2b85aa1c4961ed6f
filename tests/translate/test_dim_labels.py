"""Dims that the model forces to be equal get one name in the file, and all others keep their own."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

from commands import compute, interface
from converting import converted
from flow2onnx.ir import dims
from flow2onnx.readers.in_memory import read_function

TABLE = np.random.default_rng(0).standard_normal([11, 4]).astype(np.float32)
IDS, FLOATS = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 4])


def as_file(function, *specs, inputs=None):
    return onnx.load_from_string(converted(read_function(lambda *xs: {"y": function(*xs)}, specs, inputs)))


def named(spec, *names):
    return [tf.TensorSpec(spec.shape, spec.dtype, name) for name in names]


def masked(ids, mask):
    return tf.gather(TABLE, ids) * tf.cast(mask, tf.float32)[..., None]


def test_the_ids_and_the_mask_of_a_text_are_batch_by_sequence():
    inputs, outputs = interface(as_file(masked, *named(IDS, "ids", "mask")))
    assert inputs == {"ids": ["batch", "sequence"], "mask": ["batch", "sequence"]}
    assert outputs == {"y": ["batch", "sequence", 4]}


def test_texts_of_a_fixed_length_share_their_batch():
    inputs, _ = interface(as_file(masked, *named(tf.TensorSpec([None, 8], tf.int32), "ids", "mask")))
    assert inputs == {"ids": ["batch", 8], "mask": ["batch", 8]}


def test_an_encoder_and_a_decoder_share_only_their_batch():
    def scores(encoder_ids, encoder_mask, decoder_ids, decoder_mask):
        return tf.einsum("bqd,bkd->bqk", masked(decoder_ids, decoder_mask), masked(encoder_ids, encoder_mask))

    names = ["encoder_ids", "encoder_mask", "decoder_ids", "decoder_mask"]
    inputs, outputs = interface(as_file(scores, *named(IDS, *names)))
    assert list(inputs.values()) == [["batch", "encoder_sequence"]] * 2 + [["batch", "decoder_sequence"]] * 2
    assert outputs == {"y": ["batch", "decoder_sequence", "encoder_sequence"]}


def test_the_layers_of_a_cache_have_one_length_and_the_mask_covers_it():
    def step(ids, mask, *caches):
        x = tf.gather(TABLE, ids)[:, None]
        for cache in caches:
            keys = tf.concat([cache, x], 2)
            scores = tf.matmul(x, keys, transpose_b=True) + tf.cast(mask, tf.float32)[:, None, None]
            x = tf.nn.softmax(scores) @ keys
        return x

    caches = named(tf.TensorSpec([None, 1, None, 4]), "past_0", "past_1", "past_2")
    inputs, outputs = interface(as_file(step, *named(IDS, "ids", "mask"), *caches))
    assert inputs == {
        "ids": ["batch", "sequence"],
        "mask": ["batch", "past_sequence+sequence"],
        **{cache.name: ["batch", 1, "past_sequence", 4] for cache in caches},
    }
    assert outputs == {"y": ["batch", 1, "sequence", 4]}


def test_floats_that_are_concatenated_share_their_batch():
    inputs, outputs = interface(as_file(lambda a, b: tf.concat([a, b], 1), *named(FLOATS, "a", "b")))
    assert (inputs, outputs) == ({"a": ["batch", 4], "b": ["batch", 4]}, {"y": ["batch", 8]})


LOOK_ALIKES = {
    "floats": (lambda query, items: query * items, FLOATS, (1, 4), (3, 4)),
    "matrices of integers": (lambda query, items: query + items, IDS, (1, 1), (3, 2)),
    "integers in three dims": (lambda q, items: q[..., None] * items[..., None], IDS, (1, 2), (3, 1)),
    "under an ellipsis": (lambda q, items: tf.einsum("...d,...d->...", q, items), FLOATS, (1, 4), (3, 4)),
    "two texts": (
        lambda q, items: tf.matmul(tf.gather(TABLE, q), tf.gather(TABLE, items), transpose_b=True),
        *(IDS, (1, 2), (3, 5)),
    ),
    "in a branch that may not run": (
        lambda q, items: tf.cond(q[0, 0] > 9, lambda: tf.concat([q, items], 1)[:, :4], lambda: items),
        *(FLOATS, (1, 4), (3, 4)),
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_one_query_can_be_broadcast_against_many_items(name):
    function, spec, *shapes = LOOK_ALIKES[name]
    model = as_file(function, *named(spec, "query", "items"))
    inputs, outputs = interface(model)
    assert (inputs["query"][0], inputs["items"][0]) == ("query_batch", "items_batch")
    assert "broadcast" not in str(outputs)
    arrays = [np.arange(np.prod(shape)).reshape(shape).astype(spec.dtype.name) % 7 for shape in shapes]
    np.testing.assert_allclose(compute(model, *arrays)[0], function(*map(tf.constant, arrays)), rtol=1e-5)


def test_the_users_names_stay_and_keep_dims_apart():
    model = as_file(masked, *named(IDS, "ids", "mask"), inputs=["ids[n,-1]", "mask[m,-1]"])
    assert interface(model)[0] == {"ids": ["n", "sequence"], "mask": ["m", "sequence"]}
    ids, mask = np.array([[1, 2], [3, 4]], np.int32), np.array([[1, 0]], np.int32)
    np.testing.assert_array_equal(compute(model, ids, mask)[0], masked(ids, mask))


def test_substituting_a_symbol_simplifies_the_functions_of_it():
    m, n = dims.symbol("m"), dims.symbol("n")
    formula = dims.maximum(m, n) + dims.broadcast(m, n) + dims.minimum(m, n + 1) + (m + n) // 2
    assert dims.substituted(formula, {"m": n}) == 4 * n
    assert dims.substituted(formula, {"m": 5, "n": 5}) == 20
    assert dims.symbols_in(formula) == {"m", "n"}


def test_a_mask_that_is_reshaped_by_the_sizes_of_its_ids():
    def reshaped(ids, mask):
        return tf.gather(TABLE, ids) * tf.reshape(tf.cast(mask, tf.float32), [*tf.unstack(tf.shape(ids)), 1])

    inputs, _ = interface(as_file(reshaped, *named(IDS, "ids", "mask")))
    assert inputs == {"ids": ["batch", "sequence"], "mask": ["batch", "sequence"]}
