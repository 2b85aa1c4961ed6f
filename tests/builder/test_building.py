import numpy as np
import onnx
import pytest

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.errors import OpsetError, ShapeError
from flow2onnx.ir import Model
from flow2onnx.ir.dims import symbol
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.optimizer import optimize
from flow2onnx.targets import ONNXRUNTIME
from graphs import assert_same, built, checked_session, finished, op_counts, weights
from random_onnx import random_graph


@pytest.fixture
def b():
    return Builder(Model(18), ONNXRUNTIME)


def test_a_literal_takes_the_type_of_its_partner(b):
    assert (b.input(FLOAT16, [2]) * 2).node[1].dtype == FLOAT16


def test_constants_fold(b):
    assert (b.const([1, 2]) * 3 + 1).ints() == [4, 7]
    pooled = b.op("MaxPool", np.float32([[[1, 5, 2]]]), kernel_shape=[2])
    assert pooled.array().tolist() == [[[5, 5]]]


def test_a_fold_that_would_grow_the_file_is_left_to_the_runtime(b):
    assert b.expand(b.const(1.0), [1000, 1000]).made_by("Expand")


def test_random_ops_are_neither_folded_nor_shared(b):
    first, second = (b.op("RandomUniform", shape=[2]) for _ in range(2))
    assert first is not second and not first.is_const


def test_what_is_not_certain_is_unknown(b):
    x, y = b.input(FLOAT32, ["n"]), b.input(FLOAT32, ["m"])
    assert b.slice(x, [0], [5]).shape not in [(5,), x.shape]
    assert (x + y).shape not in [x.shape, y.shape]
    (grown,) = b.loop(lambda _, state: (None, b.concat([state, x], 0)), [x], count=b.const(3))
    assert grown.shape not in [x.shape, (2 * symbol("n"),)]


def test_shapes_that_cannot_fit_are_an_error(b):
    with pytest.raises(ShapeError, match="do not broadcast"):
        b.input(FLOAT32, [2]) + b.input(FLOAT32, [3])


def test_an_op_of_a_later_opset_names_that_opset():
    with pytest.raises(OpsetError, match="--opset 14"):
        built(lambda b, x: b.op("Trilu", x), [2, 2], opset=13)


@pytest.mark.parametrize("seed", range(30))
def test_inferred_shapes_are_the_real_ones(seed):
    build, shape, _ = random_graph(seed, 14)
    b = built(build, *[[{"n": 2, "m": 3}.get(dim, dim) for dim in shape]] * 2)
    values = [value for node in b.model.graph.nodes for value in node.outputs]
    for i, value in enumerate(values):
        b.output(value, f"inner{i}")
    feed = {x.name: weights(*x.shape) for x in b.model.graph.inputs}
    results = checked_session(finished(b), optimized=False).run(
        [f"inner{i}" for i in range(len(values))], feed
    )
    assert [result.shape for result in results] == [value.shape for value in values]


def test_opset_differences_are_hidden(opset):
    def build(b, x):
        left, right = b.ops("Split", 2, x, b.const([1, 3]), axis=1)
        return [b.reduce("Sum", b.unsqueeze(left, [0]), [1]), b.op("Softmax", right, axis=0), x >= 0]

    x = weights(3, 4)
    found = checked_session(finished(built(build, ["n", 4], opset=opset))).run(None, {"x0": x})
    assert_same(found, [x[None, :, :1].sum(1), np.exp(x[:, 1:]) / np.exp(x[:, 1:]).sum(0), x >= 0])


def test_a_tied_weight_is_stored_once():
    table = weights(300, 16)

    def build(b, x):
        return b.gather(table, b.cast(x, np.int64)) @ b.transpose(b.const(table), [1, 0])

    b = built(build, ["n"])
    optimize(b)
    encoded = finished(b)
    assert [list(w.dims) for w in onnx.load_from_string(encoded).graph.initializer] == [[300, 16]]
    assert op_counts(encoded)["Transpose"] == 0
    assert_same(checked_session(encoded).run(None, {"x0": np.float32([7, 2])}), [table[[7, 2]] @ table.T])


def test_steps_that_lead_back_to_a_weight_end():
    b = Builder(Model(18), ONNXRUNTIME)
    first = weight = b.const(np.arange(512, dtype=np.float32).reshape(256, 2))
    for _ in range(5):
        weight = b.gather(weight, [1, 0], 1)
    np.testing.assert_array_equal(weight.array(), first.array()[:, ::-1])


def test_a_slice_with_steps_and_no_axes_survives_onnxruntimes_optimizer():
    b = built(lambda b, x: b.op("Abs", b.slice(-x, [0], [END], steps=[2])), ["n"])
    (found,) = checked_session(finished(b)).run(None, {"x0": np.arange(5, dtype=np.float32)})
    assert found.tolist() == [0, 2, 4]
