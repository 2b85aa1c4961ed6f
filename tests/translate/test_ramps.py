import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import flow2onnx

RAMP = np.arange(512, dtype=np.float32)


def shared_step(x):
    step = x * 0.3
    return step * RAMP + step


@pytest.mark.parametrize(
    ("model", "x", "products"),
    [
        (lambda x: tf.cast(tf.linspace(x, x + 511, 512), tf.int32), 0, 1),
        (lambda x: RAMP * (x / 511), [[511], [77]], 1),
        (shared_step, 77, 2),
    ],
    ids=["indices", "ramp first", "shared step"],
)
def test_points_have_tensorflows_last_bits(model, x, products):
    x = np.array(x, np.float32)
    function = tf.function(model, [tf.TensorSpec(x.shape, name="x")], autograph=False)
    converted, _ = flow2onnx.from_function(function, verify=False)
    (found,) = onnxruntime.InferenceSession(converted.SerializeToString()).run(None, {"x": x})
    assert np.array_equal(found, function(x))
    assert [node.op_type for node in converted.graph.node].count("Mul") == products
