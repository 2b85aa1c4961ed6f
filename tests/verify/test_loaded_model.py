"""A model that only `tf.saved_model.load` can restore is held against that, or the summary says otherwise."""

from unittest import mock

import keras
import pytest
import tensorflow as tf

from commands import run
from flow2onnx.readers.saved_model.objects import SavedObjects
from saved_models import verified

AS_READ = "as flow2onnx read them"


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = tf.Module()
    module.model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3, "tanh")])
    serve = lambda x, text: {"y": module.model(x), "text": tf.strings.upper(text)}
    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([], tf.string)]
    module.serve = tf.function(serve, input_signature=specs, autograph=False)
    return module


def test_wrongly_read_weights_are_a_mismatch(module):
    tf.saved_model.save(module, "model", module.serve)
    assert AS_READ not in verified("model")
    values_of = SavedObjects.values_of
    with mock.patch.object(SavedObjects, "values_of", lambda *given: [x.T for x in values_of(*given)]):
        code, out, err = run("model", "--output", "wrong.onnx")
    assert code == 3
    assert "the reader of saved_model" in out + err


def test_a_cut_is_checked_as_read_and_says_so(module):
    tf.saved_model.save(module, "model", module.serve)
    assert AS_READ in verified("model", "--outputs", "MatMul")


def test_a_model_with_a_function_that_uses_files_is_not_loaded(module):
    module.other = tf.function(lambda: tf.io.read_file("absent.txt"), input_signature=[], autograph=False)
    tf.saved_model.save(module, "model", module.serve)
    assert AS_READ in verified("model")
