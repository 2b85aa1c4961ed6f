"""No file is replaced, renamed or removed while we still have it open or mapped, which Windows forbids."""

import gc
import mmap
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import flow2onnx
import held_files
from commands import graph_def, run, scratch  # noqa: F401
from flow2onnx.cli.inspect import COMMAND as INSPECT
from flow2onnx.cli.optimize import COMMAND as OPTIMIZE
from flow2onnx.cli.repository import COMMAND as REPOSITORY
from flow2onnx.cli.verify import COMMAND as VERIFY
from flow2onnx.runtimes.child_process import Child
from flow2onnx.targets import registry
from tiny_decoders import decoder, generate_folder

pytestmark = pytest.mark.own_children

TABLE = np.random.default_rng(0).standard_normal([256, 64]).astype(np.float32)
# A target whose runtime keeps its file open, as OpenVINO does with external data. It is slow to let go of it,
# so a caller that does not wait for that is noticed.
CHIP = """
import time
import flow2onnx
from flow2onnx.runtimes import onnxruntime

NAME = "Chip"
library = onnxruntime.library
version = lambda: "1.0"

class Runner(onnxruntime.Runner):
    def __init__(self, model):
        self.file = open(model, "rb")
        super().__init__(model)

    def run(self, feed):
        return {name: array * FACTOR for name, array in super().run(feed).items()}

    def __del__(self):
        time.sleep(0.2)

flow2onnx.register_target(flow2onnx.Target("chip", runners=("chip",)))
"""
WATCH_IN_WORKER = """
import os
import held_files

if os.getpid() != {tests}:
    held_files.watch({log!r})
"""


@pytest.fixture(autouse=True)
def findings(tmp_path, monkeypatch):
    """Fail the test if a file was held. Python collects no garbage meanwhile, so nothing depends on luck."""
    log = tmp_path / "findings.txt"
    log.touch()
    held_files.watch(log, monkeypatch.setattr)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # a child process imports the plug-in
    gc.disable()
    with mock.patch.dict(registry._registered):
        yield log
    gc.enable()
    assert not log.read_text(), log.read_text()


@pytest.fixture
def every_model_is_large(monkeypatch):
    """Give trial files external data too, which onnxruntime maps."""
    for module in ("flow2onnx.writer", "flow2onnx.verify.locate.inner_tensors"):
        monkeypatch.setattr(f"{module}.LARGEST_FILE", TABLE.nbytes // 8)


def network(x, table=TABLE):
    """The table is only looked up, so onnxruntime makes no copy of it and keeps its file mapped."""
    return tf.tanh(x @ TABLE[:64] + tf.gather(table, tf.argmax(x, 1)))


def save(path="model.pb", table=TABLE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(graph_def(lambda x: network(x, table), x=[None, 64]).SerializeToString())
    return path


def chip(factor=1):
    Path("chip.py").write_text(CHIP.replace("FACTOR", str(factor)))
    return ["--plugin", "chip.py", "--target", "chip"]


def with_test_data():
    """Return the flags for a single set. Each check of the watch takes a while, and there is one per file."""
    np.savez("sample.npz", x=TABLE[:2] / 8)
    return ["--sample-inputs", "sample.npz", "--test-data", "sets"]


def succeed(*words, code=0, **options):
    ended = run(*words, **options)
    assert ended.code == code, ended
    return ended.out


def test_the_watch_notices_a_map_here_and_an_open_file_in_a_child(findings):
    with open(save("one/mapped.pb"), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        file.close()
        os.replace(save(), "one/mapped.pb")
    with open(save("two/open.pb"), "rb") as file:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], stdin=file)
    shutil.rmtree("two")
    child.kill()
    child.wait()
    first, second = findings.read_text().splitlines()
    assert first.startswith("replace: this process") and second.startswith("rmtree: a child")
    findings.write_text("")


def test_converting_over_an_earlier_output_and_its_test_data():
    flags = ["-o", "out.onnx", "--large-model", *with_test_data(), "--report", "report.json"]
    succeed(save("first.pb"), *flags)
    succeed(save("second.pb", -TABLE), *flags, "--target", "openvino")


def test_generating_over_an_earlier_folder_with_a_lower_precision(monkeypatch):
    monkeypatch.setattr(
        "flow2onnx.writer.LARGEST_FILE", 20_000
    )  # room for the graph, but not for its weights
    generate_folder(decoder(layers=1))
    assert (
        generate_folder(decoder(layers=1), precision="int8-weights", verify=True).verdict.status == "verified"
    )


def test_converting_over_a_file_that_other_commands_have_read():
    succeed(save(), "-o", "out.onnx", "--large-model", "--no-verify")
    succeed("out.onnx", "-o", "lean.onnx", command=OPTIMIZE)
    succeed("lean.onnx", "-o", "out.onnx", command=OPTIMIZE)
    succeed("model.pb", "--onnx", "out.onnx", command=VERIFY)
    succeed("model.pb", "-o", "lean.onnx", "--no-verify")  # this removes the data that is no longer read


def test_optimizing_in_place_is_refused():
    succeed(save(), "-o", "out.onnx", "--large-model", "--no-verify")
    for output in ("out.onnx", "out.onnx.data"):
        succeed("out.onnx", "-o", output, command=OPTIMIZE, code=2)


def test_several_signatures():
    module = tf.Module()
    module.table = tf.Variable(TABLE)
    functions = {"a": lambda x: network(x, module.table.value()), "b": lambda x: x @ TABLE.T}
    spec = tf.TensorSpec([None, 64], name="x")
    signatures = {
        name: tf.function(each, autograph=False).get_concrete_function(spec)
        for name, each in functions.items()
    }
    tf.saved_model.save(module, "model", signatures)
    for _ in range(2):
        succeed("model", "--signature-def", "a,b", "-o", "out.onnx")


def test_a_closed_child_has_waited_for_its_own_children():
    """Such a descendant may be the one that holds the file, as behind a launcher on Windows."""
    with Child() as child:
        runner = child.open(subprocess.Popen, [sys.executable, "-c", "import time; time.sleep(60)"])
        sleeper = psutil.Process(runner.call("__getattribute__", "pid"))
    with suppress(psutil.NoSuchProcess):
        assert sleeper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.usefixtures("every_model_is_large")
def test_the_search_for_a_precision_and_the_check_of_its_file():
    flags = ["--precision", "int8-weights", "--min-snr", "45", *chip()]
    assert "float32" in succeed(save(), "-o", "out.onnx", *flags)
    succeed("model.pb", "--onnx", "out.onnx", command=VERIFY)


@pytest.mark.usefixtures("every_model_is_large")
def test_the_search_for_a_faulty_handler():
    flow2onnx.tf_op("Tanh", replace=True)(lambda b, x: b.op("Tanh", x) * 1.1)
    ended = run(save(), "-o", "out.onnx")
    assert ended.code == 3 and "Tanh" in ended.out + ended.err, ended


def test_the_search_for_a_node_that_a_runtime_gets_wrong():
    ended = run(save(), "-o", "out.onnx", *chip(factor=2))
    assert ended.code == 3 and "the first node that differs" in " ".join((ended.out + ended.err).split()), (
        ended
    )


def test_inspecting_for_a_target():
    succeed(save(), *chip(), command=INSPECT)


def test_a_keras_file_that_is_read_from_a_copy():
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save("model.keras")
    os.rename("model.keras", "model.bin")
    succeed("model.bin", "-o", "out.onnx", "--no-verify")


def test_the_weights_that_the_api_returns_hold_no_file():
    results = [
        flow2onnx.from_file(save(), large_model=True, verify=False),
        flow2onnx.from_file(save("first.pb"), output_path="out.onnx", large_model=True, verify=False),
        flow2onnx.from_file(save("second.pb", -TABLE), output_path="out.onnx", large_model=True),
    ]
    for (_, storage), table in zip(results, (TABLE, TABLE, -TABLE)):
        assert table.tobytes() in bytes(*storage.values())
    assert flow2onnx.optimize_model("out.onnx").graph.initializer


def test_exporting_serialized_content():
    function = tf.function(network, autograph=False).get_concrete_function(tf.TensorSpec([2, 64]))
    content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    flow2onnx.export(content, "out.onnx")
    with pytest.raises(flow2onnx.UsageError, match="no_such_input"):
        flow2onnx.export(content, "out.onnx", inputs_as_nchw=["no_such_input"])


def test_a_repository_whose_workers_keep_idle_children(findings):
    """The plug-in starts the watch in the worker too. The second run replaces the files of the first."""
    Path("watching.py").write_text(WATCH_IN_WORKER.format(tests=os.getpid(), log=str(findings)))
    for table in (TABLE, -TABLE):
        save("in/net/1/model.graphdef", table)
        Path("in/net/config.pbtxt").write_text('platform: "tensorflow_graphdef"')
        succeed("in", "-o", "out", "--large-model", "--plugin", "watching.py", *chip(), command=REPOSITORY)
