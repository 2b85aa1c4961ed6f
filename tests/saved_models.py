"""Saving a function as a SavedModel, and converting a model with verification."""

import onnx
import tensorflow as tf

from commands import run


def save(function, *specs, tracked=None):
    module = tf.Module()
    module.tracked = tracked
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, "model", module.serve)
    return "model"


def verified(*words):
    code, out, err = run(*words, "--output", "out.onnx", "--require-verified")
    assert code == 0, out + err
    onnx.checker.check_model("out.onnx", full_check=True)
    return out
