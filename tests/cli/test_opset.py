"""An opset that the user left open is raised as the model needs. A given one never is."""

from pathlib import Path

import onnx
import pytest
import tensorflow as tf

import flow2onnx
from commands import convert, refusal, save_dense


def save_pattern():
    with tf.Graph().as_default() as graph:
        names = tf.compat.v1.placeholder(tf.string, [None], "names")
        tf.identity(tf.strings.regex_full_match(names, "a+b"), "y")
    Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return "model.pb"


def test_it_is_raised_and_a_note_says_why():
    assert "note: the opset was raised from 18 to 20 for StaticRegexFullMatch" in convert(save_pattern())
    assert onnx.load("out.onnx").opset_import[0].version == 20
    assert flow2onnx.from_file("model.pb", verify=False)[0].opset_import[0].version == 20


def test_a_given_opset_stays():
    assert "--opset 20" in refusal(save_pattern(), "--opset", "18", "--no-verify", code=1)
    with pytest.raises(flow2onnx.UnsupportedError, match="opset 20"):
        flow2onnx.from_file("model.pb", opset=18, verify=False)


def test_it_stays_where_nothing_needs_more():
    summary = convert(save_dense())
    assert "opset 18" in summary and "raised" not in summary
