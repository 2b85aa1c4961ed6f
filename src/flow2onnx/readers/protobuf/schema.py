"""The part of TensorFlow's protobuf schema that we read and write.

The messages are built at run time in a pool of their own, so they suit any protobuf runtime and cannot
collide with TensorFlow's. A map is declared as a list of entries, which is the same on the wire and in
text, and keeps the order of the file.
"""

import threading
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes are made at run time, so a type checker cannot know their fields

_PACKAGE = "flow2onnx.tensorflow"
_BUILDING = threading.Lock()

# TensorFlow's element types. The position of a name is its number. TensorFlow 1 also has a type for a
# reference to a variable of each, whose number is higher by REFERENCE.
DATA_TYPES = """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32
    BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64""".split()
# These come next in TensorFlow's numbering. We know only their names, to say them when we refuse one.
NARROW_DATA_TYPES = """FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ
    INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN""".split()
DATA_TYPES += NARROW_DATA_TYPES
REFERENCE = 100
# The kinds of value other than a plain tensor that a function may take or give, in the order of their
# numbers.
TYPE_SPEC_CLASSES = """UNKNOWN SPARSE_TENSOR_SPEC INDEXED_SLICES_SPEC RAGGED_TENSOR_SPEC TENSOR_ARRAY_SPEC
    DATA_DATASET_SPEC DATA_ITERATOR_SPEC OPTIONAL_SPEC PER_REPLICA_SPEC VARIABLE_SPEC ROW_PARTITION_SPEC
    RESERVED REGISTERED_TYPE_SPEC EXTENSION_TYPE_SPEC""".split()

# The fields that we need of each message, each as `name:number:type`. The type `*T` is a list of T, and `{T}`
# is a map from strings to T. `|T` makes the field a member of the message's oneof, which is called `kind`.
MESSAGES = {
    "Dim": "size:1:int64",
    "TensorShapeProto": "dim:2:*Dim unknown_rank:3:bool",
    "TensorProto": """dtype:1:DataType tensor_shape:2:TensorShapeProto tensor_content:4:bytes
        float_val:5:*float double_val:6:*double int_val:7:*int32 string_val:8:*bytes scomplex_val:9:*float
        int64_val:10:*int64 bool_val:11:*bool dcomplex_val:12:*double half_val:13:*int32
        uint32_val:16:*uint32 uint64_val:17:*uint64 float8_val:18:bytes""",
    "ListValue": """s:2:*bytes i:3:*int64 f:4:*float b:5:*bool type:6:*DataType shape:7:*TensorShapeProto
        tensor:8:*TensorProto func:9:*NameAttrList""",
    "AttrValue": """list:1:|ListValue s:2:|bytes i:3:|int64 f:4:|float b:5:|bool type:6:|DataType
        shape:7:|TensorShapeProto tensor:8:|TensorProto placeholder:9:|string func:10:|NameAttrList""",
    "NameAttrList": "name:1:string",
    "NodeDef": "name:1:string op:2:string input:3:*string attr:5:{AttrValue}",
    "ArgDef": """name:1:string type:3:DataType type_attr:4:string number_attr:5:string
        type_list_attr:6:string""",
    "AttrDef": "name:1:string type:2:string default_value:3:AttrValue",
    "OpDef": """name:1:string input_arg:2:*ArgDef output_arg:3:*ArgDef attr:4:*AttrDef is_stateful:17:bool
        control_output:20:*string""",
    "OpList": "op:1:*OpDef",
    "FunctionDef": "signature:1:OpDef node_def:3:*NodeDef ret:4:{string} control_ret:6:{string}",
    "FunctionDefLibrary": "function:1:*FunctionDef",
    "VersionDef": "producer:1:int32",
    "GraphDef": "node:1:*NodeDef library:2:FunctionDefLibrary versions:4:VersionDef",
    # SavedModels and the .meta files of checkpoints
    "CooSparse": "values_tensor_name:1:string indices_tensor_name:2:string dense_shape_tensor_name:3:string",
    "CompositeTensor": "type_spec:1:TypeSpecProto components:2:*TensorInfo",
    "TensorInfo": """name:1:|string coo_sparse:4:|CooSparse composite_tensor:5:|CompositeTensor
        dtype:2:DataType tensor_shape:3:TensorShapeProto""",
    "SignatureDef": "inputs:1:{TensorInfo} outputs:2:{TensorInfo}",
    "AssetFileDef": "tensor_info:1:TensorInfo filename:2:string",
    "SaverDef": "restore_op_name:3:string",
    "NodeList": "value:1:*string",
    "Any": "type_url:1:string value:2:bytes",
    "AnyList": "value:1:*Any",
    "CollectionDef": "node_list:1:NodeList any_list:5:AnyList",
    "MetaInfoDef": "stripped_op_list:2:OpList tags:4:*string",
    "MetaGraphDef": """meta_info_def:1:MetaInfoDef graph_def:2:GraphDef saver_def:3:SaverDef
        collection_def:4:{CollectionDef} signature_def:5:{SignatureDef} asset_file_def:6:*AssetFileDef
        object_graph_def:7:SavedObjectGraph""",
    "SavedModel": "meta_graphs:2:*MetaGraphDef",
    # Examples, which verification writes. A SequenceExample without lists is an Example.
    "BytesList": "value:1:*bytes",
    "FloatList": "value:1:*float",
    "Int64List": "value:1:*int64",
    "Feature": "bytes_list:1:|BytesList float_list:2:|FloatList int64_list:3:|Int64List",
    "Features": "feature:1:{Feature}",
    "FeatureList": "feature:1:*Feature",
    "FeatureLists": "feature_list:1:{FeatureList}",
    "SequenceExample": "context:1:Features feature_lists:2:FeatureLists",
    # The options of a session
    "OptimizerOptions": "opt_level:3:int32 do_function_inlining:4:bool",
    "RewriterConfig": "disable_meta_optimizer:19:bool",
    "GraphOptions": "optimizer_options:3:OptimizerOptions rewrite_options:10:RewriterConfig",
    "ConfigProto": "allow_soft_placement:7:bool graph_options:10:GraphOptions",
    # The Python objects of a SavedModel
    "ObjectReference": "node_id:1:int32 local_name:2:string",
    "SavedFunction": "concrete_functions:1:*string",
    "SavedResource": "",
    "SavedAsset": "asset_file_def_index:1:int32",
    "SavedVariable": "",
    "SavedConstant": "operation:1:string",
    "SavedObject": """children:1:*ObjectReference asset:5:|SavedAsset function:6:|SavedFunction
        variable:7:|SavedVariable constant:9:|SavedConstant resource:10:|SavedResource""",
    "SavedConcreteFunction": """bound_inputs:2:*int32 canonicalized_input_signature:3:StructuredValue
        output_signature:4:StructuredValue""",
    "SavedObjectGraph": "nodes:1:*SavedObject concrete_functions:2:{SavedConcreteFunction}",
    "TensorSpecProto": "name:1:string shape:2:TensorShapeProto dtype:3:DataType",
    "TupleValue": "values:1:*StructuredValue",
    "PairValue": "key:1:string value:2:StructuredValue",
    "NamedTupleValue": "values:2:*PairValue",
    "DictValue": "fields:1:{StructuredValue}",
    "TypeSpecProto": "type_spec_class:1:TypeSpecClass type_state:2:StructuredValue",
    "StructuredValue": """int64_value:12:sint64 tensor_shape_value:31:TensorShapeProto
        tensor_dtype_value:32:DataType tensor_spec_value:33:|TensorSpecProto
        type_spec_value:34:|TypeSpecProto list_value:51:|TupleValue
        tuple_value:52:|TupleValue dict_value:53:|DictValue named_tuple_value:54:|NamedTupleValue""",
    "SerializedTensor": "checkpoint_key:3:string",
    "TrackableObject": "attributes:2:*SerializedTensor",
    "TrackableObjectGraph": "nodes:1:*TrackableObject",
    # Attributes of the Xla ops
    "ConvolutionDimensionNumbers": """kernel_input_feature_dimension:3:int64
        kernel_output_feature_dimension:4:int64 kernel_spatial_dimensions:6:*int64
        input_batch_dimension:7:int64 input_feature_dimension:8:int64 output_batch_dimension:9:int64
        output_feature_dimension:10:int64 input_spatial_dimensions:11:*int64
        output_spatial_dimensions:12:*int64""",
    "DotDimensionNumbers": """lhs_contracting_dimensions:1:*int64 rhs_contracting_dimensions:2:*int64
        lhs_batch_dimensions:3:*int64 rhs_batch_dimensions:4:*int64""",
    "GatherDimensionNumbers": """offset_dims:1:*int64 collapsed_slice_dims:2:*int64 start_index_map:3:*int64
        index_vector_dim:4:int64 operand_batching_dims:5:*int64 start_indices_batching_dims:6:*int64""",
    "ScatterDimensionNumbers": """update_window_dims:1:*int64 inserted_window_dims:2:*int64
        scatter_dims_to_operand_dims:3:*int64 index_vector_dim:4:int64 input_batching_dims:5:*int64
        scatter_indices_batching_dims:6:*int64""",
    # The index of a checkpoint
    "BundleHeaderProto": "num_shards:1:int32 endianness:2:int32",
    "Extent": "start:1:int64 length:2:|int64",
    "TensorSliceProto": "extent:1:*Extent",
    "BundleEntryProto": """dtype:1:DataType shape:2:TensorShapeProto shard_id:3:int32 offset:4:int64
        size:5:int64 crc32c:6:fixed32 slices:7:*TensorSliceProto""",
    # A checkpoint of the first format, which is one file
    "SavedSliceMeta": "name:1:string shape:2:TensorShapeProto type:3:DataType slice:4:*TensorSliceProto",
    "SavedTensorSliceMeta": "tensor:1:*SavedSliceMeta",
    "SavedSlice": "data:3:TensorProto",
    "SavedTensorSlices": "meta:1:SavedTensorSliceMeta data:2:SavedSlice",
}
# For each of these messages, the type of a field that is large and seldom needed. Such a field is *deferred*:
# declared as bytes, which is the same on the wire, and parsed on use.
_DEFERRED = {"FunctionDef": "NodeDef", "MetaGraphDef": "SavedObjectGraph"}


def declare_message(file: descriptor_pb2.FileDescriptorProto, name: str, fields: str) -> None:
    """Add the message `name` to a schema. `fields` is written as the entries of `MESSAGES` are.

    For example, "name:1:string input:3:*string" declares a string and a list of strings. For a map, a further
    message is declared for its entries.
    """
    message = file.message_type.add(name=name)
    for declaration in fields.split():
        field_name, number, kind = declaration.split(":")
        field = message.field.add(name=field_name, number=int(number))
        field.label = field.LABEL_REPEATED if kind[0] in "*{" else field.LABEL_OPTIONAL
        if kind[0] == "|":
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="kind")
        target = kind.strip("*|{}")
        if kind[0] == "{":
            declare_message(file, f"{name}_{field_name}", f"key:1:string value:2:{target}")
            target = f"{name}_{field_name}"
        if target.islower():  # one of protobuf's own types, such as int64
            field.type = getattr(field, f"TYPE_{target.upper()}")
        else:
            is_enum = any(enum.name == target for enum in file.enum_type)
            field.type = field.TYPE_ENUM if is_enum else field.TYPE_MESSAGE
            field.type_name = f".{file.package}.{target}"


@cache
def _pool(deferred: bool) -> descriptor_pool.DescriptorPool:
    """Build the whole schema, with the fields of `_DEFERRED` either as bytes or as messages."""
    file = descriptor_pb2.FileDescriptorProto(name="tensorflow.proto", package=_PACKAGE, syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(DATA_TYPES):
        data_type.value.add(name=f"DT_{name}", number=number)
        data_type.value.add(name=f"DT_{name}_REF", number=number + REFERENCE)
    spec_class = file.enum_type.add(name="TypeSpecClass")
    for number, name in enumerate(TYPE_SPEC_CLASSES):
        spec_class.value.add(name=name, number=number)
    for name, fields in MESSAGES.items():
        if deferred and name in _DEFERRED:
            fields = fields.replace(_DEFERRED[name], "bytes")
        declare_message(file, name, fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def new(name: str, deferred: bool = False) -> Message:
    """Return an empty message of one of the types in `MESSAGES`.

    With `deferred`, the nodes of functions and a SavedModel's graph of objects stay bytes when it is parsed,
    since most of them are never needed. Messages with and without `deferred` cannot be put into each other.
    """
    with _BUILDING:  # Two threads would otherwise each build a pool, whose messages do not mix.
        kind = _message_class(name, deferred)
    return kind()


@cache
def _message_class(name: str, deferred: bool) -> Any:
    return message_factory.GetMessageClass(_pool(deferred).FindMessageTypeByName(f"{_PACKAGE}.{name}"))


def entries(field: Message) -> dict[str, Message]:
    """Return a map field as a dict. Our schema declares a map as a list of keys and values."""
    return {entry.key: entry.value for entry in field}
