"""Small ONNX models, taken through `optimize --precision` as a user would."""

import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from flow2onnx.cli.optimize import COMMAND
from graphs import built, checked_session, finished, op_counts, weights


class Run(NamedTuple):
    code: int
    text: str  # all that was printed
    report: dict

    @property
    def evidence(self):
        return self.report["precision"]

    @property
    def kept(self):
        return [layer["name"] for layer in self.evidence["kept_layers"]]

    @property
    def status(self):
        return self.report["verification"]["status"]

    @property
    def outputs(self):
        return {output["name"]: output for output in self.evidence["outputs"]}

    @property
    def ops(self):
        return op_counts(Path("out.onnx").read_bytes())


def save(build, *shapes, opset=18, dtype=np.float32):
    """Write the graph `build(b, *inputs)` as model.onnx."""
    Path("model.onnx").write_bytes(finished(built(build, *shapes, opset=opset, dtype=dtype)))


def lower(precision, *flags, **samples):
    """Lower model.onnx to out.onnx, and return the `Run`. The keywords are sample inputs by name."""
    words = ["model.onnx", "-o", "out.onnx", "--report", "report.json", "-v", *flags]
    words += ["--precision", precision] if precision else []
    if samples:
        np.savez("samples.npz", **samples)
        words += ["--sample-inputs", "samples.npz"]
    with redirect_stdout(StringIO()) as text, redirect_stderr(text):
        code = COMMAND.run(list(map(str, words)))
    print(text.getvalue())  # for a test that fails
    report = Path("report.json")
    return Run(code, text.getvalue(), json.loads(report.read_text()) if report.exists() else {})


def results(*arrays, model="out.onnx", output=0):
    """Run out.onnx and model.onnx on these inputs, and return one output of each."""
    feed = {f"x{i}": array for i, array in enumerate(arrays)}
    actual, expected = (
        checked_session(Path(p).read_bytes()).run(None, feed)[output] for p in (model, "model.onnx")
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return actual, expected


def as_onnxruntime_runs_it():
    """Count the ops of out.onnx once onnxruntime has fused them."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession("out.onnx", options, providers=["CPUExecutionProvider"])
    return op_counts(Path("fused.onnx").read_bytes())


def ratio(actual, expected):
    """The ratio of signal to error in dB, worked out with none of the product's code."""
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(expected.var() / (np.square(actual - expected).mean() + 1e-60))


def decibels(*arrays, model="out.onnx"):
    """Of the first output against model.onnx."""
    return ratio(*results(*arrays, model=model))


def initializers(path="out.onnx"):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def noise(*shape, seed=1):
    return weights(*shape, seed=seed)


def named(b, name):
    """The nodes that follow get this name."""
    b.origin = b.origin._replace(name=name)
    return b


def dense(b, x, width, name, matrix=None):
    matrix = weights(x.shape[-1], width, seed=len(name)) / x.shape[-1] ** 0.5 if matrix is None else matrix
    return named(b, name).op("Gemm", x, matrix, weights(width) / 10)


def mlp(b, x):
    return dense(b, b.op("Relu", dense(b, b.op("Relu", dense(b, x, 64, "a")), 64, "bb")), 10, "ccc")


SCALES = np.float32([1000] + [1] * 31)


def fragile(b, x):
    """For inputs times SCALES. One feature is a thousand times the others, so int8 ruins the first layer."""
    first = weights(32, 64) / SCALES[:, None] / 6
    return dense(b, b.op("Relu", dense(b, x, 64, "fragile", first)), 10, "sturdy")


def convolution(b, x, filters, name, **attrs):
    kernel = weights(filters, x.shape[1] // attrs.get("group", 1), 3, 3, seed=len(name))
    kernel, bias = kernel / kernel[0].size ** 0.5, weights(filters) / 10
    return named(b, name).op("Conv", x, kernel, bias, auto_pad="SAME_UPPER", **attrs)


def cnn(b, x):
    """A stem, a pool, a residual block with a depthwise layer, and a classifier."""
    x = b.op("MaxPool", b.op("Relu", convolution(b, x, 16, "stem")), kernel_shape=[2, 2], strides=[2, 2])
    inner = b.op("Clip", convolution(b, x, 16, "depthwise", group=16), 0.0, 6.0)
    x = b.op("Relu", named(b, "sum").op("Add", x, convolution(b, inner, 16, "project")))
    return dense(b, b.op("Flatten", x), 10, "logits")


def tied_embedding(b, ids):
    """A language model's ends: one table of 64 words gives the embeddings, and the logits too."""
    table = b.const(weights(64, 40))
    hidden = b.op("Tanh", b.gather(table, ids) @ b.const(weights(40, 40, seed=2) / 6))
    return b.op("LayerNormalization", hidden, np.abs(weights(40)) + 1, weights(40)) @ b.transpose(
        b.unsqueeze(table, [0]), [0, 2, 1]
    )
