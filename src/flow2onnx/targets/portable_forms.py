"""Of two forms that cost onnxruntime the same, the one that other runtimes get right. For every file."""

import math

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, sole

portable_forms = Rules()

USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


@portable_forms.rule(*USUAL_ACTIVATIONS)
def default_activations(b: Builder, node: Node) -> list[Value] | None:
    """LSTM(activations=[the usual ones])  ->  LSTM(), as OpenCV rejects the list for two directions"""
    usual = USUAL_ACTIVATIONS[node.op]
    if node.attrs.get("activations") not in (usual, usual * 2):
        return None
    return b.ops(node.op, len(node.outputs), *node.inputs, **node.attrs_with(activations=None))


@portable_forms.rule("Resize")
def stated_mode(b: Builder, node: Node) -> Value | None:
    """Resize(x)  ->  Resize(x, mode="nearest"), as OpenCV knows no default"""
    return None if "mode" in node.attrs else b.op("Resize", *node.inputs, **node.attrs_with(mode="nearest"))


@portable_forms.rule("HardSigmoid")
def gate_unlike_hard_swish(b: Builder, node: Node) -> Value | None:
    """x * HardSigmoid(y, alpha=1/6)  ->  x * HardSigmoid(y / 2, alpha=1/3)

    OpenCV takes the first for HardSwish(x), whatever y is. Halving is exact, and goes into a Conv's weights.
    """
    y, is_like = node[0], math.isclose(node.attrs.get("alpha", 0.2), 1 / 6, rel_tol=1e-3)
    if not is_like or not any(each.op == "Mul" and y not in each.inputs for each in node.output.consumers):
        return None
    if (conv := sole(y, "Conv")) and constant_parameters(conv):
        halved = b.op("Conv", conv[0], *(value.array() / 2 for value in conv.operands[1:]), **conv.attrs)
    else:
        halved = y * 0.5
    return b.op("HardSigmoid", halved, **node.attrs_with(alpha=2 * node.attrs["alpha"]))
