"""What makes int8 more exact at no cost: factors per channel, and weights whose errors cancel."""

from pathlib import Path

import numpy as np
import pytest

from flow2onnx.precision import equalization, int8
from flow2onnx.precision.int8 import Int8
from flow2onnx.precision.int8_parameters import Surroundings, parameters
from flow2onnx.precision.weight_rounding import InputStatistics
from flow2onnx.precision.weights import quantize
from flow2onnx.targets import ONNXRUNTIME
from graphs import built, checked_session, finished, op_counts, weights
from lowered_models import decibels, noise, save

GAINS = np.geomspace(0.005, 1, 8, dtype=np.float32)
SHAPE = ["n", 8, 8, 8]


def unequal_channels(b, x, between=lambda b, x: x):
    """The first two layers make some channels narrow, and the last brings them back to size."""
    kernels = [weights(8, 8, 1, 1, seed=seed) * GAINS.reshape(8, 1, 1, 1) / 2 for seed in (0, 1)]
    x = b.op("Clip", b.op("Conv", x, kernels[0]), 0.0, 6.0) + b.op("Conv", x, kernels[1], GAINS)
    x = between(b, b.op("MaxPool", x, kernel_shape=[2, 2]))
    return b.op("Conv", x, weights(8, 1, 3, 3) / GAINS.reshape(8, 1, 1, 1), group=8)


def lowered(build, chosen=slice(None)):
    """The ratio of signal to error with some of the layers in int8, and the ops."""
    save(build, SHAPE)
    scheme = Int8(built(build, SHAPE), ONNXRUNTIME, [{"x0": noise(32, 8, 8, 8)}])
    encoded = finished(scheme.variant(scheme.layers[chosen]))
    Path("out.onnx").write_bytes(encoded)
    return decibels(noise(8, 8, 8, 8, seed=2)), op_counts(encoded)


def test_factors_give_narrow_channels_their_steps_and_add_no_node(monkeypatch):
    equalized, ops = lowered(unequal_channels)
    monkeypatch.setattr(equalization, "_LARGEST_FACTOR", 1)
    plain, plain_ops = lowered(unequal_channels)
    assert equalized > plain + 8 and ops == plain_ops and "Mul" not in ops


@pytest.mark.parametrize("chosen", [slice(1), slice(1, 3), slice(2, 3), slice(3, 4)])
def test_a_kept_layer_sees_its_tensors_without_factors(chosen):
    assert lowered(unequal_channels, chosen)[0] > 26


@pytest.mark.parametrize(("activation", "gains"), [("Relu", True), ("Abs", False)])
def test_a_summand_gets_no_range_for_what_the_relu_hides(activation, gains, monkeypatch):
    def build(b, x):
        far_below = np.float32([-200, *[0] * 7])
        total = b.op("Conv", x, weights(8, 8, 1, 1), far_below) + b.op("Conv", x, weights(8, 8, 1, 1, seed=1))
        return b.op("Conv", b.op(activation, total), weights(8, 8, 1, 1, seed=2))

    snr, _ = lowered(build)
    monkeypatch.setattr(int8, "rectified_with", lambda x: None)
    plain, _ = lowered(build)
    assert snr > plain + 8 if gains else snr == plain


@pytest.mark.parametrize(("clips", "gains"), [(False, True), (True, False)])
def test_a_narrow_summand_does_not_hold_the_factors_back(clips, gains, monkeypatch):
    """It fills its own small range in every channel. One from a Clip must not grow past its bounds."""

    def build(b, x):
        copies = np.eye(8, dtype=np.float32)[..., None, None]
        narrow = b.op("Conv", x, copies / 200)
        narrow = b.op("Clip", narrow, -0.01, 0.01) if clips else narrow
        x = b.op("Conv", x, copies * GAINS.reshape(8, 1, 1, 1)) + narrow
        return b.op("Conv", x, weights(8, 1, 3, 3) / GAINS.reshape(8, 1, 1, 1), group=8)

    snr, _ = lowered(build)
    monkeypatch.setattr(equalization, "_is_in_a_sum", lambda value: False)
    plain, _ = lowered(build)
    assert snr > plain + 6 if gains else snr == pytest.approx(plain, abs=1)


def test_a_stretched_channel_has_room_for_inputs_that_the_samples_lack(monkeypatch):
    def build(b, x):
        copies = np.eye(8, dtype=np.float32)[..., None, None]
        x = b.op("Conv", b.op("Neg", b.op("Conv", b.op("Neg", b.op("Conv", x, copies)), copies)), copies)
        return b.op("Conv", x, weights(8, 8, 1, 1))

    def on_larger_inputs():
        scheme = Int8(built(build, SHAPE), ONNXRUNTIME, [{"x0": noise(32, 8, 8, 8) * GAINS[:, None, None]}])
        Path("out.onnx").write_bytes(finished(scheme.variant(scheme.layers)))
        return decibels(noise(8, 8, 8, 8, seed=2) * np.minimum(7 * GAINS, 1)[:, None, None])

    save(build, SHAPE)
    with_room = on_larger_inputs()
    monkeypatch.setattr(equalization, "_HEADROOM", 1)
    assert with_room > on_larger_inputs() + 6


def test_a_tensor_that_another_op_reads_gets_no_factors(monkeypatch):
    """The file is the one that is written with factors turned off, and rounding is its only error."""

    def build(b, x):
        return unequal_channels(b, x, lambda b, x: b.op("Softsign", x))

    snr, ops = lowered(build)
    file = Path("out.onnx").read_bytes()
    monkeypatch.setattr(equalization, "_LARGEST_FACTOR", 1)
    lowered(build)
    assert file == Path("out.onnx").read_bytes()
    assert "Mul" not in ops and ops["QuantizeLinear"] >= 4 and snr > 12


@pytest.mark.parametrize(
    ("kernel", "attrs"),
    [
        ((8, 3, 5, 5), {"pads": [2, 2, 2, 2]}),
        ((8, 24, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((8, 6, 3, 2), {"group": 2, "dilations": [2, 1]}),
        ((8, 16, 5), {}),
    ],
)
def test_rounding_errors_cancel_on_inputs_that_are_alike(kernel, attrs):
    shape = [16, kernel[1] * attrs.get("group", 1), *[12] * len(kernel[2:])]
    samples, unseen = (noise(16, *[1] * len(shape[1:]), seed=s) + noise(*shape, seed=s) / 10 for s in (1, 2))

    def convolved(*constants):
        model = finished(built(lambda b, x: b.op("Conv", x, *constants, **attrs), shape))
        return checked_session(model).run(None, {"x0": unseen})[0]

    exact = weights(*kernel)
    (product,) = built(lambda b, x: b.op("Conv", x, exact, **attrs), shape).model.graph.nodes
    statistics = InputStatistics(product)
    statistics.add(samples)
    ours, bias = parameters(product, Surroundings(np.float32(0.01), statistics, None, None))
    nearest = quantize(exact, 0)
    error = np.linalg.norm(convolved(ours.steps * ours.broadcast_scale, bias) - convolved(exact))
    assert error < np.linalg.norm(convolved(nearest.steps * nearest.broadcast_scale) - convolved(exact)) / 2


@pytest.mark.parametrize(("kernel", "groups"), [((4, 8, 1, 1), 1), ((4, 4, 3, 3), 2), ((4, 8, 5, 5), 1)])
def test_moments_that_are_stretched_afterwards_are_those_of_the_stretched_input(kernel, groups):
    b = built(lambda b, x: b.op("Conv", x, weights(*kernel), group=groups), SHAPE)
    before, afterwards = (InputStatistics(b.model.graph.nodes[-1]) for _ in range(2))
    images, factors = noise(32, 8, 8, 8) + 1, 1 / GAINS.reshape(8, 1, 1)
    before.add(images * factors)
    afterwards.add(images)
    afterwards.stretch(factors)
    np.testing.assert_allclose(afterwards.means, before.means, rtol=1e-4)
    rows = 20 * noise(groups, 16, before.means.shape[1], seed=3)
    assert (afterwards.rounded(rows) == before.rounded(rows)).mean() > 0.99
