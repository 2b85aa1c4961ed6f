"""Compare the files of `--precision auto --min-snr 20` with tf2onnx's float32 files.

    python -m tools.bench.trained_models FOLDER
    python -m tools.bench.fastest FOLDER

DistilGPT2 is left out, since tf2onnx needs 20 GB of memory for it.
"""

import argparse
import json
import statistics
from pathlib import Path

from flow2onnx.runtimes.onnxruntime import open_session
from tools.bench.precision import (
    OURS,
    convert,
    feeds,
    file_of_tf2onnx,
    least_decibels,
    milliseconds,
    models_in,
)


def speed_up(model):
    """Print one model's row of the table, and return how many times as fast our file is."""
    ours, report, samples = map(model.with_suffix, (".auto.onnx", ".auto.json", ".calibration.npz"))
    flags = ["--precision", "auto", "--min-snr", "20", "--report", report]
    convert(OURS, model, ours, *flags, *(["--sample-inputs", samples] if samples.exists() else []))
    chosen = json.loads(report.read_text())["precision_survey"]["chosen"]
    sessions = [open_session(file, threads=1) for file in (file_of_tf2onnx(model), ours)]
    tests, names = (
        feeds(model.with_suffix(".test.npz")),
        [output.name for output in sessions[0].get_outputs()],
    )
    decibels = least_decibels(sessions[1], tests, names, [sessions[0].run(names, feed) for feed in tests])
    before, after = milliseconds(sessions, tests[0])
    print(
        f"| {model.stem} | {chosen} | {decibels:.1f} | {before:.3g} | {after:.3g} | {before / after:.2f} |",
        flush=True,
    )
    return before / after


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    models = [model for model in models_in(parser.parse_args().folder) if model.name != "distilgpt2"]
    print("| Model | Chosen | dB | tf2onnx, ms | Ours, ms | Ratio |\n|---|---|--:|--:|--:|--:|")
    print(f"geometric mean: {statistics.geometric_mean(map(speed_up, models)):.2f}")


if __name__ == "__main__":
    main()
