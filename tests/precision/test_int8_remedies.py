"""The order in which int8's layers go back to float32. The errors are made up here."""

import numpy as np
import pytest

from flow2onnx.precision.int8 import Int8
from flow2onnx.precision.scheme import rewritten
from flow2onnx.precision.search import Ranked
from flow2onnx.targets import ONNXRUNTIME
from graphs import built, weights
from lowered_models import dense, lower, noise, save


def order_of(errors, kernels=(1,) * 7):
    """Return a chain's convolutions by position, as they are kept in float32, and each step's error."""

    def build(b, x):
        for seed, size in enumerate(kernels):
            x = b.op("Conv", x, weights(16, 16, size, size, seed=seed) / 4, pads=[size // 2] * 4)
        return x

    scheme = Int8(built(build, ["n", 16, 8, 8]), ONNXRUNTIME, [{"x0": noise(4, 16, 8, 8)}])
    ranking = sorted(map(Ranked, scheme.layers, errors), key=lambda entry: -entry.error)
    remedies = scheme.remedies(ranking)
    return [scheme.layers.index(each.layer) for each in remedies], [each.error for each in remedies]


def test_of_two_layers_with_alike_errors_the_cheaper_is_kept_first():
    order, _ = order_of([0.1, 0, 0, 1e-9, 0, 0, 0.09], kernels=[7, 1, 1, 1, 1, 1, 1])
    assert order[:2] == [6, 0]


def test_a_layer_that_adds_no_border_is_kept_before_one_that_adds_two():
    order, _ = order_of([0.05, 0, 0, 0.1, 0, 0, 0])
    assert order[0] == 0


def test_the_error_of_a_tensor_goes_away_only_with_all_its_layers():
    order, errors = order_of([1e-4, 1e-4, 0.5, 0.5, 1e-4, 1e-4, 1e-5])
    assert sorted(order[:2]) == [2, 3]
    assert errors[:2] == [0, pytest.approx(0.5)]


def test_each_layer_comes_once_and_the_least_harmful_last():
    order, _ = order_of([3, 1, 4, 0.5, 5, 9, 2])
    assert sorted(order) == list(range(7)) and order[-1] == 3


def test_a_layer_whose_only_fault_is_clipping_is_found(monkeypatch):
    """Its rounding is the least harmful, so a ranking by that alone would keep all the others first."""

    def build(b, x):
        for seed, name in enumerate(["clips", "bb", "ccc", "dddd"]):
            x = dense(b, x, 32, name, np.eye(32, dtype=np.float32) + weights(32, 32, seed=seed) * seed / 20)
        return x

    def clipping(scheme, layers, watched):
        halved = lambda b, node, _: [b.op(node.op, node[0] * 0.5, *node.inputs[1:], **node.attrs)]
        return rewritten(scheme.original, set(layers) & {scheme.layers[0]}, halved, watched)

    monkeypatch.setattr(Int8, "clipping", clipping)
    save(build, ["n", 32])
    run = lower("int8", "--no-verify", x0=np.sign(noise(32, 32)).clip(0))
    assert (run.code, run.kept) == (0, ["clips"])
