"""What a file declares of a tensor. Runtimes check element types and the shapes of inputs.

They take any other shape as a hint, and exporters leave stale ones. So we trust no more than they check.
"""

import onnx

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import UNKNOWN, DType
from flow2onnx.ir.names import labelled_dim
from flow2onnx.onnx_file.importer.source import element_type, fields, text

_NO_NAMES = ("", "None", "none", "null", "NULL", "unknown", "unk")


class Declarations:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._dims: dict[str, Dim] = {}
        self._count = 0

    def input(self, info: onnx.ValueInfoProto) -> Value:
        """An input of the model."""
        value = self.as_declared(info)
        tensor = info.type.tensor_type
        if (
            value.dtype is not UNKNOWN
            and not info.type.denotation
            and not any(part.denotation for part in tensor.shape.dim)
        ):
            value.type_proto = b""
        value.graph = self.b.graph
        self.b.graph.inputs.append(value)
        return value

    def shapeless_input(self, info: onnx.ValueInfoProto) -> Value:
        """An input of a subgraph whose node we do not follow. It is written as it was declared."""
        value = self.input(info)
        value.known_shape, value.type_proto = None, info.type.SerializeToString()
        return value

    def as_declared(self, info: onnx.ValueInfoProto) -> Value:
        """A value that belongs to nothing, and only holds the declaration."""
        tensor = info.type.tensor_type
        shape = [self._dim(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
        value = self.b.value(declared_dtype(info), shape, text(info.name))
        value.type_proto = info.type.SerializeToString()
        value.extra = fields(info, "doc_string metadata_props").SerializeToString()
        return value

    def _dim(self, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        """Dims of one name are equal, as ONNX says. A placeholder such as "?" or -1 is no name."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        label = text(dim.dim_param)
        if label not in self._dims or label in _NO_NAMES or not any(map(str.isalpha, label)):
            self._count += 1
            self._dims[label] = labelled_dim(label, self._count, is_name=label not in _NO_NAMES)
        return self._dims[label]


def declared_dtype(info: onnx.ValueInfoProto) -> DType:
    return element_type(info.type.tensor_type.elem_type)


def contradicts(declared: Value, value: Value) -> bool:
    """Whether a declared shape cannot be that of `value`."""
    if declared.known_shape is None or value.known_shape is None:
        return False
    return declared.rank != value.rank or any(
        type(a) is int and type(b) is int and a != b for a, b in zip(declared.shape, value.shape)
    )
