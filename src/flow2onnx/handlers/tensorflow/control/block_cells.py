"""TensorFlow's fused LSTM and GRU kernels, spelled out. In a loop, the optimizer makes one node of them."""

from collections.abc import Sequence
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.arrays.indices import known
from flow2onnx.handlers.tensorflow.control.list_values import with_length
from flow2onnx.ir import Value
from flow2onnx.translate.registry import tf_op


def _dense(b: Builder, x: Value, h: Value, weights: Value, bias: Value) -> Value:
    return b.op("Gemm", b.concat([x, h], 1), weights, bias)


def _lstm_step(
    b: Builder,
    x: Value,
    c: Value,
    h: Value,
    parameters: Sequence[Value],
    order: str,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Value]:
    weights, *peepholes, bias = parameters
    gates = dict(zip(order, b.ops("Split", 4, _dense(b, x, h, weights, bias), axis=1)))

    def gate(name: str, seen: Value) -> Value:
        total = gates[name] + forget_bias if name == "f" and forget_bias else gates[name]
        return b.op("Sigmoid", total + seen * peepholes["ifo".index(name)] if use_peephole else total)

    i, f, candidate = gate("i", c), gate("f", c), b.op("Tanh", gates["c"])
    c = candidate * i + c * f
    c = b.op("Clip", c, -cell_clip, cell_clip) if cell_clip > 0 else c
    o, squashed = gate("o", c), b.op("Tanh", c)
    return [i, c, f, o, candidate, squashed, squashed * o]


@tf_op("LSTMBlockCell")
def lstm_cell(
    b: Builder,
    x: Value,
    c: Value,
    h: Value,
    *parameters: Value,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Value]:
    return _lstm_step(b, x, c, h, parameters, "icfo", forget_bias, cell_clip, use_peephole)


def _lstm(
    order: str,
    b: Builder,
    count: Value,
    x: Value,
    c: Value,
    h: Value,
    *parameters: Value,
    forget_bias: float = 0.0,
    cell_clip: float,
    use_peephole: bool,
) -> list[Value]:
    def step(index: Value, c: Value, h: Value) -> list[Value | None]:
        values = _lstm_step(
            b, b.gather(x, index), c, h, parameters, order, forget_bias, cell_clip, use_peephole
        )
        return [None, values[1], values[-1], *values]

    count = b.reshape(count, [])
    # Stacks that are to be filled up need their dims, which they lack after no step at all.
    is_whole = known(count) == x.shape[0]
    stacks = b.loop(step, [c, h], count=count if is_whole else b.op("Max", count, 1))[2:]
    if is_whole:
        return [b.assume(stack, [*x.shape[:2], h.shape[1]]) for stack in stacks]
    stacks = [b.assume(stack, [None, x.shape[1], h.shape[1]]) for stack in stacks]
    return [with_length(b, b.slice(stack, [0], [count]), b.dim(x, 0)) for stack in stacks]


tf_op("BlockLSTM")(partial(_lstm, "icfo"))
tf_op("BlockLSTMV2")(partial(_lstm, "ifco"))


@tf_op("GRUBlockCell")
def gru_cell(
    b: Builder, x: Value, h: Value, gate_weights: Value, weights: Value, gate_bias: Value, bias: Value
) -> list[Value]:
    reset, update = (
        b.op("Sigmoid", z) for z in b.ops("Split", 2, _dense(b, x, h, gate_weights, gate_bias), axis=1)
    )
    candidate = b.op("Tanh", _dense(b, x, h * reset, weights, bias))
    return [reset, update, candidate, update * (h - candidate) + candidate]
