"""bfloat16, float8 and int4 in a source: the file computes in wide types, and rounds where that shows."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorflow as tf

from converting import converted
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.rounding import rounded_to
from flow2onnx.ir.dtypes import wide_array
from graphs import assert_same, built, checked_session, finished, op_counts
from jax_oracle import JaxRow, jax_table
from oracle import Row, awkward, noise, table

BF16 = ml_dtypes.bfloat16
X = noise(3, 32)
WEIGHTS = noise(32, 32).astype(BF16)


def narrow(x):
    return tf.cast(x, tf.bfloat16)


def wide(x):
    return tf.cast(x, tf.float32)


ROWS = [
    Row("rounding_error", lambda x: x - wide(tf.transpose(narrow(tf.transpose(x)))), X, tolerance=0),
    Row("comparison", lambda x: narrow(x) > 1, np.float32([1, 1.001, 1.01])),
    Row("bits", lambda x: tf.bitcast(narrow(x), tf.uint16), X, min_opset=13),
    Row("from_bits", lambda x: wide(tf.bitcast(x, tf.bfloat16)), np.uint16([0x3F81, 0xFF80]), min_opset=13),
    Row("float8", lambda x: wide(tf.cast(x * 200, "float8_e4m3fn")), awkward(3, 32), tolerance=0),
]
test_rows = table(ROWS)


class WideRow(JaxRow):
    def expected(self):
        return list(map(wide_array, super().expected()))


INT4 = np.arange(32 * 33).reshape(32, 33).astype(ml_dtypes.int4)
FLOAT8 = noise(32, 32).astype(ml_dtypes.float8_e5m2)
JAX_ROWS = [
    WideRow(
        "int4",
        lambda x: [
            x @ jnp.asarray(INT4).astype(x.dtype),
            (x * 6).astype(jnp.int4) * jnp.int4(3),  # The cast saturates, and the product wraps around.
            (x * 20).astype(jnp.int32).astype(jnp.uint4),
        ],
        X,
    ),
    WideRow(
        "float8",
        lambda x: [
            x @ jnp.asarray(FLOAT8).astype(x.dtype),
            x.astype(jnp.float8_e5m2) * jnp.float8_e5m2(1.25),
            x - x.astype(BF16).astype(x.dtype),
        ],
        X,
    ),
]
test_jax_rows = jax_table(JAX_ROWS)


def test_the_bits_of_float8_are_refused():
    row = JaxRow("bits", lambda x: jax.lax.bitcast_convert_type(x.astype(jnp.float8_e5m2), jnp.uint8), X)
    with pytest.raises(UnsupportedError, match="not supported on float8_e5m2"):
        converted(row.sources[0])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_rounding_is_exact_at_and_beside_each_tie(name, opset):
    dtype = np.dtype(getattr(ml_dtypes, name))
    grid = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    bits = grid[~(np.abs(grid) < 2.0**-119)].view(np.uint32)  # Smaller spacings are not normal in float32.
    x = np.concatenate([bits + step for step in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(np.float32)
    x = np.append(x[~np.isnan(x)], np.float32([0, np.nan]))
    limit = float(ml_dtypes.finfo(dtype).max)
    both = lambda b, x: [rounded_to(b, each, dtype) for each in (x, b.op("Clip", x, -limit, limit))]
    with np.errstate(all="ignore"):
        expected = np.stack([x, x.clip(-limit, limit)]).astype(dtype).astype(np.float32)
    session = checked_session(finished(built(both, ["n"], opset=opset)))
    np.testing.assert_array_equal(session.run(None, {"x0": x}), expected)


def test_bfloat16_in_a_loop_and_a_branch_is_computed_in_float32(opset):
    def step(i, x):
        return i + 1, tf.cond(i > 0, lambda: tf.tanh(x @ WEIGHTS), lambda: x * 3)

    row = Row("loop", lambda x: tf.while_loop(lambda i, _: i < 2, step, [0, x])[1], X.astype(BF16))
    encoded = converted(row.source(False)[1], opset)
    expected = np.tanh(X * 3 @ WEIGHTS.astype(np.float32))
    assert_same(checked_session(encoded).run(None, {"x0:0": X}), [expected], 1e-4)


def test_a_cast_that_only_leads_to_arithmetic_leaves_no_node():
    row = Row("mixed", lambda x: wide(tf.tanh(narrow(x))), X)
    assert op_counts(converted(row.source(False)[1])) == {"Tanh": 1}


def stored_types(encoded):
    """Return the types of the matrices and kernels in a file."""
    tensors = onnx.load_from_string(encoded).graph.initializer
    return [onnx.TensorProto.DataType.Name(each.data_type) for each in tensors if np.prod(each.dims) >= 256]


def test_a_folded_scale_leaves_the_weights_in_16_bits():
    scale = noise(32).astype(BF16)
    encoded = converted(Row("scaled", lambda x: narrow(x) @ WEIGHTS * scale, X).source(False)[1])
    assert stored_types(encoded) == ["BFLOAT16"]
    expected = X @ WEIGHTS.astype(np.float32) * scale.astype(np.float32)
    assert_same(checked_session(encoded).run(None, {"x0:0": X}), [expected])


def test_weights_that_need_float32_keep_it():
    row = Row("both", lambda x: wide(narrow(x) @ WEIGHTS) @ noise(32, 32, seed=1), X)
    assert sorted(stored_types(converted(row.source(False)[1]))) == ["BFLOAT16", "FLOAT"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"opset": 21}, ["FLOAT8E5M2", "INT4"]),
        ({"opset": 18}, ["FLOAT", "INT8"]),
        ({"opset": 21, "targets": ["onnxruntime:1.20"]}, ["FLOAT8E5M2", "INT8"]),
        ({"opset": 21, "targets": ["tract"]}, ["FLOAT", "INT8"]),
    ],
)
def test_weights_are_as_narrow_as_the_opset_and_the_target_allow(options, expected):
    row = JaxRow("both", lambda x: x @ jnp.asarray(FLOAT8).astype("f") @ jnp.asarray(INT4).astype("f"), X)
    assert sorted(stored_types(converted(row.sources[0], **options))) == expected
