"""Whole conversions, with verification: SavedModels from jax2tf, files of jax.export, and from_jax."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf

import flow2onnx
from commands import compute, convert, highest_rank, interface, ops, refusal, run, scratch  # noqa: F401
from flow2onnx.cli.inspect import COMMAND as INSPECT
from oracle import noise

WEIGHTS = noise(3, 3)
ROWS_OF_3 = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float32)


def export(function, *specs, **keywords):
    """For a device that the tests lack, as most exports are."""
    Path("model.jax").write_bytes(
        jax.export.export(jax.jit(function), platforms=["tpu"])(*specs, **keywords).serialize()
    )
    return "model.jax"


def save_as_keras_does(function):
    """`function(x, kept, counter)` also gives the next values of the two variables."""
    module = tf.Module()
    module.state = [tf.Variable(WEIGHTS, name="kept"), tf.Variable(1.0, name="counter")]
    converted = jax2tf.convert(function, polymorphic_shapes=["rows, 3", None, None], with_gradient=False)

    def serve(x):
        y, *updates = converted(x, *module.state)
        for variable, update in zip(module.state, updates):
            variable.assign(update)
        return {"y": y}

    signature = [tf.TensorSpec([None, 3], name="x")]
    tf.saved_model.save(module, "model", tf.function(serve, signature, autograph=False))
    return "model"


def plant_a_wrong_tanh():
    flow2onnx.tf_op("stablehlo.tanh", replace=True)(lambda b, x: b.op("Tanh", x) * 1.1)


def test_a_variable_that_comes_back_unchanged_is_a_constant():
    convert(save_as_keras_does(lambda x, kept, counter: (x @ kept, kept, counter + 1)))
    assert interface() == ({"x": ["rows", 3]}, {"y": ["rows", 3]}) and ops() == ["Gemm"]


def test_a_variable_that_the_module_changes_is_state():
    convert(save_as_keras_does(lambda x, kept, counter: (x @ kept * counter, kept, counter + 1)))
    assert list(interface()[1]) == ["y", "counter_next"]


def test_the_op_at_fault_is_found_inside_a_saved_model():
    model = save_as_keras_does(lambda x, kept, counter: (jax.nn.relu(jnp.tanh(x @ kept)) + x, kept, counter))
    plant_a_wrong_tanh()
    with pytest.raises(flow2onnx.VerificationError) as raised:
        flow2onnx.from_saved_model(model)
    assert (raised.value.verdict.cause.kind, raised.value.verdict.cause.op) == ("handler", "stablehlo.tanh")


def test_the_op_at_fault_is_found_inside_a_scan():
    plant_a_wrong_tanh()
    function = lambda x: jax.lax.scan(lambda h, row: (jnp.tanh(h * row + 1), h), x[0], x)[0]
    with pytest.raises(flow2onnx.VerificationError, match=r"stablehlo\.tanh op '.*while_\d+/body/"):
        flow2onnx.from_jax(function, [ROWS_OF_3])


def test_a_file_of_jax_export_is_verified_in_jax():
    model = export(
        lambda x, unused, *, more: {"sum": x + more["y"]}, ROWS_OF_3, WEIGHTS, more={"y": ROWS_OF_3}
    )
    ended = run(model, "--output", "out.onnx", "--require-verified")
    assert ended.code == 0 and "JAX" in ended.out, ended
    assert interface() == ({"x": ["rows", 3], "unused": [3, 3], "more_y": ["rows", 3]}, {"sum": ["rows", 3]})
    assert "stablehlo.add" in run(model, command=INSPECT).out


def test_a_damaged_file_of_jax_export_is_refused():
    path = Path(export(jnp.sin, ROWS_OF_3))
    path.write_bytes(path.read_bytes()[:4] + bytes(60) + path.read_bytes()[64:])
    assert "export it again" in refusal(path, "--no-verify", code=1)


def test_the_rank_is_limited():
    shuffle = lambda x: x.reshape(-1, 2, 2, 3, 2, 2).transpose(0, 2, 1, 4, 3, 5).reshape(-1, 48) + 1
    convert(export(shuffle, noise(2, 48)), "--max-rank", "4")
    assert highest_rank() <= 4
    np.testing.assert_array_equal(compute("out.onnx", noise(2, 48))[0], shuffle(noise(2, 48)))


def test_from_jax_names_inputs_by_parameters_and_shares_the_batch():
    function = lambda image, extra: (image @ WEIGHTS + extra["shift"], image.sum(1))
    open_rows = jax.ShapeDtypeStruct((None, 3), np.float32)
    model, _ = flow2onnx.from_jax(function, [open_rows, {"shift": open_rows}], verify=False)
    inputs = {"image": ["batch", 3], "extra_shift": ["batch", 3]}
    assert interface(model) == (inputs, {"output_0": ["batch", 3], "output_1": ["batch"]})
    np.testing.assert_allclose(compute(model, WEIGHTS, WEIGHTS)[0], WEIGHTS @ WEIGHTS + WEIGHTS, 1e-5)


def test_from_jax_says_what_is_wrong():
    with pytest.raises(flow2onnx.ModelError, match="JAX cannot export the function"):
        flow2onnx.from_jax(lambda x: x @ x, [noise(2, 3)])
    with pytest.raises(flow2onnx.UnsupportedError, match="key_data"):
        flow2onnx.from_jax(jax.random.uniform, [jax.random.key(0)])
    with pytest.raises(flow2onnx.UsageError, match="takes a function"):
        flow2onnx.from_jax(jnp.sin, None)
