"""Nodes of opsets before 11, respelled as opset 11 has them.

ONNX's own converter fails on dynamic dims and on float64, and changes how Upsample rounds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from flow2onnx.builder import Builder
from flow2onnx.builder.schemas import schema_at
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.onnx_file.importer.source import text

OLDEST_OPSET = 11
_IDLE_ATTRIBUTES = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


@dataclass
class _Old:
    op: str
    inputs: list[Any]
    attrs: dict[str, Any]
    opset: int

    def to_input(self, b: Builder, name: str, dtype: Any) -> None:
        self.inputs.append(b.const(self.attrs.pop(name), dtype) if name in self.attrs else None)

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"this form of {self.op} of opset {self.opset} cannot be upgraded:"
            f" export the model at opset {OLDEST_OPSET} or higher"
        )


_Upgrade = Callable[[Builder, _Old], None]
_UPGRADES: dict[str, tuple[int, _Upgrade]] = {}


def upgrade(
    b: Builder, proto: onnx.NodeProto, inputs: list[Value | None], opset: int
) -> tuple[onnx.NodeProto, list[Value | None]]:
    given = {a.name: a for a in proto.attribute if a.name not in _IDLE_ATTRIBUTES}
    old = _Old(
        proto.op_type, inputs, {k: onnx.helper.get_attribute_value(a) for k, a in given.items()}, opset
    )
    changed_at, change = _UPGRADES.get(old.op, (0, _refuse))
    try:
        if opset < changed_at:
            change(b, old)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise old.refusal() from error
    schema = schema_at(old.op, "", OLDEST_OPSET)
    if schema is None or not old.attrs.keys() <= schema.attributes.keys():
        raise old.refusal()
    new = onnx.NodeProto()
    new.CopyFrom(proto)
    new.op_type = old.op
    del new.attribute[:]
    for name, value in old.attrs.items():
        kind: Any = schema.attributes[name]
        new.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return new, old.inputs


def _before(opset: int, *ops: str) -> Callable[[_Upgrade], _Upgrade]:
    def register(change: _Upgrade) -> _Upgrade:
        _UPGRADES.update(dict.fromkeys(ops, (opset, change)))
        return change

    return register


@_before(6, "Tile")
def _refuse(b: Builder, old: _Old) -> None:
    raise old.refusal()


def _aligned(b: Builder, old: _Old, axis: int) -> Value:
    """The second input, which starts at `axis` of the first, as NumPy's broadcasting needs it."""
    x, y = old.inputs
    return b.unsqueeze(y, range(y.rank, x.rank - axis % x.rank))


@_before(7, "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
def _broadcasting(b: Builder, old: _Old) -> None:
    if "axis" in old.attrs:
        old.inputs[1] = _aligned(b, old, old.attrs.pop("axis"))


@_before(7, "PRelu")
def _slope_per_channel(b: Builder, old: _Old) -> None:
    if old.inputs[1].rank == 1 and old.inputs[0].rank > 2:
        old.inputs[1] = _aligned(b, old, 1)


@_before(9, "BatchNormalization")
def _batch_normalization(b: Builder, old: _Old) -> None:
    if not old.attrs.pop("spatial", 1) and old.inputs[1].rank > 1:
        raise old.refusal()


@_before(6, "Cast")
def _cast(b: Builder, old: _Old) -> None:
    if isinstance(old.attrs["to"], bytes):
        old.attrs["to"] = onnx.TensorProto.DataType.Value(text(old.attrs["to"]))


@_before(11, "Clip")
def _clip(b: Builder, old: _Old) -> None:
    for name in ("min", "max"):
        old.to_input(b, name, old.inputs[0].dtype)


@_before(4, "Concat")
def _concat(b: Builder, old: _Old) -> None:
    old.attrs.setdefault("axis", 1)


@_before(2, "GlobalLpPool", "LpPool")
def _lp_pool(b: Builder, old: _Old) -> None:
    if (p := old.attrs.get("p", 2)) % 1:
        raise old.refusal()
    old.attrs["p"] = int(p)


@_before(11, "Pad")
def _pad(b: Builder, old: _Old) -> None:
    old.to_input(b, "paddings" if "paddings" in old.attrs else "pads", INT64)
    old.to_input(b, "value", old.inputs[0].dtype)


@_before(5, "Reshape")
def _reshape(b: Builder, old: _Old) -> None:
    old.to_input(b, "shape", INT64)


@_before(11, "Resize", "Upsample")
def _resize(b: Builder, old: _Old) -> None:
    if "height_scale" in old.attrs:
        old.attrs["scales"] = [1, 1, old.attrs.pop("height_scale"), old.attrs.pop("width_scale")]
    old.to_input(b, "scales", FLOAT32)
    x, scales = old.inputs[:2]
    is_nearest = text(old.attrs.get("mode", "nearest")) == "nearest"
    old.attrs |= {
        "mode": "nearest" if is_nearest else "linear",
        "coordinate_transformation_mode": "asymmetric",
    }
    if is_nearest:
        old.attrs["nearest_mode"] = "floor"
        if old.op == "Resize" and not (scales.is_const and (scales.array() >= 1).all()):
            # It rounded up along an axis that shrinks.
            x = b.op("Resize", x, None, b.op("Min", scales, 1), **old.attrs | {"nearest_mode": "ceil"})
            scales = b.op("Max", scales, 1)
    old.op, old.inputs = "Resize", [x, b.const(np.empty(0, FLOAT32)), scales]


@_before(9, "Scan")
def _scan(b: Builder, old: _Old) -> None:
    """It also ran over a batch, on the first axis of every tensor. That becomes a Scan around it."""
    if "scan_input_axes" in old.attrs:  # the inner one, which was made here
        return
    if old.inputs.pop(0) is not None:
        raise old.refusal()
    body, count = old.attrs["body"], old.attrs["num_scan_inputs"]
    inputs = [f"{info.name}/of one" for info in body.input]
    inner = onnx.helper.make_node(
        "Scan",
        inputs,
        [f"{info.name}/result of one" for info in body.output],
        body=body,
        num_scan_inputs=count,
        scan_input_axes=[0] * count,
        scan_input_directions=old.attrs.get("directions", [0] * count),
    )
    declare = lambda name, like: onnx.helper.make_tensor_value_info(
        name, like.type.tensor_type.elem_type, None
    )
    around = onnx.helper.make_graph(
        [inner],
        "batch",
        list(map(declare, inputs, body.input)),
        list(map(declare, inner.output, body.output)),
    )
    old.attrs = {"body": around, "num_scan_inputs": len(inputs)}


@_before(11, "Scatter")
def _scatter(b: Builder, old: _Old) -> None:
    old.op = "ScatterElements"


@_before(10, "Slice")
def _slice(b: Builder, old: _Old) -> None:
    for name in ("starts", "ends", "axes"):
        old.to_input(b, name, INT64)


@_before(10, "TopK")
def _top_k(b: Builder, old: _Old) -> None:
    old.inputs.append(b.const([old.attrs.pop("k")], INT64))
