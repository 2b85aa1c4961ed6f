"""Mathematical ops that we refuse, each with its reason and the way out."""

import functools
from typing import Any, NoReturn

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.translate.registry import tf_op

_REASONS = {
    "Eig MatrixLogarithm MatrixSquareRoot": (
        "it needs the eigenvalues of a general matrix, which ONNX has no op for;"
        " for a symmetric matrix, write it with tf.linalg.eigh"
    ),
    "RandomGamma RandomPoisson RandomPoissonV2 StatefulRandomBinomial StatelessRandomBinomial"
    " StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomPoisson": (
        "ONNX cannot draw from this distribution; draw outside the model, and pass the numbers as an input"
    ),
}


def _refuse(reason: str, b: Builder, *inputs: Any, **attrs: Any) -> NoReturn:
    raise UnsupportedError(reason)


for _ops, _reason in _REASONS.items():
    tf_op(*_ops.split())(functools.partial(_refuse, _reason))
