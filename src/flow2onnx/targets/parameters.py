"""The inputs of a node that are constants in most models, such as the pads of a Pad."""

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value, dims

# The inputs that a runtime may want to be constants, by position. An underscore is any other input.
_PARAMETERS = {
    **dict.fromkeys(["Conv", "ConvTranspose"], "_ weights bias"),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], "_ weights weights weights"),
    **dict.fromkeys([*op_kinds.REDUCTIONS, "Squeeze", "Unsqueeze"], "_ axes"),
    **dict.fromkeys(op_kinds.QUANTIZERS, "_ scale zero_point"),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization", "LayerNormalization"], "_ scale bias"),
    "Clip": "_ bounds bounds",
    "ConstantOfShape": "shape",
    "CumSum": "_ axis",
    "Expand": "_ shape",
    "Loop": "count",
    "NonMaxSuppression": "_ _ count thresholds thresholds",
    "OneHot": "_ depth values",
    "Pad": "_ pads fill",
    "PRelu": "_ slope",
    "Range": "start limit delta",
    "Reshape": "_ shape",
    "Resize": "_ roi scales sizes",
    "Slice": "_ bounds bounds axes steps",
    "Split": "_ sizes",
    "Tile": "_ repeats",
    "TopK": "_ k",
    "Trilu": "_ k",
}


def is_from_sizes(value: Value) -> bool:
    """Whether the shapes of the model's inputs are all that `value` depends on."""
    known = elements(value)
    return known is not None and not any(item is None or dims.is_anonymous(item) for item in known)


def parameters(node: Node) -> list[tuple[str, Value]]:
    """The inputs that are constants in most models, with their names."""
    named = zip(_PARAMETERS.get(node.op, "").split(), node.inputs)
    return [(name, value) for name, value in named if name != "_" and value]
