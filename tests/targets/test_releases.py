"""`--target NAME:VERSION` and `--target-python` as a user meets them."""

import sys
from pathlib import Path
from unittest import mock

import keras
import onnx
import pytest
import tensorflow as tf

import flow2onnx
from commands import read_report, run, save_dense, save_graph, scratch  # noqa: F401
from flow2onnx.cli import optimize
from flow2onnx.errors import InternalError, UsageError
from flow2onnx.ir.invariants import check_invariants
from flow2onnx.options import Options
from flow2onnx.targets import target_for
from graphs import built
from target_probes.environments import python_of


def converted(model, *flags):
    """Convert to out.onnx, and return all that was printed, on one line, with the report."""
    Path("out.onnx").unlink(missing_ok=True)
    ended = run(model, "--output", "out.onnx", "--report", "report.json", *flags)
    assert ended.code == 0, ended
    return " ".join(ended.out.split()), read_report()


def refused(model, *flags, code=1):
    ended = run(model, "--output", "refused.onnx", *flags)
    assert ended.code == code and not Path("refused.onnx").exists(), ended
    return " ".join(ended.err.split())


def needs_shapes():
    """Save a model that OpenCV 4 can run only with a fixed batch size."""
    return save_graph(lambda x: x / tf.cast(tf.shape(x)[0], tf.float32), x=[None, 4])


@pytest.mark.parametrize(
    ("name", "oldest", "has_note"),
    [
        ("opencv", "4.12", False),
        ("opencv:4", "4.12", False),
        ("opencv:4.12.0", "4.12", False),
        ("opencv:4.13", "4.12", True),
        ("opencv:5.1", "5", False),
        ("opencv:6", "5", True),
        ("onnxruntime:1.22", "1.20", True),
        ("onnxruntime:1.100", "1.32", True),
    ],
)
def test_a_version_takes_the_known_release_before_it(name, oldest, has_note):
    target = target_for(Options(targets=[name]))
    assert (target.served[-1].releases, bool(target.notes)) == ((oldest,), has_note)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["opencv:4.6"], r"cannot write for OpenCV 4\.6: name one of 4\.12, 5"),
        (["onnxruntime:1.2"], r"cannot write for onnxruntime 1\.2"),
        (["opencv:latest"], "cannot write for OpenCV latest"),
        (["coreml:7"], "takes no version"),
        (["opencv:4.12", "opencv:5"], "names both"),
    ],
)
def test_a_version_that_cannot_be_served_is_a_usage_error(names, message):
    with pytest.raises(UsageError, match=message):
        target_for(Options(targets=names))


def test_without_a_version_the_file_is_that_of_the_oldest_release_that_runs_it():
    model = needs_shapes()
    for shapes, oldest in ((["--inputs", "x[2,4]"], "4.12"), ([], "5")):
        text, report = converted(model, "--target", "opencv", *shapes)
        assert f"OpenCV {oldest} and later" in text
        assert report["result"]["oldest_releases"] == {"onnxruntime": ["1.18"], "OpenCV": [oldest]}
        graph = onnx.load("out.onnx").graph
        converted(model, "--target", f"opencv:{oldest}", "--no-verify", *shapes)
        assert onnx.load("out.onnx").graph == graph


def test_optimize_leaves_out_an_old_release_too():
    converted(needs_shapes(), "--no-verify")
    ended = run("out.onnx", "--target", "opencv", "--no-verify", command=optimize.COMMAND)
    assert ended.code == 0 and "OpenCV 5 and later" in ended.out


def test_a_refusal_gives_a_flag_that_works():
    model = needs_shapes()
    flag = refused(model, "--target", "opencv:4.12").split("as in --inputs '")[1].partition("'")[0]
    text, _ = converted(model, "--target", "opencv:4.12", "--inputs", flag, "--require-verified")
    assert "and not in OpenCV 4.12; --target-python" in text


@pytest.mark.parametrize(
    ("target", "label"),
    [
        ("onnxruntime:1.18", "onnxruntime 1.18.0"),
        ("opencv:4.12", "OpenCV 4.12.0"),
        ("openvino:2024.6", "OpenVINO 2024.6.0"),
    ],
)
def test_the_check_runs_in_another_environment(target, label):
    model = save_dense()
    converted(model, "--target", target, "--no-verify")
    written = Path("out.onnx").read_bytes()
    environment = python_of(*target.split(":")).parents[1]
    text, _ = converted(model, "--target", target, "--target-python", environment, "--require-verified")
    assert f"matches in {label} too" in text and "and not in" not in text
    assert Path("out.onnx").read_bytes() == written


def test_a_release_that_the_file_is_not_for_neither_refuses_nor_verifies():
    flags = [needs_shapes(), "--target", "opencv", "--target-python", python_of("opencv", "4.12")]
    text, report = converted(*flags)
    assert report["verification"]["status"] == "not verified"
    assert "the file is for OpenCV 5, and OpenCV 4.12.0 cannot load" in text
    assert "the file is for OpenCV 5, and OpenCV 4.12.0 cannot load" in converted(*flags, "--no-verify")[0]


def test_an_environment_without_the_runtime_is_named():
    python = python_of("onnxruntime", "1.18")
    text, _ = converted(save_dense(), "--target", "opencv", "--target-python", python)
    assert "not verified: the file was not checked in OpenCV" in text and "cannot import OpenCV" in text


@pytest.mark.parametrize(
    ("python", "message"), [("no/such/python", "is no program"), ("true", "is no Python")]
)
def test_a_target_python_that_is_none_is_a_usage_error(python, message):
    assert message in refused(save_dense(), "--target-python", python, code=2)


def test_an_opset_past_a_release_is_refused():
    text = refused(save_dense(), "--target", "onnxruntime:1.20", "--opset", "23")
    assert "onnxruntime 1.20 ends at opset 21" in text and "pass --opset 21" in text


def test_a_refusal_tells_a_gap_of_several_releases_once():
    text = refused(save_dense(), "--target", "onnxruntime:1.18", "--opset", "23")
    assert text.count("ends at opset") == 1 and "1.18 ends at opset 21" in text
    assert "(the same goes for 1.20)" in text
    text = refused(save_graph(tf.linalg.det, x=[2, 2]), "--target", "opencv:4.12")
    assert text.count("ONNX's Det") == 1, text


def test_an_installed_onnxruntime_that_is_too_old_is_no_fault_of_ours():
    check = "flow2onnx.writer.load_check"
    with (
        mock.patch(f"{check}.open_session", side_effect=RuntimeError("opset")),
        mock.patch(f"{check}.version", lambda: "1.18.0"),
    ):
        text, _ = converted(save_dense(), "--opset", "23", "--no-verify")
        assert "it needs onnxruntime 1.23 and 1.18.0 is installed" in text
        refused(save_dense(), "--opset", "21", "--no-verify", code=5)


@pytest.mark.parametrize("target", ["openvino", "opencv", "tract"])
def test_state_becomes_a_required_input_where_a_default_would_freeze_it(target):
    layer = keras.layers.SimpleRNN(3, stateful=True)
    keras.Sequential([keras.Input(batch_shape=(2, 4, 3)), layer]).export("model", verbose=False)
    text, _ = converted("model", "--target", target, "--require-verified")
    graph = onnx.load("out.onnx").graph
    assert len(graph.input) == 2 and not {x.name for x in graph.input} & {w.name for w in graph.initializer}
    assert "has no optional inputs" in text


def test_the_api_takes_a_version_and_an_environment():
    report = flow2onnx.export(save_dense(), "out.onnx", target="opencv:5", target_python=sys.executable)
    assert report["result"]["oldest_releases"]["OpenCV"] == ["5"]
    assert report["verification"]["status"] == "verified"


def test_a_graph_that_reads_a_value_too_early_is_never_written():
    graph = built(lambda b, x: b.op("Exp", -x), [2]).model.graph
    check_invariants(graph)
    graph.nodes.reverse()
    with pytest.raises(InternalError, match="reads a value before it is made"):
        check_invariants(graph)
