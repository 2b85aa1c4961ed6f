"""The fields of ONNX's protobuf that coverage needs, since importing `onnx` takes a second.

Protobuf keeps the fields that are not declared here, and writes them back as they were.
"""

from typing import TYPE_CHECKING

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from flow2onnx.readers.protobuf.schema import declare_message

__all__ = ["GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]

MESSAGES = {
    "ModelProto": "graph:7:GraphProto",
    "GraphProto": """node:1:*NodeProto initializer:5:*TensorProto input:11:*ValueInfoProto
        output:12:*ValueInfoProto""",
    "NodeProto": """input:1:*string output:2:*string name:3:string op_type:4:string
        attribute:5:*AttributeProto domain:7:string""",
    "AttributeProto": "name:1:string i:3:int64 t:5:TensorProto g:6:GraphProto type:20:int32",
    "TensorProto": "dims:1:*int64 data_type:2:int32 name:8:string raw_data:9:bytes external_data:13:*bytes",
    "ValueInfoProto": "name:1:string type:2:TypeProto",
    "TypeProto": "tensor_type:1:TensorType",
    "TensorType": "elem_type:1:int32 shape:2:TensorShapeProto",
    "TensorShapeProto": "dim:1:*Dimension",
    "Dimension": "",
}

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _file = descriptor_pb2.FileDescriptorProto(name="onnx.proto", package="flow2onnx.onnx", syntax="proto2")
    for _name, _fields in MESSAGES.items():
        declare_message(_file, _name, _fields)
    _pool = descriptor_pool.DescriptorPool()
    _pool.Add(_file)
    GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto = (
        message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{_file.package}.{name}"))
        for name in __all__
    )
