"""`--target web` as a user meets it: the check in Node.js, the refusals, and the summary."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import parser

from commands import WEIGHTS, convert, ops, read_report, refusal, run, save_dense, scratch  # noqa: F401
from flow2onnx.builder import Builder
from flow2onnx.cli import optimize
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Model
from flow2onnx.options import Options
from flow2onnx.runtimes import web
from flow2onnx.targets import lower, target_for
from saved_models import save, verified

WEB = "--target", "web"


def one_line(text):
    return " ".join(text.split())


def test_each_kind_of_tensor_and_external_data_pass_the_check():
    def model(x, half, flags, ids, text):
        numbers = {"y": x @ WEIGHTS, "half": half * 2, "flags": ~flags, "ids": ids * 2**33}
        return numbers | {"text": tf.concat([text, ["größer ✓"]], 0)}

    types = tf.float16, tf.bool, tf.int64, tf.string
    save(model, tf.TensorSpec([None, 32]), *(tf.TensorSpec([None], dtype) for dtype in types))
    summary = one_line(verified("model", *WEB, "--large-model"))
    assert Path("out.onnx.data").exists() and "matches in onnxruntime-web 1." in summary
    assert "these nodes run on the CPU: 1 Mul on int64, 1 Concat on string" in summary


def test_the_lowered_file_is_what_is_checked():
    save(lambda x: tf.math.round(tf.nn.softsign(x) * 8), tf.TensorSpec([None, 8]))
    assert "all but the arithmetic on shapes stays on the GPU" in one_line(verified("model", *WEB))
    assert not {"Round", "Softsign"} & set(ops())


def test_the_parts_of_attention_are_not_fused_into_an_op_that_webgpu_lacks():
    attend = lambda q, k, v: tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 2) @ v
    save(attend, *[tf.TensorSpec([None, 2, 5, 4])] * 3)
    convert("model", "--opset", 23)
    assert "Attention" in ops()
    assert "stays on the GPU" in one_line(verified("model", *WEB, "--opset", 23)) and "Attention" not in ops()


def test_state_is_a_required_input_whose_first_value_is_told():
    total, count = tf.Variable([1.5, 2.0], name="total"), tf.Variable(0.0, name="count")
    step = lambda x: total.assign_add(x) * count.assign_add(1)
    save(step, tf.TensorSpec([2]), tracked=[total, count])
    summary = one_line(verified("model", *WEB))
    assert "total with [1.5, 2.0]" in summary and "count with all 0.0" in summary
    assert "unless you feed it back" not in summary and "matches in onnxruntime-web" in summary
    assert not {"total", "count"} & {weight.name for weight in onnx.load("out.onnx").graph.initializer}

    convert("model")
    message = one_line(refusal("out.onnx", *WEB, code=1, command=optimize.COMMAND))
    assert "has no optional inputs" in message


@pytest.mark.parametrize("missing", ["node", "package"])
def test_without_the_runtime_the_same_file_is_written_and_not_checked(missing, monkeypatch):
    assert "the file loads in onnxruntime-web" in one_line(convert(save_dense(), *WEB))
    checked = Path("out.onnx").read_bytes()
    Path("out.onnx").unlink()
    if missing == "node":
        folders = os.environ["PATH"].split(os.pathsep)
        monkeypatch.setenv("PATH", os.pathsep.join(f for f in folders if not shutil.which("node", path=f)))
    else:
        monkeypatch.delenv("NODE_PATH")
    ended = run("model.pb", *WEB, "-o", "out.onnx", "--report", "report.json")
    assert ended.code == 0 and Path("out.onnx").read_bytes() == checked
    assert read_report()["verification"]["status"] == "not verified"
    summary = one_line(ended.out)
    assert "not checked in onnxruntime-web" in summary and "npm install onnxruntime-web" in summary


def test_an_op_of_onnxruntime_extensions_is_refused():
    save(lambda text: tf.strings.regex_replace(text, "a+", "b"), tf.TensorSpec([None], tf.string))
    message = one_line(refusal("model", *WEB, "--extra-opset", "ai.onnx.contrib:1", code=1))
    assert "StaticRegexReplace" in message and "the other ops of onnxruntime-extensions" in message


def test_a_type_that_javascript_lacks_is_refused():
    graph = "g (float[2] x) => (bfloat16[2] y) {y = Cast<to=16>(x)}"
    onnx.save(parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), "model.onnx")
    message = one_line(refusal("model.onnx", *WEB, code=1, command=optimize.COMMAND))
    assert "onnxruntime-web has no tensors of type bfloat16" in message


def test_an_output_that_is_no_tensor_is_refused():
    graph = "g (float[2] x) => (seq(float[2]) y) {y = SequenceConstruct(x)}"
    onnx.save(parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), "model.onnx")
    assert "takes and gives only tensors" in refusal("model.onnx", *WEB, code=1, command=optimize.COMMAND)


def test_weights_that_webassembly_cannot_hold_are_refused():
    def lowered(rows):
        target = target_for(Options(targets=["web"]))
        b = Builder(Model(18), target)
        table = b.const(np.broadcast_to(np.float32(1), (rows, 2**10)))  # which takes no memory
        b.output(b.gather(table, b.input(np.dtype(np.int32), [1], "x")), "y")
        lower(b, target)
        return b.model.notes

    assert len(lowered(2**10)) == 1 and "from --large-model" in lowered(3 * 2**17)[0]
    with pytest.raises(UnsupportedError, match=r"4\.0 GiB, and WebAssembly has a memory of 4 GiB"):
        lowered(2**20)


def test_strings_that_javascript_cannot_hand_over_are_left_out_of_the_check():
    texts = lambda *items: {"x": np.array(items, object), "y": np.zeros(2)}
    assert web.takes(texts("", "größer 🙂"))
    assert not web.takes(texts("a", "b\0c")) and not web.takes(texts("\udcff"))
