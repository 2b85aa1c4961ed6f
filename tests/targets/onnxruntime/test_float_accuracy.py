"""The guard that makes a NaN spread through ReduceMax is added once, also where a part of it folds."""

import numpy as np

from graphs import built, checked_session, finished, op_counts


def test_the_maximum_of_no_elements_needs_no_guard():
    assert op_counts(finished(built(lambda b, x: b.reduce("Max", x, [0]), [0, 3])))["Sub"] == 0


def test_the_maximum_of_a_constant_along_an_axis_that_is_fed():
    table = np.float32([[1, np.nan], [3, 2]])
    build = lambda b, axes: b.op("ReduceMax", b.const(table), axes, keepdims=0)
    model = finished(built(build, [1], dtype=np.int64))
    assert op_counts(model)["Sub"] == 1
    np.testing.assert_array_equal(checked_session(model).run(None, {"x0": np.int64([1])})[0], [np.nan, 3])
