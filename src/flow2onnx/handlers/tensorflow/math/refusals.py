"""Mathematical ops that we refuse, each with its reason and the way out."""

from flow2onnx.translate.registry import refuse

refuse(
    "Eig MatrixLogarithm MatrixSquareRoot",
    "it needs the eigenvalues of a general matrix, which ONNX has no op for;"
    " for a symmetric matrix, write it with tf.linalg.eigh",
)
refuse(
    "RandomGamma RandomPoisson RandomPoissonV2 StatefulRandomBinomial StatelessRandomBinomial"
    " StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomPoisson",
    "ONNX cannot draw from this distribution; draw outside the model, and pass the numbers as an input",
)
