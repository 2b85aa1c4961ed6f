"""Every source runs in a child process, within limits of time and one budget of memory."""

import ctypes
import dataclasses
from pathlib import Path

import keras
import numpy as np
import onnx
import psutil
import pytest
import tensorflow as tf

import flow2onnx
from flow2onnx.errors import ModelError
from flow2onnx.readers.graphdef.reader import read_graph_def
from flow2onnx.readers.in_memory import read_function
from flow2onnx.runtimes import memory
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import Stopped
from flow2onnx.runtimes.tensorflow import TensorFlowRunner
from flow2onnx.verify import Check, early_start
from flow2onnx.verify.instruments import graphs, messages, pieces
from flow2onnx.verify.instruments.perturbed import PerturbedRunner
from flow2onnx.verify.models import reference
from flow2onnx.verify.models.tensorflow.op_libraries import loaded_op_libraries
from flow2onnx.verify.models.tensorflow.programs import exported_program, original_program
from graphs import built, finished
from oracle import noise
from verifying import assert_verified, spec, verdict_on

pytestmark = pytest.mark.own_children

MEGABYTE = 2**20


def test_a_loop_in_memory_that_a_sample_never_ends(monkeypatch):
    def steps(x, step):
        return tf.while_loop(lambda v: v[0] < 10.0, lambda v: [v + step], [x])[0]

    monkeypatch.setattr(reference, "_LEAST_LOOP_SECONDS", 0.3)
    source = read_function(tf.function(steps, autograph=False), [spec(1), spec(1)])
    with Check(source) as check:
        assert all(sample.expected["Identity:0"] >= 10 for sample in check.samples())
        with pytest.raises(Stopped):
            check.reference.run({"x": np.float32([0]), "step": np.float32([0])})
        assert check.reference.run({"x": np.float32([0]), "step": np.float32([4])})["Identity:0"] == [12]


def test_a_model_in_memory_is_checked_against_what_tensorflow_traced():
    source = read_function(tf.function(lambda x: tf.nn.leaky_relu(x, 0.25)), [spec(None, 4)])
    (node,) = (node for node in source.nodes.values() if node.op == "LeakyRelu")
    misread = dataclasses.replace(node, attrs={**node.attrs, "alpha": 0.5})
    verdict = verdict_on(dataclasses.replace(source, nodes={**source.nodes, node.name: misread}))
    assert (verdict.status, verdict.cause.kind) == ("mismatch", "reader")


def test_state_and_tables_of_a_model_in_memory_stay_as_they_are():
    total, embedding = tf.Variable(noise(64)), tf.Variable(noise(300, 64))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [7, 299]), 0)
    step = tf.function(lambda word: total.assign_add(tf.gather(embedding, table[word])) * 2)
    verdict = verdict_on(read_function(step, [spec(dtype=tf.string)]))
    assert_verified(verdict)
    assert not any("as flow2onnx read" in note for note in verdict.notes)
    np.testing.assert_array_equal(total, noise(64))


@pytest.mark.parametrize("program_of", [original_program, exported_program])
@pytest.mark.parametrize("kind", [tf.Variable, tf.constant, np.asarray, "frozen"])
def test_large_weights_are_sent_beside_the_graph(program_of, kind):
    weights, x = noise(256, 256), noise(2, 256)
    held = weights if kind == "frozen" else kind(weights)
    traced = tf.function(lambda x: x @ held).get_concrete_function(spec(None, 256))
    if kind == "frozen":
        source = read_graph_def(traced.graph.as_graph_def().SerializeToString())
    else:
        source = read_function(traced)
    program = program_of(source)
    assert len(program.graph_def) < 2000 and len(program.weights) == 1
    (result,) = TensorFlowRunner(program).run({source.inputs[0].name: x}).values()
    np.testing.assert_allclose(result, x @ weights, atol=1e-3)


def test_a_constant_that_was_misread_is_not_the_reference():
    weights = noise(256, 256)
    traced = tf.function(lambda x: x @ weights).get_concrete_function(spec(None, 256))
    source = read_graph_def(traced.graph.as_graph_def().SerializeToString())
    (node,) = (node for node in source.nodes.values() if node.op == "Const")
    misread = dataclasses.replace(node, attrs={**node.attrs, "value": weights.T})
    program = original_program(dataclasses.replace(source, nodes={**source.nodes, node.name: misread}))
    assert not program.weights and weights.tobytes() in program.graph_def


def test_a_tensorflow_session_is_freed_with_its_runner():
    weights = tf.Variable(tf.ones([4096, 4096]))
    program = original_program(read_function(tf.function(lambda x: x @ weights), [spec(1, 4096)]))
    with Child() as child:
        child.open(TensorFlowRunner, program)
        first = child.memory()
        for _ in range(3):
            child.open(TensorFlowRunner, program)
        assert child.memory() < first + 64 * MEGABYTE


def test_the_weights_of_an_onnx_model_are_perturbed():
    weights, feed = noise(8, 8), {"x0": np.eye(8, dtype=np.float32)}
    model = finished(built(lambda b, x: b.op("MatMul", x, b.const(weights)), [8, 8]))
    runner = PerturbedRunner(model)
    up, down, same = (runner.run_perturbed(feed, size, 0)["y0"] / weights - 1 for size in (1e-2, -1e-2, 0))
    assert not same.any()
    assert 5e-3 < up.std() < 2e-2
    np.testing.assert_allclose(up, -down, atol=1e-6)


def test_a_check_in_which_only_one_model_fits_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "_BASE_BYTES", 0)
    weights = tf.Variable(noise(4, 3))
    assert_verified(verdict_on(read_function(tf.function(lambda x: tf.tanh(x @ weights)), [spec(None, 4)])))


def test_the_library_of_a_custom_op_is_found_among_those_that_are_loaded():
    """A copy of a small library stands in, with the names that such a one holds appended."""
    content = Path(psutil._psplatform.cext.__file__).read_bytes()
    for name, names in [
        ("ours.so", b"libtensorflow_framework Cube"),
        ("other.so", b"libtensorflow_framework"),
        ("text.so", b"Cube"),
    ]:
        Path(name).write_bytes(content + names)
        ctypes.CDLL(str(Path(name).resolve()))
    source = read_function(tf.function(lambda x: tf.square(x, "y")), [spec(2)])
    assert loaded_op_libraries(source) == []
    nodes = {**source.nodes, "y": dataclasses.replace(source.nodes["y"], op="Cube")}
    assert loaded_op_libraries(dataclasses.replace(source, nodes=nodes)) == [str(Path("ours.so").resolve())]


@pytest.mark.parametrize(("side", "takes_early_child"), [(4, True), (256, False)])
def test_the_child_of_a_small_keras_file_starts_while_that_is_read(monkeypatch, side, takes_early_child):
    """Large inputs run with oneDNN, which is chosen as TensorFlow loads, so they need another child."""
    keras.Sequential([keras.Input((side, side, 1)), keras.layers.Conv2D(2, 3)]).save("m.keras")
    started, before = [], set(psutil.Process().children())
    monkeypatch.setattr(early_start, "Child", lambda *a, **k: started.append(a) or Child(*a, **k))
    flow2onnx.from_file("m.keras", require_verified=True)
    assert len(started) == (1 if takes_early_child else 2)
    assert set(psutil.Process().children()) <= before


def test_a_keras_file_that_cannot_be_read_leaves_no_child():
    Path("m.keras").write_bytes(b"PK\3\4 and no more")
    before = set(psutil.Process().children())
    with pytest.raises(ModelError):
        flow2onnx.from_file("m.keras")
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("kind", [onnx.ModelProto, messages.ModelProto])
@pytest.mark.parametrize("piece_bytes", [1, 300, 2**25])
def test_a_file_that_is_parsed_in_pieces_is_the_same_model(monkeypatch, kind, piece_bytes):
    weights = noise(8, 8)
    content = finished(built(lambda b, x: b.op("MatMul", x, b.const(weights)) + b.const(weights.T), [8, 8]))
    Path("m.onnx").write_bytes(content + b"\xfd\x01abcd")  # an unknown field of four bytes
    monkeypatch.setattr(graphs, "_LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(pieces, "_PIECE_BYTES", piece_bytes)
    assert graphs.load(Path("m.onnx"), kind) == kind.FromString(Path("m.onnx").read_bytes())


def test_a_graph_whose_calls_multiply_runs_without_being_inlined():
    def nested(depth):
        inner = nested(depth - 1) if depth else None
        body = (lambda x: inner(inner(x))) if inner else tf.math.sin
        return tf.function(lambda x: body(x), input_signature=[spec(2)], autograph=False)

    def inlines(program):
        config = tf.compat.v1.ConfigProto.FromString(program.config)
        return config.graph_options.optimizer_options.do_function_inlining

    few, many = (original_program(read_function(nested(depth), [spec(2)])) for depth in (2, 13))
    assert inlines(few) and not inlines(many)
    expected = x = np.float32([1, -2])
    for _ in range(2**13):
        expected = np.sin(expected)
    (actual,) = TensorFlowRunner(many).run(dict.fromkeys(many.inputs, x)).values()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
