"""Sparse and ragged tensors in signatures."""

import numpy as np
import pytest
import tensorflow as tf

from commands import compute, convert, interface, scratch  # noqa: F401
from saved_models import save, verified

v1 = tf.compat.v1
SPECS = [tf.SparseTensorSpec([None, 4]), tf.RaggedTensorSpec([None, None], tf.float32)]
SPARSE = [np.int64([[0, 1], [1, 3]]), np.float32([5, 7]), np.int64([2, 4])]
RAGGED = [np.float32([1, 2, 3]), np.int64([0, 2, 2, 3])]
OUTPUTS = ["dense", "r/values", "r/row_splits", "s/indices", "s/values", "s/dense_shape", "sums"]


def model(x, rows):
    return {"dense": tf.sparse.to_dense(x), "r": rows + 1, "s": x * 2.0, "sums": tf.reduce_sum(rows, 1)}


def assert_computes(*feed):
    assert list(interface()[1]) == OUTPUTS
    dense = [[0, 5, 0, 0], [0, 0, 0, 7]]
    expected = [dense, [2, 3, 4], RAGGED[1], SPARSE[0], [10, 14], SPARSE[2], [3, 0, 3]]
    for actual, wanted in zip(compute("out.onnx", *feed), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_tensorflow_2_keeps_its_names_and_the_summary_tells_the_parts():
    summary = convert(save(model, *SPECS))
    assert "sparse input x are x (indices), x_1 (values), x_2 (dense_shape)" in summary
    assert "ragged input rows are rows (values), rows_1 (row_splits)" in summary
    assert "ragged output r are r/values, r/row_splits" in summary
    assert_computes(*SPARSE, *RAGGED)


def test_a_function_that_no_object_holds_leaves_only_names():
    tf.saved_model.save(tf.Module(), "model", tf.function(model, input_signature=SPECS, autograph=False))
    summary = convert("model")
    assert "if the input x is sparse" in summary and "rows (values), rows_1 (row_splits)" in summary
    assert_computes(*SPARSE, *RAGGED)


def test_nested_rows_are_verified_beside_a_sparse_and_a_dense_input():
    def joined(rows, x, dense):
        return {
            "y": tf.reduce_sum(rows, [1, 2]) + tf.sparse.sparse_dense_matmul(x, np.ones((4, 2), "f")) + dense
        }

    nested = tf.RaggedTensorSpec([None, None, None, 2], tf.float32, ragged_rank=2)
    summary = verified(save(joined, nested, SPECS[0], tf.TensorSpec([None, 2])))
    assert "rows (values), rows_1 (row_splits_0), rows_2 (row_splits_1)" in summary


def test_plain_tensors_with_such_names_are_no_parts():
    assert "parts" not in convert(
        save(lambda ids: {"y": ids[0] + ids[1]}, [tf.TensorSpec([None], tf.int64)] * 2)
    )


def test_a_concrete_function():
    module = tf.Module()
    module.__call__ = tf.function(model, input_signature=SPECS, autograph=False)
    tf.saved_model.save(module, "model", {})
    convert("model", "--concrete-function", "0")
    assert list(interface()[0]) == [
        "x/indices",
        "x/values",
        "x/dense_shape",
        "rows/values",
        "rows/row_splits",
    ]
    assert_computes(*SPARSE, *RAGGED)


@pytest.mark.parametrize("shape", [[None, 4], None])
def test_tensorflow_1(shape):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {
            "x": v1.sparse_placeholder(tf.float32, shape),
            "rows": v1.ragged.placeholder(tf.float32, 1, []),
        }
        v1.saved_model.simple_save(session, "model", inputs, model(**inputs))
    summary = (
        verified("model")
        if shape
        else convert("model", "--inputs", "rows/values,rows/row_splits,x/indices,x/values,x/dense_shape[2]")
    )
    assert "sparse input x are x/indices, x/values, x/dense_shape" in summary
    assert_computes(*RAGGED, *SPARSE)
