import numpy as np
import pytest
import tensorflow as tf

from covering import covers_each
from flow2onnx.errors import UsageError
from flow2onnx.readers.checkpoint.reader import read_checkpoint
from flow2onnx.readers.graphdef.reader import read_graph_def
from graphs import assert_same, checked_session
from oracle import Row, awkward, convert, noise, table

X = noise(2, 3)
SCALE = tf.Variable(noise(3))
raw, v1 = tf.raw_ops, tf.compat.v1


def handed_on(x):
    x = raw.PreventGradient(input=raw.Snapshot(input=tf.stop_gradient(x)), message="no")
    x = v1.placeholder_with_default(tf.debugging.check_numerics(x, "finite"), [None, 3])
    return tf.identity_n([-tf.ensure_shape(x, [None, 3]), x])


ROWS = [
    Row("handed_on", handed_on, X, counts={"Neg": 1}),
    Row("constants", lambda x: [x + awkward(4, 1, 3), np.int64(2**62 + 1), ["é", ""], [True]], X),
    Row("variable", lambda x: x * SCALE, X),
    Row("call", lambda x: tf.function(lambda y: (y * SCALE, -y), autograph=False)(x), X),
]
test_rows = table(ROWS)


@covers_each("op", {"Variable": "Variable", "VariableV2": "VariableV2"})
def test_a_variable_of_tensorflow_1_is_its_saved_value(op, tmp_path, opset):
    with tf.Graph().as_default(), v1.Session() as session:
        variable = getattr(raw, op)(shape=[3], dtype=tf.float32, name="scale")
        y = v1.placeholder(tf.float32, [None, 3], "x") * variable
        session.run(raw.Assign(ref=variable, value=noise(3)))
        expected = session.run(y, {"x:0": X})
        v1.train.Saver({"scale": variable}).save(session, str(tmp_path / "model"))
    source = read_checkpoint(tmp_path / "model.meta", ["x:0"], [y.name])
    assert_same(checked_session(convert(source, opset)).run(None, {"x:0": X}), [expected])


def test_a_placeholder_that_is_no_input_is_named():
    with tf.Graph().as_default() as graph:
        y = v1.placeholder(tf.float32, [2], "x") + v1.placeholder(tf.float32, [2], "offset")
    with pytest.raises(UsageError, match=r"(?s)offset.*--inputs"):
        convert(read_graph_def(graph.as_graph_def().SerializeToString(), ["x:0"], [y.name]), 18)
