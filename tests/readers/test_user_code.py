"""--trust-code, and the layers of a --plugin."""

import builtins
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import flow2onnx
from commands import compute, convert, refusal, scratch  # noqa: F401
from flow2onnx.cli.convert import COMMAND
from flow2onnx.readers.keras.user_code import UserCode
from flow2onnx.translate.plugins import load_plugins
from frozen_graphs import noise

X = noise(2, 3)
FORMATS = pytest.mark.parametrize(
    ("library", "name"), [(k, n) for k in (keras, tf_keras) for n in ("m.keras", "m.h5")]
)
PLUGIN = """
from os import system
import {} as keras

def halve(x):
    return x / 2

class Twice(keras.layers.Layer):
    def call(self, x):
        return x * 2
"""


def save_with(library, path, *layers):
    library.Sequential([library.Input([3], name="x"), *layers]).save(path)
    return path


@FORMATS
def test_a_lambda_runs_only_if_it_is_trusted(library, name):
    path = save_with(library, name, library.layers.Lambda(lambda x: tf.nn.relu(x) * np.float32(2)))
    assert "--trust-code" in refusal(path, code=1)
    convert(path, "--trust-code")
    np.testing.assert_array_equal(compute("out.onnx", X)[0], X.clip(0) * 2)
    assert not hasattr(builtins, "tf")


def test_trust_from_python_and_in_the_help():
    path = save_with(keras, "m.keras", keras.layers.Lambda(lambda x: -x))
    model, _ = flow2onnx.convert.from_file(path, trust_code=True, require_verified=True)
    np.testing.assert_array_equal(compute(model, X)[0], -X)
    assert "run code from a Keras file" in COMMAND.parser().format_help()


@FORMATS
def test_what_a_plugin_defines_is_found_by_name(library, name):
    Path("my_layers.py").write_text(PLUGIN.format(library.__name__))
    defined = runpy.run_path("my_layers.py", run_name="training_script")
    # Keras 2 itself cannot read a custom activation back from an HDF5 file.
    is_readable = (library, name) != (tf_keras, "m.h5")
    last = library.layers.Activation(defined["halve"]) if is_readable else library.layers.Rescaling(0.5)
    path = save_with(library, name, defined["Twice"](), last)
    assert "--plugin" in refusal(path, code=1)
    convert(path, "--plugin", "my_layers.py")
    np.testing.assert_array_equal(compute("out.onnx", X)[0], X)


def test_a_file_cannot_name_what_a_plugin_only_imports():
    Path("my_layers.py").write_text(PLUGIN.format("keras"))
    load_plugins(["my_layers.py"])
    assert {"Twice", "halve", "system", "keras"} & UserCode(["my_layers.py"]).objects(keras).keys() == {
        "Twice",
        "halve",
    }
