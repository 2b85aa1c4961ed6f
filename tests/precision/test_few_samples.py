"""What is said when the samples show little, and which samples are looked at."""

import numpy as np
import pytest

from flow2onnx.optimizer import Pass
from flow2onnx.precision.measurement import AmountErrors
from flow2onnx.rewrite import Rules
from lowered_models import decibels, dense, lower, mlp, noise, ratio, results, save


def of_uneven_loudness(count, seed):
    return noise(count, 32, seed=seed) * np.exp(noise(count, 1, seed=seed) / 2)


def normal(count, seed):
    return noise(count, 32, seed=seed)


def heavy_tailed(count, seed):
    return np.random.default_rng(seed).standard_t(4, [count, 32]).astype(np.float32)


@pytest.mark.parametrize(
    ("draw", "count"),
    [
        (normal, 16),
        (normal, 32),
        (of_uneven_loudness, 16),
        (of_uneven_loudness, 32),
        (of_uneven_loudness, 64),
        (heavy_tailed, 16),
        (heavy_tailed, 64),
    ],
)
def test_the_figure_allows_for_inputs_beyond_the_calibrated_ranges(draw, count):
    save(mlp, ["n", 32])
    for seed in range(3):
        run = lower("int8", "--min-snr", 0, "--no-verify", x0=draw(count, seed))
        assert run.outputs["y0"]["decibels"] < decibels(draw(4000, 99)) + 3


def test_a_figure_that_is_lowered_for_doubt_asks_for_more_samples():
    save(mlp, ["n", 32])
    uncertain, certain = (
        lower("int8", "--min-snr", 0, x0=draw(64, 0)) for draw in (of_uneven_loudness, normal)
    )
    assert uncertain.status == "verified" and "pass more with --sample-inputs" in uncertain.text
    assert certain.status == "verified" and "pass more" not in certain.text


@pytest.mark.parametrize("count", [2, 8, 15])
def test_int8_from_few_samples_gives_a_file_but_no_figure(count):
    save(mlp, ["n", 32])
    run = lower("int8", "--min-snr", 0, x0=noise(count, 32))
    assert (run.code, run.status, run.outputs["y0"]["decibels"]) == (0, "not verified", None)
    assert "at least 16" in run.text and run.ops["QuantizeLinear"]


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
def test_too_few_samples_give_no_figure(flags):
    save(mlp, ["n", 32])
    run = lower("int8-weights", *flags, x0=noise(3, 32))
    assert (run.code, run.status, run.outputs["y0"]["decibels"]) == (0, "not verified", None)
    assert "pass more with --sample-inputs" in run.text and " dB" not in run.text


def test_enough_samples_are_generated_for_a_single_number():
    save(lambda b, x: dense(b, b.op("Tanh", dense(b, x, 256, "a")), 1, "bb"), [1, 32])
    run = lower("int8-weights")
    real = ratio(*zip(*(results(row) for row in noise(100, 1, 32, seed=2))))
    assert run.status == "verified" and run.evidence["samples"] > 200
    assert run.outputs["y0"]["decibels"] == pytest.approx(real, abs=3)


@pytest.mark.parametrize("row", [1, 37, 99])
def test_the_float32_file_is_verified_on_every_sample(monkeypatch, row):
    wrong = Rules()
    wrong.rule("Clip")(lambda b, node: node[0])
    monkeypatch.setattr("flow2onnx.pipeline.jobs.passes_for", lambda *_: [Pass("wrong", wrong)])
    save(lambda b, x: mlp(b, b.op("Clip", x, -9.0, 9.0)), ["n", 32])
    samples = noise(100, 32)
    samples[row, 5] = 9.5
    run = lower("float16", x0=samples)
    assert run.code == 3 and "stays in float32" in run.text


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_random_model_is_called_random(precision, flags):
    save(lambda b, x: mlp(b, x + b.op("RandomNormalLike", x)), ["n", 32])
    run = lower(precision, *flags, x0=noise(16, 32))
    assert run.code == 1 and "the model is random" in run.text and "dB" not in run.text


def test_a_random_branch_that_the_samples_do_not_take_is_no_obstacle():
    def build(b, x, training):
        noisy = lambda: [x + b.op("RandomNormalLike", x)]
        return mlp(b, b.cond(training > 0, noisy, lambda: [x])[0])

    save(build, ["n", 32], [])
    assert lower("float16", x0=noise(16, 32), x1=np.float32(0)).status == "verified"


def test_the_report_holds_no_value_of_the_samples():
    save(lambda b, x: dense(b, b.op("Tanh", x / 1e5), 32, "only"), ["n", 32])
    samples = 1e4 * noise(8, 32)
    samples[2, 3] = 987_000
    run = lower("float16", x0=samples)
    reasons = " ".join(layer["kept"] for layer in run.evidence["kept_layers"])
    assert "reaches" in reasons and "987" not in reasons and "9.87" not in reasons


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
def test_a_sample_that_the_model_fails_on_is_named_but_not_quoted(flags):
    save(lambda b, ids: mlp(b, b.gather(b.const(noise(50, 32)), ids)), ["n"], dtype=np.int64)
    ids = np.arange(40)
    ids[20] = 987_654
    run = lower("float16", *flags, x0=ids)
    assert run.code == 2 and "batch 21 of 40" in run.text and "987654" not in run.text + str(run.report)


def test_the_bound_holds_for_a_score_that_is_large_in_few_samples():
    """Each score is off by about a tenth of itself, so the true figure is 20 dB."""
    random, too_high = np.random.default_rng(0), 0
    for _ in range(200):
        errors = AmountErrors()
        for group, score in enumerate(np.exp(2.5 * random.normal(size=(16, 1)))):
            errors.add(group, score * random.normal(1, 0.1), score, None)
        too_high += errors.result("score").least > 20
    assert too_high <= 10
