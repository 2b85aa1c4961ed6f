"""The inputs that are made, with TensorFlow in this process."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from flow2onnx.errors import UsageError
from flow2onnx.readers.in_memory import read_function
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.tensorflow import TensorFlowRunner
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.models.tensorflow.programs import original_program
from flow2onnx.verify.sample_set import SampleSet
from flow2onnx.verify.samples.sampler import Sampler
from flow2onnx.verify.samples.spec import InputSpec
from flow2onnx.verify.samples.user_inputs import UserFeeds
from oracle import noise
from verifying import spec


def feeds(function, *specs, count=5, with_edge_cases=False):
    """For each input, the arrays of the samples."""
    source = read_function(tf.function(function, autograph=False), specs)
    reference, runner = describe_source(source), TensorFlowRunner(original_program(source))

    def run(feed):
        try:
            return runner.run(feed)
        except RuntimeError as error:
            raise RunError(str(error)) from error

    reference.run = run
    sample_set = SampleSet(reference, source, None)
    samples = sample_set.first[:count]
    assert len(samples) == count
    samples += sample_set.edge_cases if with_edge_cases else []
    return list(zip(*(sample.feed.values() for sample in samples)))


def test_each_open_dim_takes_several_sizes_and_images_are_not_square():
    (images,) = feeds(tf.nn.relu, spec(None, None, None, 3))
    assert all(len({image.shape[axis] for image in images}) > 1 for axis in range(3))
    assert images[0].shape[1] != images[0].shape[2]


def test_the_same_model_gets_the_same_samples():
    (first,), (second,) = (feeds(tf.nn.relu, spec(None, 3)) for _ in range(2))
    assert all(map(np.array_equal, first, second))


def test_tokens_span_the_embedding_and_masks_are_padded_rows():
    embed = tf.function(lambda ids: tf.gather(noise(300, 4), ids))
    model = lambda ids, mask: embed(ids) * tf.cast(mask, tf.float32)[..., None]
    ids, masks = feeds(model, spec(None, None, dtype=tf.int32), spec(None, None, dtype=tf.int32))
    assert ids[0].min() == 0 and 250 < ids[0].max() < 300
    assert set(masks[0].flat) == {0, 1} and masks[0][:, 0].all() and (np.diff(masks[0]) <= 0).all()


def test_sizes_that_the_strides_accept():
    (images,) = feeds(
        lambda x: x + tf.nn.depth_to_space(tf.nn.space_to_depth(x, 16), 16), spec(1, None, None, 1)
    )
    assert len({image.shape for image in images}) > 1


def test_dims_that_must_agree():
    left, right = feeds(lambda a, b: a @ b, spec(None, None), spec(None, None))
    assert len({a.shape[1] for a in left}) > 1 and all(a.shape[1] == len(b) for a, b in zip(left, right))


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (lambda x: tf.reshape(x, [tf.shape(x)[0], -1]) @ noise(37, 2), 37),
        (lambda x: tf.reshape(x, [-1, 13, 17])[:, 0] + x[:, :1], 13 * 17),
    ],
    ids=["a dim of a weight", "the product of a shape"],
)
def test_a_size_that_only_a_constant_tells(model, size):
    (rows,) = feeds(model, spec(None, None))
    assert {x.shape[1] for x in rows} == {size}


def test_strings_come_from_the_vocabulary_and_from_outside_it():
    words = ["açaí", "fig", "lime"]
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [1, 2, 3]), 0)
    (texts,) = feeds(table.lookup, spec(None, 2, dtype=tf.string))
    assert set(texts[0].flat) > set(words)


def test_inputs_that_give_nan_are_passed_over():
    (values,) = feeds(tf.math.log, spec(None, 4))
    assert all((x > 0).all() for x in values)


def test_a_model_that_scales_pixels_gets_pixels():
    (images,) = feeds(lambda x: x / 255 - 0.5, spec(1, 8, 8, 3), count=2)
    assert images[1].min() >= 0 and images[1].max() > 150


def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens():
    def decoder(ids, mask, past):
        new = tf.gather(noise(30, 4), ids)
        keys = tf.concat([past, new], 1)
        scores = tf.matmul(new, keys, transpose_b=True) + (1 - tf.cast(mask, tf.float32)[:, None]) * -1e9
        return tf.nn.softmax(scores) @ keys

    tokens = spec(None, None, dtype=tf.int32)
    for ids, mask, past in zip(*feeds(decoder, tokens, tokens, spec(None, None, 4))):
        assert mask.shape[1] == ids.shape[1] + past.shape[1] and ids.shape[1] != past.shape[1]


def test_each_patch_of_an_image_has_a_place_in_the_text():
    def interleaved(text, patches, places):
        rows = tf.reshape(text, [-1, 2])
        return tf.tensor_scatter_nd_update(rows, tf.reshape(places, [-1, 1]), tf.reshape(patches, [-1, 2]))

    specs = spec(None, None, 2), spec(None, None, 37, 2), spec(None, None, dtype=tf.int32)
    for text, patches, places in zip(*feeds(interleaved, *specs)):
        assert text.shape[1] >= places.shape[1] == 37 * patches.shape[1]


def test_a_mask_that_is_cut_to_the_text_is_no_longer_than_it_must_be():
    def model(mask, text, other):
        return text * mask[:, : tf.shape(text)[1]], other + tf.concat([text, text], 1)

    for mask, text, _ in zip(*feeds(model, *[spec(None, None)] * 3)):
        assert text.shape[1] <= mask.shape[1] < 100


def test_sound_beside_text_is_long_enough_for_every_window():
    def model(sound, text):
        for width, stride in ((127, 64), (7, 3), (3, 2)):
            sound = tf.nn.conv1d(sound, noise(width, 2, 2), stride, "VALID")
        return tf.reduce_sum(sound, 1, keepdims=True) + text

    sounds, _ = feeds(model, spec(None, None, 2), spec(None, None, 2))
    lengths = {sound.shape[1] for sound in sounds}
    assert len(lengths) > 1 and min(lengths) >= 895


def test_an_optional_mask_fits_the_features_and_is_also_left_out():
    def model(features, masks):
        def embedded():
            sides = tf.shape(masks)[2:4]
            return tf.nn.avg_pool2d(tf.reshape(masks, [-1, sides[0], sides[1], 1]), 13, 13, "VALID")

        return features + tf.cond(tf.shape(masks)[1] == 0, lambda: tf.ones_like(features), embedded)

    _, masks = feeds(model, spec(None, 11, 11, 1), spec(None, None, None, None, 1), with_edge_cases=True)
    assert {mask.shape[1] for mask in masks} == {0, 1}
    assert all(side // 13 == 11 for mask in masks if mask.size for side in mask.shape[2:4])


def test_named_dims_are_tied():
    named = {"ids": ["batch", "new"], "mask": ["batch", "past + new"], "cache": [2, "batch", "past"]}
    specs = [InputSpec(name, np.dtype("float32"), shape) for name, shape in named.items()]
    for feed, _ in Sampler(specs, dict, is_large=False, is_random=False):
        (batch, new), (_, _, past) = feed["ids"].shape, feed["cache"].shape
        assert (feed["mask"].shape, feed["cache"].shape) == ((batch, past + new), (2, batch, past))


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (lambda x: tf.sparse.sparse_dense_matmul(x, noise(7, 3)), tf.float32),
        (lambda x: tf.sparse.to_dense(x), tf.string),
        (lambda x: tf.nn.safe_embedding_lookup_sparse(tf.constant(noise(9, 4)), x), tf.int64),
    ],
)
def test_sparse_tensors_are_valid(model, dtype):
    parts = spec(None, 2, dtype=tf.int64), spec(None, dtype=dtype), spec(2, dtype=tf.int64)
    for indices, values, shape in zip(*feeds(lambda *parts: model(tf.SparseTensor(*parts)), *parts)):
        assert len(indices) == len(values) and (np.diff(np.ravel_multi_index(indices.T, shape)) > 0).all()


SPECS = [InputSpec("x:0", np.dtype("float32"), [None, 2]), InputSpec("ids", np.dtype("int32"), [])]


def test_the_users_inputs_take_the_models_types():
    np.savez("in.npz", x=np.ones([3, 2]), ids=7)
    feed = UserFeeds(Path("in.npz"), SPECS).feed(0)
    assert [(name, x.dtype, x.shape) for name, x in feed.items()] == [
        ("x:0", "f4", (3, 2)),
        ("ids", "i4", ()),
    ]


@pytest.mark.parametrize(("save", "name"), [(np.save, "in.npy"), (np.savez, "in.npz")])
def test_the_only_input_needs_no_name(save, name):
    save(name, np.ones([3, 2]))
    assert UserFeeds(Path(name), SPECS[:1]).feed(0)["x:0"].shape == (3, 2)
    with pytest.raises(UsageError, match="no array 'x:0'"):
        UserFeeds(Path(name), SPECS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones([3, 2])}, "no array 'ids'"),
        ({"x": np.ones([3, 2]), "ids": 1, "y": 2}, "'y', which is no input"),
        ({"x": np.ones([3, 3]), "ids": 1}, r"takes float32\[any, 2\]"),
        ({"x": np.ones([3, 2]), "ids": 0.5}, "takes int32"),
        ({"x": np.array([{}]), "ids": 1}, "cannot read"),
    ],
)
def test_wrong_inputs_of_the_users(arrays, message):
    np.savez("in.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        UserFeeds(Path("in.npz"), SPECS).feed(0)


def voice(divide):
    """Repeats each token's embedding for as long as the model predicts."""
    table, predictor = tf.constant(noise(1100, 1024)), tf.constant(noise(1024, 1) / 32)

    def speak(ids, speed):
        tokens = tf.gather(table, ids[0])
        lengths = tf.round(tf.clip_by_value(divide(9 * tf.sigmoid(tokens @ predictor), speed), 1, 50))
        frames = tf.range(tf.reduce_sum(lengths))
        return tf.cast(frames[:, None] < tf.cumsum(lengths[:, 0]), tf.float32) @ tokens[:, :2]

    specs = tf.TensorSpec([1, None], tf.int32), tf.TensorSpec([1])
    return feeds(speak, *specs, count=2, with_edge_cases=True)


def test_a_large_voice_gets_short_texts_and_a_long_one_that_it_speaks_fast():
    texts, speeds = voice(lambda lengths, speed: lengths / speed)
    assert [text.size for text in texts] == [11, 8, 128]
    assert [round(speed.item() / 2) for speed in speeds[:2]] == [1, 1] and speeds[2] >= 8


def test_a_divisor_of_a_constant_is_no_speed():
    texts, _ = voice(lambda lengths, speed: lengths * (2 / speed))
    assert texts[0].size == 45
