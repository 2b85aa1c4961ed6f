"""A model that changes its variables or tables converts only if no output depends on them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.saved_model.reader import read_saved_model
from graphs import assert_same, checked_session
from oracle import convert, noise

X = noise(2, 3)


class Holder(tf.Module):
    def __init__(self):
        self.total, self.twin = tf.Variable(tf.ones(3)), tf.Variable(tf.ones(3))
        self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)


def converted(folder, holder, function):
    signature = tf.function(lambda x: {"y": function(holder, x)}, autograph=False)
    tf.saved_model.save(
        holder, str(folder), signature.get_concrete_function(tf.TensorSpec(X.shape, name="x"))
    )
    return convert(read_saved_model(folder), 18)


def writes_after_reading(holder, x):
    y = x + holder.total
    holder.total.assign(x[0])
    return y


def writes_in_a_branch(holder, x):
    tf.cond(x[0, 0] > 0, lambda: holder.total.scatter_nd_add([[0]], [1.0])[0] * 0, lambda: 0.0)
    return x + holder.total


def writes_in_a_loop_in_a_call(holder, x):
    def body(i):
        holder.total.assign_add(x[i])
        return [i + 1]

    tf.function(lambda: tf.while_loop(lambda i: i < 2, body, [0]), autograph=False)()
    return x + holder.total


def inserts(holder, x):
    y = holder.table.lookup(tf.cast(x, tf.int64))
    holder.table.insert(np.int64([0]), x[0, :1])
    return y


def keeps_statistics(holder, x):
    holder.total.assign(holder.total * 0.9 + x[0])
    return x + holder.twin


def writes_in_a_branch_never_taken(holder, x):
    tf.cond(
        tf.size(tf.identity(x)) > 99 + tf.zeros_like(0), lambda: holder.total.assign(x[0])[0], lambda: 0.0
    )
    return x + holder.total


@pytest.mark.parametrize(
    "function", [writes_after_reading, writes_in_a_branch, writes_in_a_loop_in_a_call, inserts]
)
def test_state_that_an_output_reads_is_refused(function, tmp_path):
    with pytest.raises(UnsupportedError, match="keeps none between calls"):
        converted(tmp_path, Holder(), function)


@pytest.mark.parametrize("function", [keeps_statistics, writes_in_a_branch_never_taken])
def test_other_writes_are_left_out(function, tmp_path):
    session = checked_session(converted(tmp_path, Holder(), function))
    assert_same(session.run(None, {"x": X}), [X + 1])


def test_a_stateful_layer_is_refused(tmp_path):
    model = keras.Sequential([keras.Input(batch_shape=(2, 4, 3)), keras.layers.GRU(2, stateful=True)])
    model.export(tmp_path, verbose=False)
    with pytest.raises(UnsupportedError, match="stateful=False"):
        convert(read_saved_model(tmp_path), 18)
