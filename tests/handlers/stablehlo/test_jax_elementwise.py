import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_oracle import JaxRow, TextRow, ints, jax_table, main
from oracle import awkward, noise

X, Y = awkward(4, 5), awkward(4, 5)[::-1].copy()
LOWEST = np.iinfo(np.int32).min
WHOLE, OTHERS = ints(7, -7, 7, -7, 5, LOWEST, LOWEST, 0, 1, -1), ints(2, 2, -2, -2, 0, -1, 3, 0, -3, -3)
COUNTS = ints(0, 1, 31, 32, 33, -1, 5, 7, 100, 2)
ORDERS = [lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne]


def each(*functions):
    return lambda *arrays: [function(*arrays) for function in functions]


def chlo(*names, arity=1, result="4x5xf32"):
    """JAX replaces most of CHLO's ops as it exports."""
    types, operands = ", ".join(["tensor<4x5xf32>"] * arity), ", ".join(["%a", "%b"][:arity])
    lines = [
        f'%r{i} = "chlo.{name}"({operands}) : ({types}) -> tensor<{result}>' for i, name in enumerate(names)
    ]
    return main(["4x5xf32"] * arity, "\n".join(lines), [result] * len(names))


def old_custom_calls(*names):
    lines = [
        f"%r{i} = stablehlo.custom_call @mhlo.{name}(%a) {{mhlo.attributes = {{}}, mhlo.version = 1 : i64}}"
        " : (tensor<4x5xf32>) -> tensor<4x5xf32>"
        for i, name in enumerate(names)
    ]
    return main(["4x5xf32"], "\n".join(lines), ["4x5xf32"] * len(names))


def complex_formulas(x, y):
    z, w = lax.complex(x, y), lax.complex(y + 2, x)
    results = [
        z + w,
        z - w,
        z * w,
        z / w,
        -z,
        jnp.exp(z),
        jnp.log(w),
        jnp.log1p(z),
        jnp.sqrt(z),
        z**w,
        jnp.sign(z),
    ]
    results += [
        jnp.where(x > 0, z, w).T[1:],
        z.sum(0),
        z @ w.T,
        z.at[ints(0, 0)].add(w[:2]),
        x.astype(z.dtype),
    ]
    return [part for z in results for part in (z.real, z.imag)], abs(z), z == w, z != z


def broadcasting(name, function, x, y):
    kind = {"f": "f32", "i": "i32"}[x.dtype.kind]
    direction = ", comparison_direction = #chlo<comparison_direction LT>" * (name == "compare")
    result = "2x5xi1" if direction else f"2x5x{kind}"
    line = f"""%r0 = "chlo.broadcast_{name}"(%a, %b) {{broadcast_dimensions = array<i64: 1>{direction}}}
        : (tensor<2x5x{kind}>, tensor<5x{kind}>) -> tensor<{result}>"""
    text = main([f"2x5x{kind}", f"5x{kind}"], line, [result])
    return TextRow(f"broadcast_{name}", text, x, y, like=lambda x, y: function(x, jnp.stack([y, y])))


ON_FLOATS = {"add": lax.add, "atan2": lax.atan2, "compare": lax.lt, "divide": lax.div, "power": lax.pow}
ON_INTEGERS = {"and": lax.bitwise_and, "remainder": lax.rem, "shift_left": lax.shift_left}
CIRCULAR = "acos acosh asin asinh atanh cosh erf sinh tan".split()
JAX_ROWS = [
    JaxRow(
        "bit_casts_to_the_same_type",
        lambda x: [
            lax.bitcast_convert_type(x > 0, bool),
            lax.bitcast_convert_type(lax.complex(x, -x), np.complex64).imag,
        ],
        np.float32([-1, 2]),
    ),
    *(broadcasting(name, function, X[:2], Y[0]) for name, function in ON_FLOATS.items()),
    *(
        broadcasting(name, function, WHOLE.reshape(2, 5), COUNTS[:5])
        for name, function in ON_INTEGERS.items()
    ),
    TextRow(
        "constant_like",
        chlo("constant_like").replace("(%a)", "(%a) {value = 2.5 : f32}"),
        X,
        like=lambda x: jnp.full_like(x, 2.5),
    ),
    JaxRow(
        "arithmetic", each(lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.rem), X, Y, shapes="n, _"
    ),
    JaxRow("powers_and_angles", each(lax.pow, lax.atan2), X, Y),
    JaxRow(
        "functions",
        each(
            lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.cbrt, lax.tanh, lax.sin, lax.cos
        ),
        X,
        shapes="n, m",
    ),
    JaxRow("more_functions", each(lax.tan, lax.abs, lax.neg, lax.sign, lax.is_finite, lax.erf, lax.erfc), X),
    JaxRow(
        "rounding",
        each(lax.floor, lax.ceil, lax.round, jnp.round),
        np.append(X, np.float32([0.49999997, 8388609, -3.5])),
    ),
    JaxRow("comparisons", each(*ORDERS), X, np.where(noise(4, 5) > 0, X, Y), shapes="n, _"),
    JaxRow("total_order", each(jnp.searchsorted), np.float32([-np.inf, -1, 0, 2, np.nan]), X),
    JaxRow(
        "booleans",
        each(lax.max, lax.min, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, *ORDERS),
        X > 0,
        Y > 0,
    ),
    JaxRow("clamp_and_select", lambda x, y: (lax.clamp(y, x, y + 1), lax.select(x[0, 2] > 0, x, y)), X, Y),
    JaxRow("integer_division", each(lax.div, lax.rem, jnp.floor_divide, jnp.mod), WHOLE, OTHERS, shapes="n"),
    JaxRow("unsigned_division", each(lax.div, lax.rem), WHOLE.astype(np.uint32), OTHERS.astype(np.uint32)),
    JaxRow("division_by_a_constant", lambda x: lax.div(x, 3), WHOLE, Div=1, Where=0),
    JaxRow(
        "shifts", each(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic), WHOLE, COUNTS
    ),
    JaxRow(
        "unsigned_shifts", each(lax.shift_right_arithmetic), WHOLE.astype(np.uint8), COUNTS.astype(np.uint8)
    ),
    JaxRow("bits", each(lax.bitwise_not, lax.population_count, lax.clz, lambda x: (x & 6) | (x ^ 3)), WHOLE),
    JaxRow(
        "floats_to_integers_saturate",
        lambda x: (
            [(x * 1e10).astype(dtype) for dtype in ("int8", "uint8", "int32", "uint32", "bool")]
            + [x.astype(int)]
        ),
        X,
    ),
    JaxRow(
        "int64",
        lambda x: (x * 3 // 7, x.astype(np.float64), (x * 1e10).astype(np.int64)),
        ints(2**40, -5, dtype=np.int64),
    ),
    JaxRow(
        "float16", lambda x: jax.nn.softmax(jnp.tanh(x) @ x.T), noise(3, 4, dtype=np.float16), tolerance=4e-3
    ),
    JaxRow("bitcast", lambda x: lax.bitcast_convert_type(x, np.uint8), noise(3)),
    JaxRow(
        "reduce_precision",
        lambda x: [lax.reduce_precision(x, *bits) for bits in ((8, 7), (5, 10), (4, 3))],
        np.append(X, np.float32([65519, 65520, 1e-5, 1.00390625, 1.01171875, 1e-30, 3.4e38])),
        tolerance=0,
    ),
    JaxRow(
        "random_numbers",
        lambda seed: jax.random.uniform(jax.random.key(seed), (2, 3)),
        np.int32(7),
        tolerance=0,
    ),
    JaxRow("complex", complex_formulas, noise(3, 4), noise(3, 4, seed=1), shapes="n + 1, _", tolerance=1e-4),
    JaxRow("complex_constants", lambda x: (x * np.complex64([1 + 2j, -3j, 0.1])).imag, noise(3)),
    JaxRow(
        "bfloat16_constants",
        lambda x: [x[:n] * jnp.asarray(noise(n).astype(jnp.bfloat16)).astype(x.dtype) for n in (3, 128)],
        noise(128),
        min_opset=13,
    ),
    TextRow(
        "integer_power",
        main(["10xi32"] * 2, "%r0 = stablehlo.power %a, %b : tensor<10xi32>", ["10xi32"]),
        ints(2, -2, 1, -1, -1, 0, 3, 0, 5, 7),
        ints(3, 3, -2, -3, -2, 0, -1, 4, 0, 11),
    ),
    TextRow(
        "logistic_real_and_imag",
        main(
            ["4x5xf32"],
            "\n".join(
                f"%r{i} = stablehlo.{op} %a : tensor<4x5xf32>"
                for i, op in enumerate(["logistic", "real", "imag"])
            ),
            ["4x5xf32"] * 3,
        ),
        X,
    ),
    TextRow(
        "chlo",
        chlo(*CIRCULAR, "atan", "erfc", "square"),
        X,
        like=each(*(getattr(lax, name) for name in [*CIRCULAR, "atan", "erfc", "square"])),
    ),
    TextRow(
        "chlo_special",
        chlo("lgamma", "digamma", "erf_inv", "bessel_i1e"),
        abs(noise(4, 5)) / 4 + 0.01,
        like=each(lax.lgamma, lax.digamma, lax.erf_inv, lax.bessel_i1e),
        tolerance=1e-4,
    ),
    TextRow(
        "chlo_of_two",
        chlo("next_after", "zeta", "polygamma", arity=2),
        np.full((4, 5), 2, np.float32),
        abs(noise(4, 5)) + 1,
        like=each(lax.nextafter, lax.zeta, lax.polygamma),
        tolerance=1e-4,
    ),
    TextRow(
        "chlo_infinities",
        chlo("is_inf", "is_pos_inf", "is_neg_inf", result="4x5xi1"),
        X,
        like=each(jnp.isinf, jnp.isposinf, jnp.isneginf),
    ),
    TextRow(
        "old_custom_calls",
        old_custom_calls(*CIRCULAR),
        X,
        like=each(*(getattr(lax, name) for name in CIRCULAR)),
    ),
]
test_rows = jax_table(JAX_ROWS)
