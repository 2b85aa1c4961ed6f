"""`flow2onnx.export` takes anything that converts, has a keyword for every flag, and returns the report."""

import json
import os
from pathlib import Path

import jax
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import flow2onnx
from commands import compute, demo, graph_def, interface, python, run, save_dense
from flow2onnx.api.exporting import KEYWORDS
from flow2onnx.cli.convert import COMMAND
from flow2onnx.cli.verify import COMMAND as VERIFY
from flow2onnx.readers.formats import FORMATS

X = np.float32([[1, -2, 3]])

ON_JAX = """
import sys; sys.modules["tensorflow"] = None  # as if it were not installed
import flow2onnx, keras, numpy as np, onnxruntime

def computed(feed):
    session = onnxruntime.InferenceSession("m.onnx")
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed)))

a, b = keras.Input((None, 3), name="steps"), keras.Input((2,), name="user")
hidden = keras.layers.BatchNormalization()(keras.layers.GlobalAveragePooling1D()(a))
outputs = {"price/eur": keras.layers.Dense(1, "gelu")(keras.layers.Dropout(0.5)(hidden)), "click": b * 2}
model = keras.Model({"steps": a, "user": b}, outputs)
assert flow2onnx.export(model, "m.onnx").verification.status == "verified"
feed = {"steps": np.ones((4, 5, 3), np.float32), "user": np.ones((4, 2), np.float32)}
found, wanted = computed(feed), model.predict(feed, verbose=0)
assert found.keys() == wanted.keys() and all(np.allclose(found[k], wanted[k], atol=1e-5) for k in wanted)
first = open("m.onnx", "rb").read()
flow2onnx.export(model, "m.onnx", verify=False)
assert open("m.onnx", "rb").read() == first

class Pair(keras.Model):
    def call(self, x):
        return x + 1, x * 2

signature = [keras.InputSpec("int32", (None, 2), name="x")]
flow2onnx.export(Pair(), "m.onnx", input_signature=signature, verify=False)
assert [y.tolist() for y in computed({"x": np.int32([[1, 5]])}).values()] == [[[2, 6]], [[2, 10]]]

stateful = keras.Sequential([keras.Input(batch_shape=(1, 2, 3)), keras.layers.GRU(2, stateful=True)])
steps, state = flow2onnx.export(stateful, "m.onnx", verify=False).result.inputs[0].name, {}
for x in np.float32(np.random.default_rng(0).normal(size=(3, 1, 2, 3))):
    (_, y), (name, after) = computed({steps: x, **state}).items()
    state = {name.removesuffix("_next"): after}
    assert np.allclose(y, stateful(x), atol=1e-5)
"""


def with_dict_outputs():
    x = keras.Input((3,), name="features")
    return keras.Model(x, {"price": keras.layers.Dense(1, "gelu")(x), "click": keras.layers.Dense(2)(x)})


def test_a_keras_model_keeps_the_keys_of_its_outputs():
    model = with_dict_outputs()
    report = flow2onnx.export(model, "out.onnx")
    assert report.verification.status == "verified" and report.result.files == ["out.onnx"]
    assert interface() == ({"features": ["batch", 3]}, {"click": ["batch", 2], "price": ["batch", 1]})
    np.testing.assert_allclose(compute("out.onnx", X)[1], model(X)["price"], atol=1e-6)

    model.save("model.keras")
    ended = run("model.keras", "--onnx", "out.onnx", "--require-verified", command=VERIFY)
    assert ended.code == 0 and "fingerprint" not in ended.out


def test_keras_on_its_jax_backend():
    ended = python("-c", ON_JAX, env=os.environ | {"KERAS_BACKEND": "jax"})
    assert ended.code == 0, ended.err


class Doubler(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def __call__(self, x):
        return {"y": x * 2}


def loaded():
    module = Doubler()
    tf.saved_model.save(module, "saved", module.__call__)
    return tf.saved_model.load("saved")


def as_tflite():
    function = Doubler().__call__.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()


JAX_SPEC = jax.ShapeDtypeStruct([1, 3], np.float32)
MODELS = {
    "a function of TensorFlow": lambda: (lambda x: x * 2, [tf.TensorSpec([None, 3])]),
    "a module": lambda: (Doubler(), None),
    "a loaded SavedModel": lambda: (loaded(), None),
    "a GraphDef": lambda: (graph_def(lambda x: x * 2, x=[None, 3]), None),
    "the bytes of TensorFlow Lite": lambda: (as_tflite(), None),
    "a function of JAX": lambda: (lambda x: x * 2, [JAX_SPEC]),
    "a jitted function": lambda: (jax.jit(lambda x: x * 2), [X]),
    "an export of JAX": lambda: (jax.export.export(jax.jit(lambda x: x * 2))(JAX_SPEC), None),
    "a Keras layer": lambda: (keras.layers.Rescaling(2), [keras.InputSpec("float32", (None, 3))]),
}


@pytest.mark.parametrize("kind", MODELS)
def test_anything_that_converts(kind):
    model, signature = MODELS[kind]()
    report = flow2onnx.export(model, "out.onnx", input_signature=signature, verify=False)
    assert report.source.fingerprint and not report.source.files
    np.testing.assert_array_equal(compute("out.onnx", X)[0], X * 2)


def test_a_model_in_memory_gives_the_same_bytes_each_time():
    model = with_dict_outputs()
    hashes = [flow2onnx.export(model, "out.onnx", verify=False).result.sha256 for _ in range(2)]
    model.set_weights([weight + 1 for weight in model.get_weights()])
    changed = flow2onnx.export(model, "out.onnx", verify=False)
    assert hashes[0] == hashes[1] != changed.result.sha256


def test_every_flag_is_a_keyword():
    flags = set(vars(COMMAND.parser().parse([])))
    assert flags - {"model", "output", *FORMATS} == KEYWORDS


def test_keywords_give_the_bytes_that_flags_do():
    flags = ["--inputs-as-nchw", "image", "--rename-outputs", "y", "--metadata", "a=b", "--opset", "13"]
    assert run(demo(), *flags, "-o", "command.onnx", "--no-verify").code == 0
    options = {"inputs_as_nchw": "image", "rename_outputs": {"scores": "y"}, "metadata": {"a": "b"}}
    flow2onnx.export(demo(), "api.onnx", opset=13, verify=False, **options)
    assert Path("api.onnx").read_bytes() == Path("command.onnx").read_bytes()


def test_the_report_has_the_keys_of_the_json():
    report = flow2onnx.export(save_dense(), "out.onnx", verify=False, report="report.json", max_rank=3)
    assert report == json.loads(Path("report.json").read_text())
    assert (report.exit_code, report.options.max_rank, report.result.inputs[0].name) == (0, 3, "x:0")
    assert report.versions.onnx == onnx.__version__ and report.result.ops["Relu"] == 1
    with pytest.raises(AttributeError, match="verification"):
        _ = report.verdict


def test_a_mismatch_raises_with_the_report():
    flow2onnx.tf_op("Relu", replace=True)(lambda b, x: x * 2)
    with pytest.raises(flow2onnx.VerificationError) as caught:
        flow2onnx.export(save_dense(), "out.onnx")
    assert (caught.value.report.exit_code, caught.value.report.result.files) == (3, ["out.mismatch.onnx"])


def test_a_refusal_is_written_to_the_report_too():
    with pytest.raises(flow2onnx.ModelError):
        flow2onnx.export("absent", "out.onnx", report="report.json")
    assert json.loads(Path("report.json").read_text())["exit_code"] == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (3, {}, "is no model"),
        (onnx.ModelProto(), {}, "optimize_model"),
        (lambda x: x, {"input_signature": [X]}, "tf.function or in jax.jit"),
        ("model.pb", {"input_signature": [X]}, "has its own signature"),
        ("model.pb", {"format": "caffe"}, "saved_model"),
    ],
)
def test_wrong_usage(model, options, message):
    with pytest.raises(flow2onnx.UsageError, match=message):
        flow2onnx.export(model, "out.onnx", **options)


def test_a_misspelled_keyword():
    with pytest.raises(TypeError, match="did you mean 'inputs_as_nchw'"):
        flow2onnx.export("model.pb", "out.onnx", input_as_nchw=["x"])


def test_none_stands_for_a_keywords_default():
    report = flow2onnx.export(save_dense(), "out.onnx", verify=None, optimize=None)
    assert report.verification.status == "verified" and not report.options


def test_the_tensors_of_a_dict_are_named_after_a_parameter_that_ends_in_a_number():
    add = tf.function(lambda input_1: input_1["ids"] + input_1["mask"], autograph=False)
    specs = {"ids": tf.TensorSpec([2]), "mask": tf.TensorSpec([2])}
    flow2onnx.export(add, "out.onnx", input_signature=[specs], verify=False)
    assert list(interface()[0]) == ["input_1_ids", "input_1_mask"]
