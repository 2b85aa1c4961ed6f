"""Dims that the user names, and ties by giving them one name."""

import keras
import pytest
import tensorflow as tf

import flow2onnx
from commands import demo, interface, ops, refusal, run, save_graph


def masked_sum(ids, mask):
    return tf.reshape(ids * mask, tf.shape(mask)) + 1


def test_tied_dims_name_the_output_and_spare_a_reshape():
    model = save_graph(masked_sum, ids=[None, None], mask=[None, None])
    words = ["--inputs", "ids[batch,tokens],mask[batch, tokens]", "--outputs", "y", "--require-verified"]
    assert run(model, *words, "--output", "out.onnx").code == 0
    assert [shape for side in interface() for shape in side.values()] == [["batch", "tokens"]] * 3
    assert ops() == ["Mul", "Add"]


def test_a_name_of_ours_ties_nothing_to_one_of_the_users():
    model, _ = flow2onnx.from_file(demo(), shape_override={"image": [None, "batch", "width", 3]})
    assert interface(model)[0] == {"image": ["batch_", "batch", "width", 3]}


@pytest.mark.parametrize("name", ["demo", "demo.keras", "demo.tflite"])
def test_every_format_takes_names(name):
    words = ["--inputs", "image[n,side,side,3]", "--output", "out.onnx", "--require-verified"]
    assert run(demo(name), *words).code == 0
    assert interface()[0] == {"image": ["n", "side", "side", 3]}


def test_a_formula_is_no_name():
    assert "cannot read the shape" in refusal(demo(), "--inputs", "image[2*n,8,8,3]")
    with pytest.raises(flow2onnx.UsageError, match="no name for a dim"):
        flow2onnx.from_keras(
            keras.Sequential([keras.Input([2], name="x"), keras.layers.ReLU()]),
            shape_override={"x": ["a b", 2]},
        )
