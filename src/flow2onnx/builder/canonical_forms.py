"""The one form that each op has in memory, whatever the opset. `targets/opsets.py` undoes it.

- Constant `axes` (reductions, Squeeze, Unsqueeze) and `split` are attributes; computed ones are inputs.
- `axis`, `keepdims` and `perm` are always stated, and axes count from 0 where the rank is known.
- Softmax works on one axis, as from opset 13. Reshape has `allowzero`. Resize's unused inputs are None.
- Gelu, GreaterOrEqual and LessOrEqual exist.
"""

from flow2onnx.builder import op_kinds
from flow2onnx.errors import ShapeError
from flow2onnx.ir import Node
from flow2onnx.ir.dtypes import from_onnx_code

# The attribute that later opsets take as input 1.
MOVABLE_ATTRIBUTES = dict.fromkeys([*op_kinds.REDUCTIONS, "Squeeze", "Unsqueeze"], "axes") | {
    "Split": "split"
}
# The opset whose version of an op the form in memory follows, at least.
FORM_OPSETS = {"Gelu": 20, "GreaterOrEqual": 12, "LessOrEqual": 12, "Reshape": 14}
_DEFAULT_AXES: dict[str, int] = {
    **dict.fromkeys(
        ["ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "ScatterElements", "Split"], 0
    ),
    **dict.fromkeys([*op_kinds.SOFTMAXES, "LayerNormalization", "RMSNormalization", "TopK"], -1),
}


def normalize(node: Node, output_count: int) -> None:
    op, attrs = node.op, node.attrs
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    if op in MOVABLE_ATTRIBUTES:
        _state_as_attribute(node, MOVABLE_ATTRIBUTES[op])
    elif op == "Cast" and isinstance(attrs["to"], int):
        attrs["to"] = from_onnx_code(attrs["to"])
    if op in op_kinds.REDUCTIONS or op in ("ArgMax", "ArgMin"):
        attrs["keepdims"] = int(attrs.get("keepdims", 1))
    if op in _DEFAULT_AXES:
        attrs.setdefault("axis", _DEFAULT_AXES[op])

    shape = node.inputs[0].known_shape if node.inputs and node.inputs[0] else None
    if shape is None:
        return
    rank = len(shape)
    if op in _DEFAULT_AXES:
        attrs["axis"] = normalize_axis(attrs["axis"], rank)
    elif op == "Transpose":
        attrs.setdefault("perm", tuple(reversed(range(rank))))
    elif op == "Squeeze" and len(node.inputs) == 1 and node[0].static_shape is not None:
        attrs.setdefault("axes", tuple(axis for axis, dim in enumerate(shape) if dim == 1))
    if op in MOVABLE_ATTRIBUTES and "axes" in attrs:
        rank += len(attrs["axes"]) if op == "Unsqueeze" else 0
        attrs["axes"] = tuple(sorted({normalize_axis(axis, rank) for axis in attrs["axes"]}))
    if op == "Split" and len(node.inputs) == 1 and isinstance(size := shape[attrs["axis"]], int):
        part = -(-size // output_count)
        attrs.setdefault("split", (part,) * (output_count - 1) + (size - part * (output_count - 1),))
        attrs.pop("num_outputs", None)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a tensor of {rank} dims")
    return int(axis % rank)


def _state_as_attribute(node: Node, name: str) -> None:
    """An empty `axes` attribute means no axis. As an input it may mean all of them."""
    given = node.optional(1)
    if given is not None and not given.is_const:
        return
    is_noop = node.attrs.pop("noop_with_empty_axes", 0)
    if given is not None:
        node.inputs.pop()
        if given.graph is None and node.graph is not None:
            given.consumers.remove(node)
        if given.array().size:
            node.attrs[name] = tuple(given.ints())
    if is_noop or (given is not None and node.op == "Unsqueeze"):
        node.attrs.setdefault(name, ())
