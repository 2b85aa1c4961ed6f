"""A model is data, and a runtime's trouble stays in its own process."""

import os
from pathlib import Path

import pytest
import tensorflow as tf

from commands import python, save_dense, save_graph
from flow2onnx.errors import ModelError
from flow2onnx.options import Source
from flow2onnx.pipeline.load import read
from flow2onnx.readers.graphdef.reader import read_graph_def
from flow2onnx.source.graph import SourceNode
from flow2onnx.verify import Boundary, Check
from flow2onnx.verify.models.safety import Unsafe, refuse_unsafe
from graphs import built, finished
from verifying import spec, verdict_on

pytestmark = pytest.mark.own_children


@pytest.mark.parametrize(
    "op",
    "PyFunc EagerPyFunc ReadFile WriteFile SaveV2 RestoreV2 MatchingFiles TFRecordDataset RpcCall Send"
    " CollectiveReduceV2 DebugIdentityV2 FlexWriteFile WriteScalarSummary ImmutableConst".split(),
)
def test_ops_that_reach_outside(op):
    with pytest.raises(Unsafe, match=f"its {op} op 'n'"):
        refuse_unsafe([SourceNode("r", "ReadVariableOp"), SourceNode("n", op)])


def test_a_graph_that_writes_a_file_is_not_run():
    def model(x):
        with tf.control_dependencies([tf.io.write_file(str(Path("written").absolute()), "text")]):
            return x + 1

    verdict = verdict_on(read_graph_def(Path(save_graph(model, x=[2])), ["x:0"], ["y:0"]))
    assert (
        verdict.status == "not verified"
        and "WriteFile op" in verdict.reason
        and "uses files" in verdict.reason
    )
    assert not Path("written").exists()


@pytest.mark.parametrize("effect", ["print", "table"])
def test_a_saved_model_that_names_a_file_in_a_function_is_not_run(effect):
    outside = Path("outside.txt").absolute()
    outside.write_text("word\n")

    @tf.function
    def inner(x):
        if effect == "print":
            tf.print(x, output_stream=f"file://{outside}")
        else:
            table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
            tf.raw_ops.InitializeTableFromTextFileV2(
                table_handle=table, filename=str(outside), key_index=-2, value_index=-1
            )
        return x + 1

    module = tf.Module()
    module.serve = tf.function(lambda x: inner(x), input_signature=[spec(2)])
    tf.saved_model.save(module, "model", module.serve)
    Path("out.onnx").write_bytes(finished(built(lambda b, x: x + 1, [2])))
    if effect == "table":
        with pytest.raises(ModelError, match="leads outside its folder"):
            read(Source(Path("model")))
        return
    with Check(read(Source(Path("model")))) as check:
        verdict = check.run(Path("out.onnx"), Boundary({"x": "x0"}, {"output_0": "y0"}))
    assert verdict.status == "not verified" and "uses files" in verdict.reason
    assert outside.read_text() == "word\n"


def test_no_log_noise_and_no_tensorflow_in_the_process():
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    script = (
        "import sys, flow2onnx\n"
        f"flow2onnx.from_file({save_dense()!r}, require_verified=True)\n"
        "print('tensorflow' in sys.modules)"
    )
    assert python("-c", script, env=environment) == (0, "False\n", "")
