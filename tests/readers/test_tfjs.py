import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import reader_samples
from flow2onnx.errors import ModelError, UnsupportedError, UsageError
from flow2onnx.readers.graphdef.reader import read_graph_def
from flow2onnx.readers.tfjs.reader import read_tfjs
from flow2onnx.readers.tfjs.weights import read_weights
from frozen_graphs import assert_computes, noise, ops_of, run_frozen
from reader_samples import KERNEL, split_constants, write_tfjs

v1 = tf.compat.v1
IMAGE = noise(2, 4, 4, 2)


def graph_def_of(build):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_graph_model_with_weights_across_shards(tmp_path, encoding):
    path = reader_samples.tfjs_graph(tmp_path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    expected = run_frozen(read_graph_def(reader_samples.graphdef(tmp_path)), {"x:0": IMAGE})
    assert_computes(read_tfjs(tmp_path), {"x:0": IMAGE}, expected)


@pytest.mark.parametrize("nested", [False, True])
def test_a_signature_gives_the_names_and_integers_have_32_bits(tmp_path, nested):
    def build():
        rows = tf.gather(
            v1.placeholder(tf.uint8, [3, 2], "table"), v1.placeholder(tf.int64, [None], "ids") + 1
        )
        tf.argmax(rows, 1, name="y")

    inputs = {"which": {"name": "ids:0"}, "table": {"name": "table"}}
    signature = {"signature": {"inputs": inputs, "outputs": {"best": {"name": "y:0"}}}}
    extra = {"userDefinedMetadata": signature} if nested else signature
    model = read_tfjs(write_tfjs(tmp_path / "m.json", *split_constants(graph_def_of(build)), **extra))
    assert [(source.name, source.dtype) for source in model.inputs] == [
        ("which", np.int32),
        ("table", np.int32),
    ]
    assert_computes(model, {"which": [1, 0], "table": [[0, 0], [3, 2], [9, 256]]}, {"best": np.int32([1, 0])})


def test_quantized_weights(tmp_path):
    affine = lambda dtype, stored: {
        "dtype": dtype,
        "quantization": {"dtype": stored, "scale": 0.5, "min": -1},
    }
    stored = {
        "bytes": (np.uint8([0, 1, 255]), affine("float32", "uint8")),
        "words": (np.uint16([1, 3, 60000]), affine("int32", "uint16")),
        "halves": (np.float16([0.1]), {"dtype": "float32", "quantization": {"dtype": "float16"}}),
    }
    path = write_tfjs(tmp_path / "m.json", {}, stored, shard_size=4)
    weights = read_weights(path, json.loads(path.read_text())["weightsManifest"])
    expected = [np.float32([-1, -0.5, 126.5]), np.int32([0, 1, 29999]), np.float32(np.float16([0.1]))]
    for name, value in zip(stored, expected):
        np.testing.assert_array_equal(weights.arrays[name], value, strict=True)


def fused_model(path, op, steps, operands):
    def build():
        inputs = [v1.placeholder(tf.float32, [None, 4, 4, 2], "x"), tf.constant(KERNEL)]
        tf.nn.conv2d(*inputs, [1, 2, 2, 1], "SAME", name="y")
        for number, operand in enumerate(operands):
            tf.constant(operand, name=f"operand_{number}")

    graph_def = graph_def_of(build)
    node = next(node for node in graph_def.node if node.name == "y")
    node.op = op
    node.input.extend(f"operand_{number}" for number in range(len(operands)))
    node.attr["fused_ops"].list.s.extend(step.encode() for step in steps)
    node.attr["leakyrelu_alpha"].f = 0.25
    return read_tfjs(write_tfjs(path / "m.json", *split_constants(graph_def)), outputs=["y:0"])


@pytest.mark.parametrize(
    ("op", "steps", "finish"),
    [
        ("_FusedConv2D", ["BiasAdd"], lambda y, bias: y + bias),
        ("_FusedConv2D", ["BiasAdd", "Relu6"], lambda y, bias: np.clip(y + bias, 0, 6)),
        ("_FusedConv2D", ["BiasAdd", "LeakyRelu"], lambda y, bias: np.maximum(y + bias, (y + bias) / 4)),
        ("_FusedConv2D", ["BiasAdd", "Prelu"], lambda y, b, a: np.where(y + b < 0, a * (y + b), y + b)),
        ("FusedDepthwiseConv2dNative", ["NoOp", "Prelu"], lambda y, a: np.where(y < 0, a * y, y)),
    ],
)
def test_fused_ops_become_plain_ones(tmp_path, op, steps, finish):
    convolve = tf.nn.conv2d if op == "_FusedConv2D" else tf.nn.depthwise_conv2d
    y = convolve(IMAGE, KERNEL, [1, 2, 2, 1], "SAME").numpy()
    operands = [noise(y.shape[-1]) * (number + 1) for number in range(finish.__code__.co_argcount - 1)]
    model = fused_model(tmp_path, op, steps, operands)
    assert op not in ops_of(model)
    assert_computes(model, {"x:0": IMAGE}, {"y:0": finish(y, *operands)})


def test_an_unknown_fusion_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"fuses.*Mish"):
        fused_model(tmp_path, "_FusedConv2D", ["Mish"], [])


@pytest.mark.parametrize("by_number", [False, True])
def test_tables_come_from_the_initializer_graph(tmp_path, by_number):
    new_table = lambda: tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int32, name="table")

    def fill():
        tf.raw_ops.LookupTableImportV2(
            table_handle=new_table(),
            keys=tf.constant(["a", "b"], name="k"),
            values=tf.constant([4, 5], name="v"),
        )

    def look_up():
        table = v1.placeholder(tf.resource, [], "handle") if by_number else new_table()
        tf.raw_ops.LookupTableFindV2(
            table_handle=table, keys=v1.placeholder(tf.string, [None], "x"), default_value=-1, name="y"
        )

    (initializer, first), (topology, second) = (
        split_constants(graph_def_of(build)) for build in (fill, look_up)
    )
    signatures = {
        "signature": {"inputs": {"x:0": {"name": "x:0"}, "unknown": {"name": "handle:0", "resourceId": 7}}},
        "initializerSignature": {"outputs": {"table:0": {"name": "table:0", "resourceId": 7}}},
    }
    path = write_tfjs(
        tmp_path / "m.json",
        topology,
        first | second,
        modelInitializer=initializer,
        **(signatures if by_number else {}),
    )
    assert_computes(read_tfjs(path, outputs=["y:0"]), {"x:0": ["b", "c"]}, {"y:0": np.int32([5, -1])})


def test_a_constant_without_a_weight_is_not_taken_for_zeros(tmp_path):
    topology, weights = split_constants(
        graph_def_of(lambda: v1.placeholder(tf.float32) * tf.constant(2.0, name="c"))
    )
    with pytest.raises(ModelError, match="no weight for the constant 'c'"):
        read_tfjs(write_tfjs(tmp_path / "m.json", topology, {"other": weights["c"]}))


def test_a_shard_must_lie_in_the_models_folder(tmp_path):
    path = reader_samples.tfjs_graph(tmp_path)
    path.write_text(path.read_text().replace("shard0.bin", "../shard0.bin"))
    with pytest.raises(ModelError, match="outside its folder"):
        read_tfjs(path)


def test_a_layers_model_matches_weights_by_name_in_any_order(tmp_path):
    layers = tf_keras.layers
    inner = tf_keras.Sequential([layers.Dense(3, name="dense"), layers.Dense(3, name="dense_1")], "inner")
    recurrent = layers.Bidirectional(layers.SimpleRNN(2, name="rnn"), name="both")
    source = tf_keras.Sequential([tf_keras.Input([2, 3], name="x"), inner, recurrent])
    weights = {
        w.name.removesuffix(":0").replace("simple_rnn_cell/", ""): w.numpy() for w in source.weights[::-1]
    }
    topology, x = json.loads(source.to_json()), noise(1, 2, 3)
    assert_computes(
        read_tfjs(write_tfjs(tmp_path / "m.json", topology, weights)), {"x": x}, {"both": source(x)}
    )
    del weights["dense/bias"]
    with pytest.raises(ModelError, match="without a value: dense/bias"):
        read_tfjs(write_tfjs(tmp_path / "m.json", topology, weights))


def test_a_layers_model_takes_a_shape_but_no_cut(tmp_path):
    path = reader_samples.tfjs_layers(tmp_path)
    assert read_tfjs(path, ["image:0[1,4,4,2]"], ["scores"]).inputs[0].shape == (1, 4, 4, 2)
    with pytest.raises(UsageError, match="no output 'conv': choose from scores"):
        read_tfjs(path, outputs=["conv"])
