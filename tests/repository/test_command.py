"""`flow2onnx repository` as a user runs it. Most tests look at one run on a repository of many kinds."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tensorflow as tf

from commands import graph_def, refusal, run
from flow2onnx.cli.repository import COMMAND
from triton_backend import Served

pytestmark = pytest.mark.own_children

X = np.random.default_rng(0).standard_normal([3, 4]).astype(np.float32)
W = np.random.default_rng(1).standard_normal([4, 2]).astype(np.float32)
GRAPH = """platform: "tensorflow_graphdef" max_batch_size: 16
input { name: "x" data_type: TYPE_FP32 dims: [4] } output { name: "y" data_type: TYPE_FP32 dims: [4] }"""
# Each of these ops ends a conversion in its own way.
FAULTS = """
import os, pathlib, time
from flow2onnx import tf_op

tf_op("Sin", replace=True)(lambda b, x: os.abort())
tf_op("Cos", replace=True)(lambda b, x: pathlib.Path("hangs").touch() or time.sleep(600))
tf_op("Tan", replace=True)(lambda b, x: (b"x" * 10**9, time.sleep(600)))
tf_op("Exp", replace=True)(lambda b, x: x)
"""


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def save(path, function, shape=(None, 4), tracked=None, signature="serving_default"):
    module = tf.Module()
    module.tracked = tracked
    as_dict = lambda result: result if isinstance(result, dict) else {"y": result}
    module.serve = tf.function(
        lambda x: as_dict(function(x)), [tf.TensorSpec(shape, name="x")], autograph=False
    )
    tf.saved_model.save(module, path, {signature: module.serve})


def save_graph(version, function=tf.nn.relu, shape=(None, 4)):
    write(f"in/{version}/model.graphdef", graph_def(function, x=shape).SerializeToString())


def save_accumulator(path):
    total, calls = tf.Variable([1.0, 2.0, 3.0, 4.0], name="total"), tf.Variable(0, name="calls")
    step = lambda x: x + total.assign_add(tf.reduce_sum(x, 0)) * tf.cast(calls.assign_add(1), tf.float32)
    save(path, step, tracked=[total, calls])


def convert(*flags):
    ended = run("in", "-o", "out", "--report", "-", *flags, command=COMMAND)
    report = json.loads(ended.out)
    assert report["exit_code"] == ended.code
    models = {model["name"]: model for model in report["models"]}
    versions = {f"{name}/{each['version']}": each for name in models for each in models[name]["versions"]}
    actions = {name: each["action"] for name, each in versions.items()}
    return SimpleNamespace(
        code=ended.code, shown=ended.err, models=models, versions=versions, actions=actions
    )


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    with chdir(folder):
        save("in/churn/00001", lambda x: x @ W)
        save("in/churn/2", lambda x: x @ -W)
        write("in/broken/1/saved_model.pb", b"\xff" * 9)
        write("in/README.md", "")
        save_graph("grown/1", shape=[None, 3])
        save_graph("grown/2")
        save_graph("score/1", lambda x: tf.reduce_sum(x, 1))
        save_graph("centred/1", lambda x: x - tf.reduce_mean(x, 0))
        save_graph("shifted/1", lambda x: tf.cumsum(x, 0))
        save_graph("gated/1", lambda x: tf.where(tf.reduce_any(tf.math.is_nan(x)), tf.zeros_like(x), x))
        save_graph("flat/1", lambda x: tf.reshape(x, [-1]))
        save_graph("loss/1", tf.reduce_sum)
        save_graph("open/1", shape=None)
        write("in/open/config.pbtxt", GRAPH)

        outputs = lambda x: {"y": x @ W, "unwanted": tf.linalg.eigvals(x[:1, :1])}
        save("in/ranker/3/net", outputs, [None, None], signature="rank")
        write("in/ranker/labels.txt", "no\nyes\n")
        write(
            "in/ranker/config.pbtxt",
            """backend: "tensorflow" default_model_filename: "net" max_batch_size: 32
            input { name: "x" data_type: TYPE_FP32 dims: [4] }
            output { name: "y" data_type: TYPE_FP32 dims: [2] label_filename: "labels.txt" }
            parameters { key: "TF_SIGNATURE_DEF" value { string_value: "rank" } }""",
        )
        save_accumulator("in/stream/1")
        shutil.copytree("in/stream/1", "in/slots/1/model.savedmodel")
        write("in/slots/config.pbtxt", "max_batch_size: 4 sequence_batching { direct { } }")

        write("in/python/config.pbtxt", 'backend: "python" later_setting: 1  # stays as it is')
        write("in/python/1/model.py", "pass")
        write("private.txt", "no part of any model")
        Path("in/python/1/link").symlink_to("../../../private.txt")
        steps = 'step [{ model_name: "python" }, { model_name: "broken" }]'
        write("in/chain/config.pbtxt", f'platform: "ensemble" ensemble_scheduling {{ {steps} }}')
        Path("in/chain/1").mkdir()
        before = contents("in")
        result = convert("--require-verified")
        assert contents("in") == before
    result.folder, result.out = folder, folder / "out"
    return result


def test_each_version_computes_what_its_source_does(mixed):
    for version, weights in ((1, W), (2, -W)):
        np.testing.assert_allclose(Served(mixed.out / "churn", version)(x=X)["y"], X @ weights, atol=1e-6)
    report = mixed.versions["churn/1"]["report"]
    assert report["verification"]["status"] == "verified" and report["result"]["files"] == [
        "churn/1/model.onnx"
    ]


def test_a_failure_stops_no_other_and_leaves_nothing(mixed):
    assert mixed.code == 1
    assert {name for name, action in mixed.actions.items() if action == "failed"} == {"broken/1", "grown/1"}
    assert set(os.listdir(mixed.out)) == set(mixed.models) - {"broken"}
    assert "error: broken/1: " in mixed.shown and "were left out: README.md" in mixed.shown


def test_a_version_with_another_interface_is_refused(mixed):
    assert "its input x:0 is TYPE_FP32[-1, 3], and not TYPE_FP32[-1, 4]" in mixed.shown
    assert Served(mixed.out / "grown", 2) and not (mixed.out / "grown/1").exists()


@pytest.mark.parametrize("name", ["churn", "score"])
def test_independent_rows_are_batched(mixed, name):
    config = Served(mixed.out / name).config
    assert config.max_batch_size == 128 and config.HasField("dynamic_batching")
    assert config.output[0].HasField("reshape") == (name == "score")


@pytest.mark.parametrize("name", ["centred", "shifted", "gated", "flat", "loss"])
def test_other_rows_are_not(mixed, name):
    config = Served(mixed.out / name).config
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 4]) and not config.HasField(
        "dynamic_batching"
    )
    (note,) = mixed.models[name]["notes"]
    assert note.startswith("no batching is declared, as ") and note in mixed.shown


def test_a_config_names_the_signature_and_the_tensors(mixed):
    ranker, graph = Served(mixed.out / "ranker", 3), Served(mixed.out / "open")
    np.testing.assert_allclose(ranker(x=X)["y"], X @ W, atol=1e-6)
    assert ranker.config.max_batch_size == 32 and (mixed.out / "ranker/labels.txt").read_text() == "no\nyes\n"
    np.testing.assert_array_equal(graph(x=X)["y"], np.maximum(X, 0))


@pytest.mark.parametrize("name", ["stream", "slots"])
def test_state_is_implicit_and_starts_as_it_was_saved(mixed, name):
    served, source = Served(mixed.out / name), tf.saved_model.load(mixed.folder / "in/stream/1")
    assert served.config.max_batch_size == (name == "slots")
    for row in X[:, None]:
        np.testing.assert_allclose(served(x=row)["y"], source.serve(row)["y"], rtol=1e-5)


def test_other_backends_are_copied(mixed):
    assert contents(mixed.folder / "in/python").items() <= contents(mixed.out / "python").items()
    assert (mixed.out / "python/1/link").is_symlink() and (mixed.out / "chain/1").is_dir()
    assert mixed.models["chain"]["notes"] == ["Triton cannot load this ensemble without broken"]


def test_a_config_that_only_names_an_onnx_file_is_for_another_backend():
    write("in/done/1/net.onnx", b"any bytes")
    write("in/done/config.pbtxt", 'default_model_filename: "net.onnx"')
    assert convert().models["done"]["action"] == "copied"


def test_a_second_run_redoes_only_what_has_changed(mixed):
    names = ["churn", "score", "loss", "open", "ranker", "stream", "python"]
    for name in names:
        for side in ("in", "out"):
            shutil.copytree(mixed.folder / side / name, f"{side}/{name}", symlinks=True)
    earlier = contents("out")
    Path("in/python/1/link").unlink()
    again = convert("--require-verified")
    assert {model["action"] for model in again.models.values()} == {"unchanged"}

    save_graph("score/1", lambda x: tf.reduce_max(x, 1))
    write("out/loss/1/model.onnx", b"cut short")
    write("in/churn/2/saved_model.pb", b"\xff" * 9)
    write("in/open/config.pbtxt", GRAPH + " instance_group { count: 2 }")
    for name in ("open", "ranker"):
        write(f"out/{name}/config.pbtxt", earlier[f"{name}/config.pbtxt"] + b"# tuned")
    third = convert("--require-verified")
    redone = {name: action for name, action in third.actions.items() if action != "unchanged"}
    assert redone == {"score/1": "converted", "loss/1": "converted", "churn/2": "failed"}
    now = contents("out")
    assert all(now[name] == earlier[name] for name in ("loss/1/model.onnx", "churn/2/model.onnx"))
    assert Served("out/open").config.instance_group[0].count == 2
    assert all(
        now[name].endswith(b"# tuned") for name in ("open/config.pbtxt.edited-1", "ranker/config.pbtxt")
    )
    assert "version 2 stays as an earlier run wrote it" in third.shown


def test_other_flags_convert_again_and_leave_no_stale_weights():
    save_graph("m/1", lambda x: x @ np.tile(W, 200))
    assert convert("--no-verify", "--large-model").code == 0 and Path("out/m/1/model.onnx.data").is_file()
    again = convert("--no-verify", "--opset", "13", "--max-batch-size", "0")
    assert again.versions["m/1"]["report"]["result"]["opset"] == 13
    assert os.listdir("out/m/1") == ["model.onnx"] and not Served("out/m").config.max_batch_size


def test_a_crash_a_mismatch_and_too_much_memory_stop_no_other():
    write("faults.py", FAULTS)
    for name, function in {"crash": tf.sin, "greedy": tf.tan, "right": tf.nn.relu, "wrong": tf.exp}.items():
        save_graph(f"{name}/1", function)
    result = convert("--plugin", "faults.py", "--max-memory", "0.9")
    codes = {name: model["exit_code"] for name, model in result.models.items()}
    assert (result.code, codes) == (5, {"crash": 5, "greedy": 1, "right": 0, "wrong": 3})
    assert os.listdir("out") == ["right"] and "raise --max-memory" in result.shown


def test_a_conversion_that_passes_the_cap_beside_another_runs_again_alone(monkeypatch):
    plugin = """
        import os, pathlib, time, psutil
        from flow2onnx import tf_op

        @tf_op("Sin", replace=True)
        def sin(b, x):
            pathlib.Path(f"{os.getpid()}-{time.time_ns()}.attempt").touch()
            held = b"x" * 400_000_000
            while True:  # until one of the first two attempts is stopped
                pids = [int(file.name.split("-")[0]) for file in pathlib.Path().glob("*.attempt")]
                if len(pids) > 1 and not all(map(psutil.pid_exists, pids)):
                    return b.op("Sin", x)
                time.sleep(0.05)
    """
    write("greedy.py", textwrap.dedent(plugin))
    monkeypatch.setattr("flow2onnx.repository.pool.bytes_for_check", lambda size: 0)
    for name in "ab":
        save_graph(f"{name}/1", tf.sin)
    result = convert("--plugin", "greedy.py", "--no-verify", "--jobs", "2", "--max-memory", "0.8")
    assert result.actions == {"a/1": "converted", "b/1": "converted"}
    assert len(list(Path().glob("*.attempt"))) == 3


def test_a_hanging_conversion_is_stopped():
    write("faults.py", FAULTS)
    save_graph("slow/1", tf.cos)
    result = convert("--plugin", "faults.py", "--no-verify", "--timeout", "0.5")
    assert result.code == 1 and "raise --timeout" in result.shown and not Path("out").exists()


def test_ctrl_c_leaves_whole_models_and_no_process():
    write("faults.py", FAULTS)
    save_graph("done/1")
    save_graph("slow/1", tf.cos)
    words = "-m flow2onnx repository in -o out --plugin faults.py --no-verify --jobs 1".split()
    with subprocess.Popen(
        [sys.executable, *words], stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        while not Path("hangs").exists() and process.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130 and os.listdir("out") == ["done"] and Served("out/done")
    assert not [each for each in psutil.wait_procs(family, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_a_model_that_we_did_not_write_is_left_alone():
    save_graph("m/1")
    write("out/m/1/model.onnx", "theirs")
    assert "did not write it" in convert().models["m"]["error"]
    assert contents("out") == {"m/1/model.onnx": b"theirs"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in -o in", "lies in the repository"),
        ("in -o in/new", "lies in the repository"),
        ("in -o link/new", "lies in the repository"),
        ("missing -o out", "is no folder"),
        ("in/m/1 -o out", "holds no model"),
        ("in -o out --jobs 0", "above 0"),
        ("in -o out --opset 3", "opset 3"),
        ("in -o out --target nothing", "nothing"),
        ("in -o out --report in/m/1/model.graphdef", "would overwrite"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(words, message):
    save_graph("m/1")
    Path("link").symlink_to("in")
    before = contents("in")
    assert message in refusal(*words.split(), command=COMMAND) and contents("in") == before
