"""A deep model in bfloat16 is far from any file that computes in float32. Faults must still be caught."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import tensorflow as tf

import flow2onnx
from flow2onnx.translate.registry import tf_op
from oracle import noise
from verifying import spec, verdict_of

LAYERS = [(noise(16, 16, seed=seed) * 0.4).astype(ml_dtypes.bfloat16) for seed in range(24)]


def deep(x, tanh=tf.tanh):
    for weights in LAYERS:
        x = tanh(x @ weights)
    return x


def test_a_deep_saved_model_is_verified_on_samples_in_bfloat16():
    module = tf.Module()
    module.scale = tf.Variable(tf.constant(1.5, tf.bfloat16))
    signature = [tf.TensorSpec([8, 16], tf.bfloat16, "x")]
    tf.saved_model.save(module, "model", tf.function(lambda x: deep(x * module.scale), signature))
    np.savez("samples.npz", x=noise(8, 16).astype(ml_dtypes.bfloat16))
    verification = flow2onnx.export("model", "out.onnx", sample_inputs="samples.npz")["verification"]
    assert verification["status"] == "verified" and "computed in float32" in str(verification["notes"])


def test_a_fault_below_the_tolerance_of_one_op_is_caught_and_located():
    tf_op("Tanh", replace=True)(lambda b, x: b.op("Tanh", x) * 1.015)
    verdict = verdict_of(deep, spec(8, 16, dtype=tf.bfloat16))
    assert (verdict.status, verdict.cause.op) == ("mismatch", "Tanh")


def test_a_deep_function_of_jax_is_verified():
    signature = [jax.ShapeDtypeStruct((8, 16), jnp.bfloat16)]
    function = lambda x: deep(x, jnp.tanh)
    verification = flow2onnx.export(function, "out.onnx", input_signature=signature)["verification"]
    assert verification["status"] == "verified" and "computed in float32" in str(verification["notes"])
