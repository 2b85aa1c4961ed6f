"""What keeps a large model's memory and time in bounds, shown on small models that count as large."""

import gc
import mmap
import weakref
from pathlib import Path

import numpy as np
import pytest

from flow2onnx.precision import measurement, meter, ready_weights
from flow2onnx.precision.int4 import Int4Weights
from flow2onnx.precision.measurement import AmountErrors
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import watching
from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.targets.shared_weights import store_shared_weights_once
from graphs import built, weights
from lowered_models import decibels, lower, mlp, noise, save, tied_embedding


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(ready_weights, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(ready_weights, "_SMALL_CONSTANT_BYTES", 0)
    monkeypatch.setattr(meter, "LARGE_MODEL_BYTES", 0)


def test_only_computed_weights_are_mapped_from_a_file(all_are_large):
    plain, folded = weights(128, 200), weights(128, 200, seed=1)
    b = built(lambda b, x: x @ b.const(plain) @ b.transpose(b.const(folded), [1, 0]), ["n", 128])
    ready_weights.make_weights_ready(b)
    first, second = (constant.array() for constant in b.model.graph.constants())
    assert np.shares_memory(first, plain)
    assert isinstance(second.base, mmap.mmap) and np.array_equal(second, folded.T)


def test_a_large_model_gives_the_same_file(request):
    save(mlp, ["n", 32], opset=21)
    assert lower("int4-weights", "--min-snr", "22").evidence["widened_layers"]
    as_a_small_model = Path("out.onnx").read_bytes()
    request.getfixturevalue("all_are_large")
    assert lower("int4-weights", "--min-snr", "22").status == "verified"
    assert Path("out.onnx").read_bytes() == as_a_small_model
    assert decibels(noise(9, 32)) > 20


def test_a_trial_frees_its_weights_without_the_garbage_collector():
    b = built(lambda b, x: x @ b.const(weights(128, 200)), ["n", 128], opset=21)
    store_shared_weights_once(b)
    scheme = Int4Weights(b, ONNXRUNTIME, ())
    gc.disable()
    try:
        simulation = scheme.simulation(scheme.layers)
        probe = Probe(simulation)
        (weight,) = map(weakref.ref, probe._weights.values())
        del probe
        assert weight() is None
    finally:
        gc.enable()


def test_a_probe_does_not_transpose_a_tied_weight():
    b = built(tied_embedding, ["n", "t"], dtype=np.int64, opset=21)
    store_shared_weights_once(b)
    probed = watching(b, ()).builder
    probe = Probe(probed)
    assert "Transpose" not in {node.op for node in probed.model.graph.nodes}
    for ids in (np.arange(6).reshape(2, 3), np.zeros((0, 3), np.int64)):
        (logits,) = probe.run({"x0": ids}).values()
        hidden = np.tanh(weights(64, 40)[ids] @ weights(40, 40, seed=2) / 6)
        hidden = (hidden - hidden.mean(-1, keepdims=True)) / np.sqrt(hidden.var(-1, keepdims=True) + 1e-5)
        expected = (hidden * (np.abs(weights(40)) + 1) + weights(40)) @ weights(64, 40).T
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_layers_with_the_same_role_in_each_block_are_one_kind():
    def blocks(b, x):
        x = b.op("Tanh", x)
        for seed in (0, 2, 4):
            gate, up = (x @ b.const(weights(32, 32, seed=seed + i)) for i in (0, 1))
            x = b.op("Tanh", gate * up)
        return x

    scheme = Int4Weights(built(blocks, ["n", 32], opset=21), ONNXRUNTIME, ())
    assert scheme.kinds() == [scheme.layers[::2], scheme.layers[1::2]]


def test_an_output_is_measured_alike_in_parts(monkeypatch):
    expected = noise(4, 9, 50)
    actual, masked = expected + noise(4, 9, 50, seed=5) / 10, expected > 2

    def measured():
        errors = AmountErrors()
        for group in range(4):
            errors.add(group, actual[group], expected[group], masked[group])
        result = errors.result("y")
        return result.measured, result.least, result.top1

    whole = measured()
    monkeypatch.setattr(measurement, "_ELEMENTS_AT_ONCE", 7)
    assert measured() == pytest.approx(whole)
    actual[3, 8, 49] = np.nan
    assert measured()[0] == -measurement.DECIBEL_LIMIT
