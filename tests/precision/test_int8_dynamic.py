"""`--precision int8-dynamic`: integer products without calibration, and outlier channels."""

import numpy as np
import pytest

from graphs import weights
from lowered_models import (
    SCALES,
    as_onnxruntime_runs_it,
    cnn,
    decibels,
    dense,
    fragile,
    initializers,
    lower,
    mlp,
    noise,
    ratio,
    results,
    save,
    tied_embedding,
)

IDS = np.random.default_rng(0).integers(-64, 64, (5, 7))


def test_products_run_on_integer_kernels_and_need_no_samples(opset):
    save(mlp, ["n", 32], opset=opset)
    run = lower("int8-dynamic")
    assert (run.code, run.status, run.ops["MatMulInteger"]) == (0, "verified", 3)
    assert as_onnxruntime_runs_it()["DynamicQuantizeMatMul"] == 3
    assert decibels(noise(9, 32)) > 30
    assert decibels(1e4 * noise(9, 32)) > 30  # no range was calibrated, so nothing is clipped
    assert results(noise(0, 32))[0].shape == (0, 10)


def test_no_pair_of_weights_can_saturate_without_vnni():
    save(lambda b, x: x @ b.const(np.abs(weights(33, 16)) + 1), ["n", 33])
    assert lower("int8-dynamic", x0=noise(32, 33)).code == 0
    (steps,) = (array.astype(int) for array in initializers().values() if array.dtype == np.int8)
    assert 120 < np.abs(steps[1:] + steps[:-1]).max() <= 128


def test_an_outlier_channel_is_shrunk_by_a_factor_that_the_weights_take_in():
    save(fragile, ["n", 32])
    run = lower("int8-dynamic", "--min-snr", "25", x0=noise(64, 32) * SCALES)
    assert (run.code, run.kept) == (0, [])
    assert (run.evidence["calibration_samples"], run.evidence["samples"]) == (48, 16)
    assert as_onnxruntime_runs_it()["Mul"] == 1  # the second layer has no outlier, and pays for no factors
    assert decibels(noise(9, 32, seed=5) * SCALES) > 25


def normalized(b, x):
    return b.op("LayerNormalization", x, SCALES**0.5, 3 * SCALES)


def two_products(b, x):
    matrices = [weights(32, 16, seed=seed) / SCALES[:, None] for seed in (1, 2)]
    return dense(b, x, 16, "a", matrices[0]) * dense(b, x, 16, "b", matrices[1])


def test_a_normalization_takes_in_the_factors_and_the_center():
    save(lambda b, x: two_products(b, normalized(b, x)), ["n", 32])
    run = lower("int8-dynamic", "--min-snr", "30")
    assert (run.code, run.kept, run.ops["DynamicQuantizeLinear"]) == (0, [], 1)
    kernels = {"LayerNormalization": 1, "DynamicQuantizeLinear": 1, "MatMulIntegerToFloat": 2, "Mul": 1}
    assert as_onnxruntime_runs_it() == kernels
    assert decibels(noise(9, 32)) > 30


def test_a_normalization_that_something_else_reads_stays_as_it_is():
    def with_a_residual(b, x):
        x = normalized(b, x)
        return two_products(b, x), x

    save(with_a_residual, ["n", 32])
    assert lower("int8-dynamic", "--min-snr", "25").code == 0
    np.testing.assert_array_equal(*results(noise(9, 32), output=1))
    assert decibels(noise(9, 32)) > 25


def test_a_tied_embedding_is_stored_once():
    save(tied_embedding, ["n", "t"], dtype=np.int64)
    run = lower("int8-dynamic", "--min-snr", "25")
    assert (run.code, run.evidence["lowered_layers"], run.ops["MatMulInteger"]) == (0, 2, 2)
    assert sorted(array.shape for array in initializers().values() if array.size > 256) == [
        (40, 40),
        (64, 40),
    ]
    assert ratio(*results(IDS)) > 25


def test_convolutions_only_store_their_weights_in_8_bits():
    save(cnn, ["n", 3, 8, 8])
    run = lower("int8-dynamic")
    assert (run.code, run.ops["Conv"], run.ops["MatMulInteger"]) == (0, 3, 1)
    assert decibels(noise(4, 3, 8, 8)) > 30


@pytest.mark.parametrize("target", ["openvino", "tract"])
def test_another_runtime_is_measured_too(target):
    save(mlp, ["n", 32])
    assert lower("int8-dynamic", "--target", target).status == "verified"


def test_a_target_without_dynamic_quantization_is_told_the_way_out():
    save(mlp, ["n", 32])
    run = lower("int8-dynamic", "--target", "tensorrt")
    assert run.code == 1 and "choose --precision int8 or int8-weights" in run.text


def test_generated_ids_include_the_marker_that_has_an_outlier():
    marker, table, matrix = 102, weights(3000, 32), weights(32, 16)
    table[marker, 5], matrix[5] = 12, matrix[5] / 1000

    def model(b, ids):
        x = b.gather(b.const(table), ids)
        return (x + b.op("Relu", x - 6) * 200) @ b.const(matrix)  # only the marker passes the Relu

    save(model, ["n", "t"], dtype=np.int64)
    assert lower("int8-dynamic", "--min-snr", "0").code == 0
    assert ratio(*results(np.array([[101, 2000, 1500, 7, marker]]))) > 22
