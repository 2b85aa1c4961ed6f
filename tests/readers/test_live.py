import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.readers.in_memory import read_function, read_keras_model
from flow2onnx.runtimes.tensorflow import TensorFlowRunner
from flow2onnx.verify.models.tensorflow.programs import original_program
from frozen_graphs import assert_computes, noise

X, Y = noise(2, 3), noise(2, 3) ** 2
BOTH = pytest.mark.parametrize("library", [keras, tf_keras])


def spec(name=None):
    return tf.TensorSpec([None, 3], name=name)


def check(model, feed, expected):
    """What was read and the graph that TensorFlow traced both compute `expected`."""
    assert [source.name for source in model.inputs] == list(feed)
    assert_computes(model, feed, expected)
    assert_computes(model, feed, TensorFlowRunner(original_program(model)).run(feed))


def test_names_of_a_function():
    check(read_function(lambda x, y: x - y, [spec(), Y]), {"x": X, "y": Y}, {"Identity:0": X - Y})
    pair = tf.function(lambda x, y: (x, x * y), [spec("A"), spec("b")])
    check(read_function(pair), {"A": X, "b": Y}, {"Identity:0": X, "Identity_1:0": X * Y})
    nested = read_function(lambda d: {"z": d["q"] - d["p"], "a": -d["p"]}, [{"q": spec(), "p": spec()}])
    check(nested, {"d_p": X, "d_q": Y}, {"a": -X, "z": Y - X})


def test_what_a_function_captures():
    weight, offset = tf.Variable(noise(3, 3)), tf.constant(noise(200, 3))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["b", "a"], [7, 5]), 0)
    function = lambda x, key: x @ weight @ weight + tf.gather(offset, table[key])
    model = read_function(function, [spec(), tf.TensorSpec([], tf.string)])
    check(model, {"x": X, "key": np.array("b", object)}, {"Identity:0": function(X, tf.constant("b"))})
    assert [node.op for node in model.nodes.values()].count("VarHandleOp") == 1


def test_a_function_that_cannot_be_traced():
    with pytest.raises(UsageError, match="pass input_signature"):
        read_function(tf.function(lambda x: x))
    with pytest.raises(ModelError, match=r"cannot trace.*Dimensions must be equal"):
        read_function(lambda x: x @ tf.ones([4, 4]), [spec()])


def model_that_needs_its_length(library):
    class Halves(library.layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return x * (x.shape[1] // 2)

    x = library.Input([None], name="x")
    y = Halves(name="y", **({"dynamic": True} if library is tf_keras else {}))
    model = library.Model(x, y(x))
    y._dynamic = False  # Keras 2 traces a layer as it is connected, unless that is dynamic.
    return model


@BOTH
def test_a_model_that_needs_fixed_sizes_is_traced_at_the_given_ones(library):
    source = model_that_needs_its_length(library)
    check(read_keras_model(source, inputs=["x[batch,4]"]), {"x": noise(2, 4)}, {"y": 2 * noise(2, 4)})


@BOTH
def test_a_refusal_names_the_layer_and_the_open_dims_and_quotes_no_traceback(library):
    with pytest.raises(ModelError) as refusal:
        read_keras_model(model_that_needs_its_length(library), inputs=["x[1,-1]"])
    layer = "Halves" if library is keras else "y"
    assert str(refusal.value) == (
        f"TensorFlow cannot trace the model with these inputs (TypeError in {layer}: unsupported operand"
        " type(s) for //: 'NoneType' and 'int'): if its code needs fixed sizes, put them in place of -1 in"
        " --inputs 'x[1,-1]'"
    )


@BOTH
@pytest.mark.parametrize("as_dicts", [False, True])
def test_functional_models(library, as_dicts):
    a, b = library.Input([3], name="a"), library.Input([3], name="b")
    outputs = [library.layers.Subtract(name="less")([a, b]), library.layers.Dense(2, name="dense")(b)]
    source = library.Model(*(({"b": b, "a": a}, dict(zip("pq", outputs))) if as_dicts else ([a, b], outputs)))
    expected = {"less": X - Y, "dense": source.get_layer("dense")(Y)}
    check(read_keras_model(source), {"a": X, "b": Y}, expected)
    check(read_keras_model(source, (spec("u"), spec("v"))), {"u": X, "v": Y}, expected)
    with pytest.raises(UsageError, match="has 2 inputs"):
        read_keras_model(source, [spec()])


@BOTH
def test_sequential_models(library):
    layers = lambda: [library.layers.Dropout(0.5), library.layers.Dense(2, name="last")]
    source = library.Sequential([library.Input([3], name="x"), *layers()])
    check(read_keras_model(source), {"x": X}, {"last": source(X)})
    unbuilt = library.Sequential(layers())
    model = read_keras_model(unbuilt, spec("u"))
    check(model, {"u": X}, {"last": unbuilt(X)})


@BOTH
def test_subclassed_models(library):
    class Scaled(library.Model):
        def call(self, x, training=False):
            return x * 2, x + (1 if training else 0)

    class Difference(library.Model):
        def call(self, left, right):
            return {"difference": left - right}

    names = ["Identity:0", "Identity_1:0"] if library is keras else ["output_1", "output_2"]
    check(read_keras_model(Scaled(), [spec()]), {"args_0": X}, dict(zip(names, [2 * X, X])))
    check(read_keras_model(Difference(), [spec("l"), spec("r")]), {"l": X, "r": Y}, {"difference": X - Y})
    with pytest.raises(UsageError, match="pass input_signature"):
        read_keras_model(Scaled())
