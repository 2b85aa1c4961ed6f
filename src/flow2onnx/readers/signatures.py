"""What TensorFlow's op registry says of each op, from a table that tools/generate_op_signatures.py writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.errors import ModelError
from flow2onnx.readers.graphdef import schema
from flow2onnx.readers.graphdef.schema import Message
from flow2onnx.readers.graphdef.values import decode_attribute, decode_dtype

TABLE = Path(__file__).with_name("signatures.json")
_MAX_LIST_LENGTH = 2**20


@dataclass(frozen=True, slots=True)
class Argument:
    """An input or an output of an op. One with `number_attr` or `type_list_attr` is a list of tensors."""

    name: str
    dtype: np.dtype[Any] | None = None
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""


@dataclass(frozen=True, slots=True)
class OpSignature:
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defaults: Mapping[str, Any]
    stateful: bool
    attributes: Mapping[str, str]  # the type of each, as TensorFlow writes it: "int", "list(shape)"

    def count(self, argument: Argument, attrs: Mapping[str, Any]) -> int:
        """How many tensors `argument` stands for in a node with these attributes."""
        if argument.type_list_attr:
            return len(self._get(attrs, argument.type_list_attr, list))
        count: int = self._get(attrs, argument.number_attr, int) if argument.number_attr else 1
        if not 0 <= count <= _MAX_LIST_LENGTH:
            raise ModelError(f"a node claims a list of {count} tensors: the model is damaged")
        return count

    def output_dtypes(self, attrs: Mapping[str, Any]) -> list[np.dtype[Any]]:
        """The dtype of each output of a node with these attributes, counted straight through."""
        dtypes = []
        for argument in self.outputs:
            if argument.type_list_attr:
                dtypes += self._get(attrs, argument.type_list_attr, list)
            else:
                dtype = (
                    self._get(attrs, argument.type_attr, np.dtype) if argument.type_attr else argument.dtype
                )
                dtypes += [dtype] * self.count(argument, attrs)
        return dtypes

    def _get(self, attrs: Mapping[str, Any], name: str, kind: type) -> Any:
        value = attrs.get(name, self.defaults.get(name))
        if not isinstance(value, kind):
            raise ModelError(f"a node lacks its attribute {name!r}: the model is damaged, so export it again")
        return value


def decode_signature(op_def: Message) -> OpSignature:
    """The signature of an `OpDef`, such as that of a function or of a custom op."""
    return _from_row(table_row(op_def))


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(TABLE.read_bytes())
    return table


def signature_of(op: str) -> OpSignature | None:
    """The signature of one of TensorFlow's own ops, or None for any other."""
    return _known_signature(op) if op in _table() else None


@cache
def _known_signature(op: str) -> OpSignature:
    return _from_row(_table()[op])


def table_row(op_def: Message) -> list[Any]:
    """An `OpDef` as JSON: inputs, outputs, attributes and whether it has state."""

    def arguments(definitions: Message) -> list[list[Any]]:
        rows = [[a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr] for a in definitions]
        for row in rows:
            while len(row) > 2 and not row[-1]:
                row.pop()
        return rows

    def attribute(definition: Message) -> list[str]:
        default = [definition.default_value.SerializeToString().hex()] * definition.HasField("default_value")
        return [definition.name, definition.type, *default]

    attributes = [attribute(definition) for definition in op_def.attr]
    return [arguments(op_def.input_arg), arguments(op_def.output_arg), attributes, int(op_def.is_stateful)]


def _from_row(row: Sequence[Any]) -> OpSignature:
    inputs, outputs, attributes, stateful = row

    def arguments(rows: Sequence[Any]) -> tuple[Argument, ...]:
        return tuple(Argument(name, decode_dtype(n) if n else None, *attrs) for name, n, *attrs in rows)

    defaults = {}
    for name, _, *default in attributes:
        if default:
            value = schema.new("AttrValue").FromString(bytes.fromhex(default[0]))
            if value.WhichOneof("kind") != "type" or value.type:  # DT_INVALID stands for "not given"
                defaults[name] = decode_attribute(value)
    types = {name: kind for name, kind, *_ in attributes}
    return OpSignature(arguments(inputs), arguments(outputs), defaults, bool(stateful), types)
