"""`--precision int4-weights`: blocks of 4 or 8 bits, in standard ONNX and in onnxruntime's own ops."""

from pathlib import Path

import numpy as np
import pytest

from commands import ops
from flow2onnx.precision.block_rounding import in_blocks
from graphs import weights
from lowered_models import (
    as_onnxruntime_runs_it,
    cnn,
    decibels,
    dense,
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
OWN_OPS = ("--target", "onnxruntime")


def test_products_are_standard_onnx_that_onnxruntime_fuses():
    save(mlp, ["n", 32], opset=21)
    run = lower("int4-weights", "--min-snr", "10")
    assert (run.code, run.status, run.ops["DequantizeLinear"]) == (0, "verified", 3)
    assert {array.dtype.name for array in initializers().values() if array.size > 256} == {"int4"}
    assert as_onnxruntime_runs_it()["MatMulNBits"] == 3
    assert decibels(noise(9, 32)) > 14


def test_an_earlier_opset_is_refused_unless_onnxruntime_is_the_only_target():
    save(mlp, ["n", 32], opset=18)
    assert "pass --opset 21" in lower("int4-weights").text
    assert "pass --opset 21" in lower("int4-weights", "--target", "onnxruntime,openvino").text
    run = lower("int4-weights", "--min-snr", "10", *OWN_OPS)
    assert (run.code, run.ops["MatMulNBits"]) == (0, 3)
    assert run.report["result"]["oldest_releases"] == {"onnxruntime": ["1.23"]}


@pytest.mark.parametrize("flags", [(), OWN_OPS])
@pytest.mark.parametrize(("min_snr", "bytes_of_a_block"), [(10, 16), (30, 32)])
def test_a_tied_embedding_is_stored_once(flags, min_snr, bytes_of_a_block):
    save(tied_embedding, ["n", "t"], opset=21, dtype=np.int64)
    run = lower("int4-weights", "--min-snr", min_snr, *flags)
    assert (run.code, run.kept) == (0, [])
    tables = [array.shape for array in initializers().values() if array.size > 256 and len(array) == 64]
    assert tables == [(64, 2, bytes_of_a_block)]
    assert (run.ops["GatherBlockQuantized"], run.ops["MatMulNBits"]) == ((1, 2) if flags else (0, 0))
    assert as_onnxruntime_runs_it()["MatMulNBits"] == 2
    assert ratio(*results(IDS)) > min_snr
    assert run.report["result"]["oldest_releases"] == {"onnxruntime": ["1.23" if flags else "1.20"]}
    assert results(IDS[:0])[0].shape == (0, 7, 64)


def test_convolutions_are_unpacked_as_the_file_loads():
    save(cnn, ["n", 3, 8, 8], opset=21)
    assert lower("int4-weights", "--min-snr", "10").code == 0
    assert not as_onnxruntime_runs_it().keys() & {"Floor", "DequantizeLinear"}
    assert decibels(noise(4, 3, 8, 8)) > 12


def test_the_search_adds_bits_where_they_buy_the_most():
    def two_branches(b, x):
        """The small layer makes most of the output, and so most of the error."""
        large = dense(b, dense(b, x, 512, "large"), 10, "faint", weights(512, 10) / 2000)
        return dense(b, x, 10, "small") + large

    save(two_branches, ["n", 32], opset=21)
    widened = lambda run: [layer["name"] for layer in run.evidence["widened_layers"]]
    run = lower("int4-weights", "--min-snr", "30")
    assert (run.code, widened(run), run.kept) == (0, ["small"], [])
    assert "in 8 bits   small (Gemm)" in run.text
    run = lower("int4-weights", "--min-snr", "52")
    assert (run.code, run.kept) == (0, ["small"])
    assert decibels(noise(9, 32)) > 50


def test_samples_make_the_errors_cancel():
    def alike(seed):
        return noise(64, 4, seed=seed) @ weights(4, 64) + noise(64, 64, seed=seed) / 20

    save(lambda b, x: dense(b, x, 32, "a"), ["n", 64], opset=21)
    assert lower("int4-weights").code == 0
    without_samples = decibels(alike(2))
    assert lower("int4-weights", x0=alike(1)).evidence["calibration_samples"] == 48
    assert decibels(alike(2)) > without_samples + 5


@pytest.mark.parametrize("flags", [(), ("--target", "onnxruntime")])
@pytest.mark.parametrize("has_common_part", [True, False])
def test_what_the_rows_of_an_embedding_have_in_common_is_stored_apart(has_common_part, flags):
    rows = weights(64, 32)
    common = np.float32(has_common_part * 20 * rows.std()) * (np.arange(32) == 5)

    def lookup_and_logits(b, ids):
        table = b.const(rows + common)
        return (b.gather(table, ids) - common) @ b.transpose(table, [1, 0])

    save(lookup_and_logits, ["n", "t"], opset=21, dtype=np.int64)
    assert lower("int4-weights", "--min-snr", "0", *flags).code == 0
    assert ratio(*results(IDS)) > 15  # with the common part in the blocks, the rows have 4 dB
    assert ("Add" in ops()) == has_common_part


def test_a_tied_embedding_is_rounded_to_suit_the_logits():
    def with_an_outlier_channel(b, ids):
        table = b.const(weights(64, 32))
        hidden = b.op("Tanh", b.gather(table, ids) / 50 + 1) * np.array([30] + [1] * 31, np.float32)
        return hidden @ b.transpose(table, [1, 0])

    save(with_an_outlier_channel, ["n", "t"], opset=21, dtype=np.int64)
    assert lower("int4-weights", "--min-snr", "0").code == 0
    assert ratio(*results(IDS)) > 25  # rounded from its own values alone, it reaches 22 dB


@pytest.mark.parametrize("target", ["openvino", "tract"])
@pytest.mark.parametrize(("model", "size", "dtype"), [(mlp, 32, np.float32), (tied_embedding, "t", np.int64)])
def test_another_runtime_is_right_or_refused(target, model, size, dtype):
    save(model, ["n", size], opset=21, dtype=dtype)
    run = lower("int4-weights", "--min-snr", "10", "--target", target)
    assert run.status == "verified" if run.code == 0 else run.code == 1 and not Path("out.onnx").exists()


@pytest.mark.parametrize("magnitude", [1e-30, 1e-6, 1, 1e30])
@pytest.mark.parametrize("is_signed", [False, True])
def test_blocks_keep_their_accuracy_at_any_magnitude(magnitude, is_signed):
    rows = weights(9, 70) * np.float32(magnitude)
    rows[3] = 0
    for bits, least in [(4, 19), (8, 43)]:
        blocks = in_blocks(rows, bits, None, has_signed_scales=is_signed, name="")
        assert ratio(blocks.floats() / magnitude, rows / magnitude) > least
        assert not blocks.floats()[3].any() and (is_signed or (blocks.scales > 0).all())
