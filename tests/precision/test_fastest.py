"""`--precision auto`. The times are made up here, since a test must not depend on the machine's speed."""

from pathlib import Path

import pytest

from flow2onnx.precision.meter import Meter
from lowered_models import convolution, lower, mlp, noise, save


@pytest.fixture
def milliseconds(monkeypatch):
    """The time of each precision's file, by the name of its folder. Any other takes 10."""
    times = {}
    timing = lambda meter, paths, feed: [times.get(path.parent.name, 10) for path in paths]
    monkeypatch.setattr(Meter, "final_latencies", timing)
    return times


@pytest.mark.parametrize("winner", ["float32", "float16", "int8", "int8-dynamic", "int4-weights"])
def test_the_flags_that_it_gives_write_the_same_file(winner, milliseconds):
    save(mlp, ["n", 32], opset=21)
    milliseconds.update({"int8": 9.9, winner: 5})  # the first is too little of a gain
    run = lower("auto", "--min-snr", "22.5", "--no-verify", x0=noise(64, 32))
    survey, chosen_file = run.report["precision_survey"], Path("out.onnx").read_bytes()
    assert (run.code, survey["chosen"]) == (0, winner)
    assert lower(None, *survey["flags"].split(), "--no-verify", x0=noise(64, 32)).code == 0
    assert Path("out.onnx").read_bytes() == chosen_file


def test_a_file_that_misses_the_budget_cannot_win(milliseconds):
    save(mlp, ["n", 32])
    milliseconds.update({"int8-dynamic": 1, "float16": 9})
    run = lower("auto", "--min-snr", "58", "--plot", "tried.svg")
    assert (run.code, run.status, run.evidence["precision"]) == (0, "verified", "float16")
    why_not = {each["precision"]: each["why_not"] for each in run.report["precision_survey"]["candidates"]}
    assert "budget" in why_not["int8-dynamic"] and "--sample-inputs" in why_not["int8"]
    assert "opset 21" in why_not["int4-weights"]
    assert "to write this very file again, pass --precision float16 --min-snr 58" in run.text
    assert "float16 is the fastest within 58 dB" in Path("tried.svg").read_text()


def test_a_precision_that_would_change_no_arithmetic_cannot_win(milliseconds):
    save(lambda b, x: convolution(b, x, 8, "only"), ["n", 3, 8, 8], opset=21)
    milliseconds.update({"int8-dynamic": 1, "int4-weights": 1})
    run = lower("auto", "--no-verify")
    assert run.report["precision_survey"]["chosen"] == "float32"
    assert run.text.count("no matrix product") == 2


def test_the_files_are_timed_in_the_targets_runtime():
    save(mlp, ["n", 32])
    run = lower("auto", "--target", "openvino")
    survey = run.report["precision_survey"]
    assert (run.code, run.status, survey["runtime"]) == (0, "verified", "OpenVINO")
    assert survey["candidates"][0]["latency"] > 0
