"""Polynomials in the graph, and fitting them to a function."""

from collections.abc import Callable, Sequence

import numpy as np

from flow2onnx.ir import Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    first, *middle, last = coefficients
    result = x * last
    for coefficient in reversed(middle):
        result = (result + coefficient) * x
    return result + first if first else result


def fitted(function: Callable[[float], float], degree: int) -> list[float]:
    """The coefficients of a polynomial that is close to `function` from -1 to 1."""
    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(function), degree)
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(series)]
