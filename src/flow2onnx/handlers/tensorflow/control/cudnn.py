"""The recurrent layers of a model that was exported on a GPU.

Their parameters are one vector: the matrices of every layer and direction, and then the biases of each.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT32
from flow2onnx.translate.registry import tf_op


class _Mode(NamedTuple):
    op: str
    gates: list[int]  # where cuDNN has each of ONNX's gates
    activation: str | None = None


_MODES = {
    "lstm": _Mode("LSTM", [0, 3, 1, 2]),
    "gru": _Mode("GRU", [1, 0, 2]),
    "rnn_tanh": _Mode("RNN", [0], "Tanh"),
    "rnn_relu": _Mode("RNN", [0], "Relu"),
}


@tf_op("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def pack_parameters(
    b: Builder, layers: Value, units: Value, size: Value, weights: list[Value], biases: list[Value], **_: Any
) -> Value:
    return b.concat([b.reshape(part, [-1]) for part in (*weights, *biases)], 0)


@tf_op("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def recurrent_layers(
    b: Builder,
    x: Value,
    h: Value,
    c: Value,
    parameters: Value,
    lengths: Value | None = None,
    *,
    rnn_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
    seed: int,
    seed2: int,
    time_major: bool = True,
) -> list[Value]:
    if rnn_mode not in _MODES:
        raise ModelError(f"there is no rnn_mode {rnn_mode!r}")
    mode, directions = _MODES[rnn_mode], 1 + (direction == "bidirectional")

    def turned(value: Value) -> Value:
        return value if time_major else b.transpose(value, [1, 0, 2])

    x, states = turned(x), [turned(state) for state in ((h, c) if mode.op == "LSTM" else (h,))]
    (count, _, units), size = states[0].shape, x.shape[2]
    if not isinstance(count, int) or not isinstance(units, int) or not isinstance(size, int):
        raise UnsupportedError(
            "its numbers of layers, units and features must be static; fix them in --inputs"
        )
    if dropout and is_training and count > directions:
        raise UnsupportedError("it drops out between its layers; export the model in inference mode")

    finals = []
    sizes = [size] + [units * directions] * (count // directions - 1)
    for layer, weights in enumerate(_weights(b, parameters, mode, directions, sizes, units)):
        initial = [b.slice(state, [layer * directions], [(layer + 1) * directions], [0]) for state in states]
        y, *final = b.ops(
            mode.op,
            1 + len(states),
            x,
            *weights,
            lengths and b.cast(lengths, INT32),
            *initial,
            hidden_size=units,
            direction="bidirectional" if directions == 2 else None,
            activations=mode.activation and [mode.activation] * directions,
            linear_before_reset=1 if mode.op == "GRU" else None,
        )
        finals.append(final)
        if directions == 1:
            x = b.squeeze(y, [1])
        else:
            x = b.reshape(b.transpose(y, [0, 2, 1, 3]), [0, 0, 2 * units], zero_copies=True)
    return [turned(x), *(turned(b.concat(parts, 0)) for parts in zip(*finals))]


def _weights(
    b: Builder, parameters: Value, mode: _Mode, directions: int, sizes: list[int], units: int
) -> Iterator[list[Value]]:
    """W, R and B of each layer."""
    rows = len(mode.gates) * units
    ends = np.cumsum(
        [directions * rows * (size + units) for size in sizes] + [directions * rows * 2] * len(sizes)
    )
    if parameters.static_shape not in (None, (ends[-1],)):
        raise ModelError(f"it has {parameters.shape[0]} parameters, and its sizes call for {ends[-1]}")
    blocks = [
        b.reshape(b.slice(parameters, [start], [end]), [directions, -1])
        for start, end in zip([0, *ends], ends)
    ]

    def reordered(x: Value, *shape: int) -> Value:
        return b.gather(b.reshape(x, [directions, *shape]), mode.gates, len(shape) - 1)

    for size, matrices, biases in zip(sizes, blocks, blocks[len(sizes) :]):
        halves = b.ops("Split", 2, matrices, axis=1, split=[rows * size, rows * units])
        w, r = (b.reshape(reordered(half, len(mode.gates), -1), [directions, rows, -1]) for half in halves)
        yield [w, r, b.reshape(reordered(biases, 2, len(mode.gates), units), [directions, -1])]
