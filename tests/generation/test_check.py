"""The check of a step sees what only padding or a long text shows, and holds a precision to its budget."""

from pathlib import Path

import numpy as np
import pytest

from commands import scratch  # noqa: F401
from flow2onnx.errors import UsageError
from flow2onnx.generation import step
from flow2onnx.generation.texts import users_texts
from flow2onnx.options import Options, Precision, Verification, no_progress
from flow2onnx.pipeline import generation_runs
from flow2onnx.precision.measurement import LogitErrors
from flow2onnx.source.language_model import LanguageModel
from tiny_decoders import (
    VOCABULARY,
    decoder,
    generate_folder,
    logits_by_piece,
    logits_of,
    source_of,
    windowed,
)

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(20, 30))


def test_a_right_step_is_verified_past_its_window_and_generates():
    report = generate_folder(decoder(windowed(60)), verify=True)
    assert report.verdict.status == "verified"
    assert "68 tokens, past a window of 60" in report.verdict.reason
    assert report.generation.continuation.tokens_per_second > 0


def test_a_window_that_is_one_token_too_long_is_a_mismatch():
    report = generate_folder(decoder(windowed(60)), oracle=decoder(windowed(59)), verify=True)
    assert report.verdict.status == "mismatch"
    assert "a text of 68 tokens" in report.verdict.reason
    assert report.result.files[0].parent.name == "mismatch"


def test_a_lowered_file_is_checked_past_its_window_too():
    generate_folder(decoder(windowed(70), layers=1), precision="float16", min_snr=50)
    longer = source_of(decoder(windowed(100), layers=1))
    options = Options(precision=Precision("float16", 50, None, is_plotted=False))
    report = generation_runs.verify(
        longer, Path("out/model.onnx"), options, Verification(), no_progress, needs_real_samples=False
    )
    assert report.generation.quality.decibels > 50  # which texts of 64 tokens cannot tell
    assert report.verdict.status == "mismatch" and "a text of 108 tokens" in report.verdict.reason


def test_a_step_that_ignores_its_mask_is_a_mismatch(monkeypatch):
    right = step.step_bias
    monkeypatch.setattr(step, "step_bias", lambda b, reach, mask, *rest: right(b, reach, mask * 0 + 1, *rest))
    verdict = generate_folder(decoder(), verify=True, rtol=1e-4).verdict
    assert verdict.status == "mismatch" and "padding on the left" in verdict.reason


def centred(logits):
    return logits - logits.mean(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("precision", "budget", "form"),
    [
        ("float16", 40, {}),
        ("int8", 20, {"opset": 23}),
        ("int8-dynamic", 20, {"target": "onnxruntime"}),
        ("int8-weights", 25, {}),
        ("int4-weights", 20, {"target": "onnxruntime"}),
    ],
)
def test_each_precision_meets_its_budget_and_other_texts_give_a_like_figure(precision, budget, form):
    model = decoder(layers=1)
    samples = {"sample_inputs": {"input_ids": IDS}} if precision == "int8-weights" else {}
    report = generate_folder(model, precision=precision, min_snr=budget, verify=True, **form, **samples)
    assert report.verdict.status == "verified" and report.precision.lowered_layers
    ids = np.random.default_rng(2).integers(VOCABULARY, size=(4, 16))
    actual = centred(np.concatenate(logits_by_piece(ids, np.ones_like(ids), range(1, 17)), axis=1))
    expected = centred(logits_of(model, ids))
    decibels = 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())
    quality = report.generation.quality
    assert quality.decibels >= budget and abs(decibels - quality.decibels) < 3
    assert quality.texts_are_generated == (not samples) == report.precision.samples_are_generated
    assert quality.top1 > 0.7 and 0.8 < quality.perplexity / quality.source_perplexity < 1.2


def test_the_figure_of_logits_is_the_worst_text_s_and_ignores_an_offset():
    errors, random = LogitErrors(), np.random.default_rng(0)
    for text, noise in enumerate([0.01, 0.01, 0.1, 0.01]):
        expected = random.normal(size=(50, 200)) - 100 * random.random((50, 1))
        errors.add(text, expected + 7 + noise * random.normal(size=expected.shape), expected, None)
    assert errors.result("logits").measured == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({"input_ids": IDS + VOCABULARY}, "from 0 to 69"),
        ({"input_ids": IDS / 2}, "must be ids"),
        ({"input_ids": IDS[:2]}, "have 60 tokens: give at least 128"),
        ({"a": IDS, "b": IDS}, "call the ids input_ids"),
    ],
)
def test_samples_that_are_no_texts_are_refused(samples, message):
    with pytest.raises(UsageError, match=message):
        users_texts(samples, LanguageModel("Tiny", VOCABULARY, None), None)


def test_padding_in_the_samples_is_no_text():
    samples = {
        "token_ids": np.pad(IDS + 1, [(0, 0), (0, 99)]),
        "padding_mask": np.pad(IDS >= 0, [(0, 0), (0, 99)]),
    }
    texts = users_texts(samples, LanguageModel("Tiny", VOCABULARY + 1, None), None)
    assert texts.shape == (16, 37) and texts.all()
