"""Compare our 8-bit files with those of onnxruntime's quantizers.

    python -m tools.bench.trained_models FOLDER
    python -m tools.bench.precision FOLDER

A network for pictures gets `--precision int8`, beside tf2onnx followed by `quantize_static`. A model for text
gets `--precision int8-dynamic`, beside `quantize_dynamic` on our own float32 file, and neither sees a text.

It prints the accuracy, size and latency of each file. Accuracy is measured on inputs that no calibration has
seen. The baseline's files stay in FOLDER, so that a second run need not make them again.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from onnxruntime import quantization

from flow2onnx.runtimes.onnxruntime import open_session
from flow2onnx.verify.compare.agreement import Agreement

OURS = "flow2onnx"
BASELINES = {
    "quantize_static, defaults": {},
    "quantize_static, per channel": {"per_channel": True, "activation_type": quantization.QuantType.QUInt8},
}
TIMED_SECONDS = 3


def feeds(path):
    """Return a feed with a batch of one for each row of the arrays in an .npz file."""
    with np.load(path) as arrays:
        return [dict(zip(arrays, (row[None] for row in rows))) for rows in zip(*arrays.values())]


class Reader(quantization.CalibrationDataReader):
    """Hands the calibration samples to onnxruntime's quantizer."""

    def __init__(self, path):
        self.feeds = iter(feeds(path))

    def get_next(self):
        return next(self.feeds, None)


def convert(converter, model, output, *flags):
    """Run flow2onnx or tf2onnx, which take the same flags, on a SavedModel or a .tflite file."""
    source = ["--tflite" if model.suffix == ".tflite" else "--saved-model", model]
    command = [sys.executable, "-m", f"{converter}.convert", *source, "--opset", "18", "--output", output]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)


def file_of_tf2onnx(model):
    """Return tf2onnx's float32 file of a model, which is made on the first call."""
    plain = model.with_suffix(".float32.onnx")
    if not plain.exists():
        convert("tf2onnx", model, plain)
    return plain


def make_dynamic_files(model, min_snr):
    """Return our float32 file, which is the reference, and each int8 file by its maker's name."""
    plain, theirs, ours = (model.with_suffix(f".{name}.onnx") for name in ("plain", "dynamic", "ours"))
    convert(OURS, model, plain, "--no-verify")
    quantization.quantize_dynamic(plain, theirs)
    convert(OURS, model, ours, "--no-verify", "--precision", "int8-dynamic", "--min-snr", min_snr)
    return plain, {"quantize_dynamic": theirs, OURS: ours}


def make_static_files(model, min_snr):
    """Return tf2onnx's float32 file, which is the reference, and each int8 file by its maker's name."""
    samples, plain = model.with_suffix(".calibration.npz"), file_of_tf2onnx(model)
    files = {name: model.with_suffix(f".baseline{index}.onnx") for index, name in enumerate(BASELINES)}
    for name, file in files.items():
        if not file.exists():
            quantization.quant_pre_process(plain, file, skip_symbolic_shape=True)
            quantization.quantize_static(file, file, Reader(samples), **BASELINES[name])
    files[OURS] = model.with_suffix(".ours.onnx")
    flags = ["--precision", "int8", "--min-snr", min_snr, "--sample-inputs", samples]
    convert(OURS, model, files[OURS], *flags)
    return plain, files


def least_decibels(session, tests, names, expected):
    """Return the signal-to-noise ratio of the worst output, over all the test feeds."""
    agreements = [Agreement() for _ in names]
    for feed, wanted in zip(tests, expected):
        for agreement, *pair in zip(agreements, session.run(names, feed), wanted):
            agreement.add(*pair)
    return min(agreement.decibels for agreement in agreements)


def milliseconds(sessions, feed):
    """Return each session's median CPU time for one run on one thread. The sessions take turns."""
    times, deadline = [[] for _ in sessions], time.thread_time() + TIMED_SECONDS
    while time.thread_time() < deadline:
        for session, own in zip(sessions, times):
            start = time.thread_time()
            session.run(None, feed)
            own.append(1000 * (time.thread_time() - start))
    return np.median(times, axis=1)


def rows(model, min_snr):
    """Yield the table's rows for one model."""
    is_calibrated = model.with_suffix(".calibration.npz").exists()
    plain, files = (make_static_files if is_calibrated else make_dynamic_files)(model, min_snr)
    tests, reference = feeds(model.with_suffix(".test.npz")), open_session(plain, threads=1)
    names = [output.name for output in reference.get_outputs()]
    expected = [reference.run(names, feed) for feed in tests]
    sessions = [open_session(file, threads=1) for file in files.values()]
    for (maker, file), session, latency in zip(files.items(), sessions, milliseconds(sessions, tests[0])):
        decibels, megabytes = least_decibels(session, tests, names, expected), file.stat().st_size / 1e6
        yield f"| {model.stem} | {maker} | {decibels:.1f} | {megabytes:.3g} | {latency:.3g} |"


def models_in(folder, start=""):
    """Yield the path of each model that `trained_models.py` has fetched, if its name starts so."""
    for samples in sorted(folder.glob(f"{start}*.test.npz")):
        model = samples.with_name(samples.name.removesuffix(".test.npz"))
        yield model if model.is_dir() else model.with_suffix(".tflite")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("-k", default="", metavar="WORD", help="only models whose name begins with this")
    parser.add_argument("--min-snr", default="0", metavar="DB", help="ours; 0 lowers every layer, as they do")
    options = parser.parse_args()
    print("| Model | int8 by | dB | Size, MB | Latency, ms |\n|---|---|--:|--:|--:|")
    for model in models_in(options.folder, options.k):
        print(*rows(model, options.min_snr), sep="\n", flush=True)


if __name__ == "__main__":
    main()
