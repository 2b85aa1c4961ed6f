import numpy as np
import pytest
import tensorflow as tf

from oracle import AWKWARD, Fixed, Row, awkward, noise, table

raw = tf.raw_ops
X, Y = noise(3, 4), noise(3, 4, seed=1)
ODD = awkward(4, 6)
# Every pair of awkward values.
DOWN, ACROSS = np.float32(AWKWARD)[:, None], np.float32(AWKWARD)[None]
NUMERATORS = np.int32([7, -7, 6, -6, 0, 1, -1, 2**31 - 1, -(2**31) + 1])[:, None]
DIVISORS = np.int32([[2, -2, 3, -3, 1, -1, 2**31 - 1]])
SPREAD = np.float32([1e-30, 1e-7, 1e-3, 0.3, 0.999, 1.001, 7, 80, 1e6, 1e25])
CIRCULAR = [tf.sin, tf.cos, tf.tan, tf.asin, tf.acos, tf.atan]
HYPERBOLIC = [tf.sinh, tf.cosh, tf.tanh, tf.asinh, tf.acosh, tf.atanh]


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def binary(*ops):
    return lambda x, y: [getattr(raw, op)(x=x, y=y) for op in ops]


def relative_error(function):
    """`function` in units of x, so that the comparison sees the digits of tiny results."""
    return lambda x: function(x) / x


DIVISIONS = binary("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")
COMPARISONS = binary("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")

ROWS = [
    Row(
        "four_operations",
        binary("Add", "AddV2", "Sub", "Mul", "RealDiv", "SquaredDifference"),
        DOWN,
        ACROSS,
        more=[[noise(0, 1), ACROSS]],
    ),
    Row("sums", lambda x, y: [tf.add_n([x, y, x]), raw.AccumulateNV2(inputs=[x], shape=None) + y], X, Y),
    Row("extremes_keep_nan", binary("Maximum", "Minimum"), DOWN, ACROSS),
    Row("joined_strings", lambda x, y: x + y, ["a", ""], ["ü", "b"], min_opset=20),
    Row("signs", each(tf.abs, tf.negative, tf.sign, tf.square), ODD),
    Row("roots", each(tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, lambda x: raw.Inv(x=x)), ODD),
    Row("rounding", each(tf.floor, tf.math.ceil, tf.round, tf.math.rint), ODD),
    Row("rounding_integers", lambda x: raw.Round(x=x), [3, -5]),
    Row("integer_division", DIVISIONS, NUMERATORS, DIVISORS),
    Row("wide_integer_division", DIVISIONS, np.int64(NUMERATORS) * (2**31 + 1), np.int64(DIVISORS)),
    Row("float_division", DIVISIONS, np.float32([[7.5], [-7.5], [6], [0]]), np.float32([[2, -2, 0.3, -3]])),
    Row("float_modulo_of_awkward_values", binary("FloorMod", "Mod"), DOWN, ACROSS),
    Row("dims_divide_plainly", lambda x: tf.shape(x)[0] // 2, X, counts={"Mod": 0, "Xor": 0}),
    Row("zero_wins", binary("DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py"), DOWN, ACROSS),
    Row("power", tf.pow, DOWN, ACROSS),
    Row("constant_powers", lambda x: [x**2, x**3, x**0.5, x**-1, 2**x], X),
    Row("integer_power", tf.pow, np.int64([[3], [-3], [0], [1]]), np.int64([[0, 1, 2, 39, 45]])),
    Row("constant_integer_powers", lambda x: [x**0, x**1, x**19], [3, -3, 0], counts={"Loop": 0}),
    Row("clip", lambda x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5), ODD),
    Row("clip_by_tensors", lambda x, y: raw.ClipByValue(t=x, clip_value_min=y, clip_value_max=y + 1), X, Y),
    Row("exponentials", each(tf.exp, tf.math.log, tf.sigmoid, tf.math.expm1, tf.math.log1p), ODD),
    Row("log_of_sigmoid", lambda x: tf.math.log(tf.sigmoid(x * 20)), ODD),
    Row("small_arguments", each(*map(relative_error, [tf.math.expm1, tf.math.log1p])), SPREAD[:8]),
    Row("circular", each(*CIRCULAR), ODD),
    Row("hyperbolic", each(*HYPERBOLIC), ODD),
    Row("circular_float64", each(*CIRCULAR), awkward(4, 6, dtype=np.float64), tolerance=1e-13),
    Row("hyperbolic_float64", each(*HYPERBOLIC), awkward(4, 6, dtype=np.float64), tolerance=1e-13),
    Row("large_float64", each(tf.atan, tf.asinh, tf.acosh), np.float64(SPREAD) ** 8, tolerance=1e-13),
    Row("atan2", tf.atan2, DOWN, ACROSS),
    Row("error_functions", each(tf.math.erf, tf.math.erfc), ODD),
    Row("error_functions_float64", each(tf.math.erf, tf.math.erfc), np.float64(X) * 3, tolerance=1e-13),
    Row("tail_of_erfc", lambda x: tf.math.log(tf.math.erfc(x)), [3.0, 5.0, 9.0]),
    Row("comparisons", COMPARISONS, DOWN, ACROSS),
    Row("comparisons_of_wide_integers", COMPARISONS, np.int64([2**62, -5]), np.int64([2**62 + 1, -5])),
    Row("equal_strings", binary("Equal", "NotEqual"), [["a"], ["ü"], [""]], [["ü", ""]]),
    Row("equal_shapes_that_differ", lambda x, y: [x == y, x != y], Fixed(X), Fixed(noise(5))),
    Row("nearly_equal", lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=0.5), X, Y),
    Row("kinds_of_number", each(tf.math.is_finite, tf.math.is_inf, tf.math.is_nan), ODD),
    Row(
        "logic", each(tf.logical_and, tf.logical_or, tf.math.logical_xor), [[True], [False]], [[True, False]]
    ),
    Row("nan_in_the_branch_not_taken", lambda x: tf.where(x > 0, tf.sqrt(x), tf.math.log(1 - x)), ODD),
    Row("select_booleans", lambda x, y: tf.where(x > y, x > 0, y > 0), X, Y),
    Row("gather_rows_of_strings", tf.gather, [["a", "b"], ["c", "d"]], [1, 1, 0]),
    Row("select_strings", tf.where, [True, False], ["a", ""], ["b", "c"]),
    Row(
        "select_rows",
        lambda c, x, y: [raw.Select(condition=chosen, x=x, y=y) for chosen in (c, c[0], x > 0)],
        [True, False, True],
        X,
        Y,
    ),
    Row(
        "select_rows_of_unknown_rank",
        lambda c, x: raw.Select(condition=c, x=x, y=-x),
        [True, False, True],
        Fixed(X, tf.TensorShape(None)),
        more=[[[False, True], noise(2)]],
    ),
    Row("cast_floats", lambda x: [tf.cast(x, t) for t in ("int32", "int8", "float16", "float64")], X * 9),
    Row("cast_to_bool", lambda x: tf.cast(x, tf.bool), ODD),
    Row(
        "cast_wraps", lambda x: [tf.cast(x, t) for t in ("uint8", "int16", "uint64", "bool")], [-1, 70000, 0]
    ),
    Row("cast_through_bfloat16", lambda x: tf.cast(tf.cast(x, "bfloat16"), "float32"), ODD, min_opset=13),
    Row("saturating_cast", lambda x: tf.saturate_cast(x * 300, tf.uint8), X),
]

test_rows = table(ROWS)


@pytest.mark.parametrize("function", [DIVISIONS, COMPARISONS, binary("Maximum", "Minimum", "Pow", "Sub")])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_folded_constants_are_the_same(function, dtype, opsets):
    x, y = (tf.constant(values, dtype) for values in ([[7], [-7], [0]], [2, 3, 7]))
    Row("constants", lambda _: [function(x, y), DIVISIONS(x, -y)], 0.0, counts={"Div": 0}).check(
        opsets, False
    )
