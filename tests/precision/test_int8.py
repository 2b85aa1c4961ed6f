from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from flow2onnx.precision.int8 import Int8
from flow2onnx.targets import ONNXRUNTIME
from graphs import built, finished, weights
from lowered_models import (
    as_onnxruntime_runs_it,
    cnn,
    convolution,
    decibels,
    dense,
    initializers,
    lower,
    mlp,
    noise,
    save,
)

PICTURES = noise(32, 3, 8, 8)


@pytest.mark.min_opset(13)
def test_a_network_runs_on_integer_kernels_from_end_to_end(opset):
    save(cnn, ["n", 3, 8, 8], opset=opset)
    run = lower("int8", x0=PICTURES)
    assert (run.code, run.report["verification"]["status"], run.kept) == (0, "verified", [])
    assert (run.evidence["calibration_samples"], run.evidence["samples"]) == (24, 8)
    assert run.evidence["outputs"][0]["decibels"] == pytest.approx(decibels(PICTURES[3::4]), abs=0.01)
    assert decibels(noise(16, 3, 8, 8, seed=2)) > 28
    fused = as_onnxruntime_runs_it()
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (3, 1, 1)
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"]) == (1, 0)


def test_calibration_does_not_see_the_samples_that_judge():
    save(mlp, ["n", 32])
    samples = noise(16, 32)
    assert lower("int8", x0=samples).code == 0
    first = Path("out.onnx").read_bytes()
    samples[3::4] *= 1.1
    assert lower("int8", x0=samples).code == 0
    assert Path("out.onnx").read_bytes() == first


def with_an_outlier(b, x):
    """One channel of the second layer is far larger than the others, and nothing reads it."""
    x = b.op("Relu", convolution(b, x, 8, "a"))
    x = b.op("Relu", convolution(b, x, 8, "bb"))
    gain = np.float32([2000, *[1] * 7]).reshape(8, 1, 1, 1)
    b.origin = b.origin._replace(name="gives")
    x = b.op("Conv", x, weights(8, 8, 1, 1) * gain)
    b.origin = b.origin._replace(name="reads")
    x = b.op("Conv", x, weights(8, 8, 1, 1, seed=1) * (gain == 1).reshape(1, 8, 1, 1))
    return convolution(b, b.op("Relu", convolution(b, x, 8, "ccc")), 4, "dddd")


def test_the_fewest_layers_are_kept_and_onnxruntime_leaves_them_alone():
    save(with_an_outlier, ["n", 3, 8, 8])
    run = lower("int8", x0=PICTURES)
    assert (run.code, sorted(run.kept), run.evidence["lowered_layers"]) == (0, ["gives", "reads"], 4)
    assert decibels(noise(8, 3, 8, 8, seed=2)) > 20
    assert as_onnxruntime_runs_it()["QLinearConv"] == 4


def test_no_pair_of_weights_saturates_without_vnni():
    """Such a CPU adds two neighbouring products of a uint8 and an int8 in 16 bits."""
    save(cnn, ["n", 3, 8, 8])
    assert lower("int8", x0=PICTURES).code == 0
    kernels = [w for w in initializers().values() if w.dtype == np.int8 and w.ndim > 1]
    rows = [
        np.moveaxis(w, 1, -1).reshape(len(w), -1) if w.ndim == 4 else w.T for w in kernels if w.shape[1] > 1
    ]
    assert len(rows) == 3
    for steps in rows:
        pairs = steps[:, :-1:2].astype(int) + steps[:, 1::2]
        assert 255 * np.abs(pairs).max() < 2**15
        assert np.abs(steps).max() > 80  # more than 7 bits give


def test_a_symmetric_target_gets_int8_with_zero_points_of_0():
    target = replace(ONNXRUNTIME, symmetric_int8=True)
    scheme = Int8(built(cnn, ["n", 3, 8, 8]), target, [{"x0": PICTURES}])
    Path("out.onnx").write_bytes(finished(scheme.variant(scheme.layers)))
    constants = initializers()
    quantizers = [node for node in onnx.load("out.onnx").graph.node if "uantizeLinear" in node.op_type]
    zero_points = [constants[node.input[2]] for node in quantizers]
    assert len(zero_points) > 10 and all(z.dtype == np.int8 and not z.any() for z in zero_points)
    save(cnn, ["n", 3, 8, 8])
    assert decibels(noise(16, 3, 8, 8, seed=2)) > 24


def test_a_dead_channel_keeps_its_bias():
    """Its weights are so small that the bias, counted in their steps, would not fit an int32."""
    matrix = weights(32, 16) * np.float32([1e-12, 0, *[0.01] * 14])
    save(lambda b, x: dense(b, x, 16, "only", matrix), ["n", 32])
    assert lower("int8", x0=noise(32, 32)).code == 0
    assert decibels(noise(8, 32, seed=2)) > 30


def test_labels_are_judged_by_the_floats_in_front_of_them():
    save(lambda b, x: b.op("ArgMax", mlp(b, x), axis=1), ["n", 32])
    run = lower("int8", x0=noise(64, 32))
    errors = {output["name"]: output for output in run.evidence["outputs"]}
    assert run.code == 0 and errors["ccc"]["decibels"] > 25 and errors["y0"]["top1"] > 0.8
    assert [output.name for output in onnx.load("out.onnx").graph.output] == ["y0"]


def embedding(b, ids):
    """The table is used twice, as in a language model."""
    table = b.const(weights(200, 32) * np.geomspace(0.01, 1, 200, dtype=np.float32)[:, None])
    return b.op("MatMul", b.op("Tanh", b.gather(table, ids)), b.transpose(table, [1, 0]))


def test_weights_alone_need_no_samples_and_cover_an_embedding(opset):
    save(embedding, ["n", 5], opset=opset, dtype=np.int64)
    run = lower("int8-weights")
    assert (run.code, run.report["verification"]["status"]) == (0, "verified")
    assert all(array.size <= 200 for array in initializers().values() if array.dtype == np.float32)
    assert "QuantizeLinear" not in run.ops and decibels(np.arange(200).reshape(40, 5)) > 38


def test_weights_of_a_recurrent_layer():
    def build(b, x):
        matrices = weights(1, 64, 16) / 4, weights(1, 64, 16, seed=1) / 4
        return b.op("LSTM", x, *matrices, weights(1, 128), hidden_size=16)

    save(build, ["steps", 2, 16])
    run = lower("int8-weights")
    assert run.code == 0 and run.report["result"]["size"] < 0.5 * run.evidence["size_before"]
    assert decibels(noise(7, 2, 16)) > 35


def test_a_model_without_weights_stays_as_it_is():
    save(lambda b, x: b.op("Tanh", x), ["n", 4])
    run = lower("int8-weights")
    assert run.code == 0 and "has no effect" in run.text and run.ops == {"Tanh": 1}


def test_refusals_name_the_way_out():
    save(mlp, ["n", 32])
    for (code, words), run in {
        (2, "needs --sample-inputs"): lower("int8"),
        (2, "needs several samples"): lower("int8", x0=noise(1, 32)),
        (2, "choose from float16"): lower("int4"),
        (2, "--min-snr needs --precision"): lower(None, "--min-snr", 20),
        (2, "is no ratio"): lower("float16", "--min-snr", "nan"),
        (2, "as .svg or .png"): lower("float16", "--plot", "error.pdf"),
    }.items():
        assert run.code == code and words in run.text, run.text
    save(mlp, ["n", 32], opset=11)
    assert "needs opset 13" in lower("int8", x0=noise(8, 32)).text
    assert not Path("out.onnx").exists()


def test_a_quantized_model_is_refused():
    save(mlp, ["n", 32])
    assert lower("int8", x0=noise(8, 32)).code == 0
    Path("out.onnx").replace("model.onnx")
    run = lower("float16")
    assert run.code == 1 and "quantized already" in run.text
