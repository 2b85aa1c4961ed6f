import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flow2onnx import infer_reshape
from flow2onnx.errors import ShapeError
from flow2onnx.ir.dims import symbol
from graphs import built, checked_session, finished

COPIES = {"zero_copies": True}


def reshaped_by_onnxruntime(shape, target, **options):
    """Its dims are unknown to the Builder, so the runtime does the work."""
    b = built(lambda b, x: b.reshape(x, target, **options), [f"d{axis}" for axis in range(len(shape))])
    return list(checked_session(finished(b)).run(None, {"x0": np.zeros(shape, np.float32)})[0].shape)


@pytest.mark.parametrize(
    ("shape", "target", "options", "result"),
    [
        ([4, 2, 3], [4, -1], {}, [4, 6]),
        ([4, 2, 3], [4, 2, -1, 3], {}, [4, 2, 1, 3]),
        ([], [-1], {}, [1]),
        ([1, 1, 1], [], {}, []),
        ([0], [0, 1], {}, [0, 1]),
        ([1, 3, 2, 4], [2, 3], {"offset": 1, "count": 2}, [1, 2, 3, 4]),
        ([1, 24], [2, 3, 4], {"offset": 1, "count": -1}, [1, 2, 3, 4]),
        ([1, 2, 3], [0, 0, 1, -1], COPIES, [1, 2, 1, 3]),
        ([1], [0], COPIES, [1]),
        ([5, 2, 6], [0, 3, -1], {"offset": 1, **COPIES}, [5, 2, 3, 2]),
    ],
)
def test_results(shape, target, options, result):
    assert infer_reshape(shape, target, **options) == result
    assert reshaped_by_onnxruntime(shape, target, **options) == result


@pytest.mark.parametrize(
    ("shape", "target", "options", "why"),
    [
        ([0], [0, -1], {}, "ambiguous"),
        ([], [0], COPIES, "no input dim to copy"),
        ([1], [1, 0], COPIES, "no input dim to copy"),
        ([6], [4], {}, "6 elements do not fill 4"),
        ([6], [4, -1], {}, "no multiple of 4"),
        ([6], [-1, -1], {}, "only one -1"),
        ([6], [-2, -3], {}, "no negative size"),
        ([6], [6], {"offset": 1, "count": 1}, "outside"),
    ],
)
def test_an_error_shows_the_shape_the_target_and_the_misfit(shape, target, options, why):
    with pytest.raises(ShapeError, match=why) as error:
        infer_reshape(shape, target, **options)
    assert f"{shape} to {target}" in str(error.value)


def test_symbolic_dims():
    batch, length = symbol("batch"), symbol("length")
    assert infer_reshape(["batch", "length", 12], [-1, 4]) == [3 * batch * length, 4]
    assert infer_reshape(["batch", "length", 12], [0, 0, 3, -1], zero_copies=True) == [batch, length, 3, 4]
    assert infer_reshape([2 * length, 3], [length, -1]) == [length, 6]


SIZES = st.lists(st.integers(0, 4), max_size=4)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(SIZES, st.lists(st.sampled_from([-1, -1, 0, 1, 2, 3, 4, 6]), max_size=3), st.booleans(), st.data())
def test_the_rule_agrees_with_numpy_and_onnxruntime(shape, target, zero_copies, data):
    offset = data.draw(st.integers(0, len(shape)))
    count = data.draw(st.integers(0, len(shape) - offset))
    options = {"offset": offset, "count": count, "zero_copies": zero_copies}
    span = shape[offset : offset + count]
    try:
        literal = [span[i] if zero_copies and size == 0 else size for i, size in enumerate(target)]
        expected = [*shape[:offset], *np.zeros(span).reshape(literal).shape, *shape[offset + count :]]
    except (IndexError, ValueError):
        with pytest.raises(ShapeError):
            infer_reshape(shape, target, **options)
    else:
        assert infer_reshape(shape, target, **options) == expected
        if math.prod(shape) or (span == shape and -1 not in target):  # ONNX has no -1 beside a 0
            assert reshaped_by_onnxruntime(shape, target, **options) == expected
