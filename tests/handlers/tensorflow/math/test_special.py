import numpy as np
import tensorflow as tf

from oracle import AWKWARD, Row, table

special = tf.math.special
REALS = np.float64([*AWKWARD, 1e-9, 2, 3.7, -3, -7.3, 19.9, 20.1, -45.5, 300])
POSITIVE = np.float64([1e-3, 0.5, 1, 2.5, 9, 60, 400])
SHARES = np.float64([0, 1e-30, 1e-4, 0.008, 0.02, 0.3, 0.5, 0.9, 1 - 1e-7, 1])
BESSELS = [special.bessel_i0e, special.bessel_i1e, lambda x: tf.asinh(special.bessel_i0(x / 4))]


def grid(*vectors):
    return [np.ascontiguousarray(axis) for axis in np.meshgrid(*vectors)]


def in_both_widths(name, function, *inputs, tolerance=1e-5):
    return [
        Row(f"{name}_float32", function, *map(np.float32, inputs), tolerance=tolerance),
        Row(f"{name}_float64", function, *inputs, tolerance=1e-11),
    ]


ROWS = [
    *in_both_widths("log_gamma", tf.math.lgamma, REALS),
    *in_both_widths("digamma", lambda x: tf.asinh(tf.math.digamma(x)), REALS),
    Row(
        "zeta",
        lambda x, q: tf.asinh(tf.math.zeta(x, q)),
        *grid([0.5, 1, 1.5, 2, 3], [*POSITIVE, 0, -2, -14.5]),
        tolerance=1e-11,
    ),
    Row(
        "polygamma",
        lambda n, x: tf.asinh(tf.math.polygamma(n, x)),
        *grid([0, 1, 2, 5.0], POSITIVE),
        tolerance=1e-11,
    ),
    Row(
        "incomplete_gamma",
        lambda a, x: [tf.math.igamma(a, x), tf.math.igammac(a, x)],
        *grid([*POSITIVE, 0, -1], [*POSITIVE, 0, -1, np.inf, np.nan]),
        more=[[np.zeros((0, 2))] * 2],
        tolerance=1e-11,
    ),
    Row(
        "incomplete_beta",
        tf.math.betainc,
        *grid([*POSITIVE, 0, -1], [*POSITIVE, 0], [*SHARES, 2]),
        tolerance=1e-10,
    ),
    *in_both_widths("inverse_error", tf.math.erfinv, np.float64([*SHARES[:-2], 1, *-SHARES[:-2], -1])),
    *in_both_widths("normal_quantile", tf.math.ndtri, SHARES),
    *in_both_widths("bessel", lambda x: [function(x) for function in BESSELS], REALS[np.isfinite(REALS)]),
]

test_rows = table(ROWS)
