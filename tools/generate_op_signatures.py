"""Write the table of op signatures from the op registry of the installed TensorFlow."""

from flow2onnx.readers.protobuf import schema
from flow2onnx.readers.signatures import TABLE


def registry() -> schema.Message:
    """The OpList, with only the fields that our schema has."""
    from tensorflow.python.client import pywrap_tf_session as c_api

    op_list = schema.new("OpList").FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
    op_list.DiscardUnknownFields()
    op_list.op.sort(key=lambda op: op.name)
    return op_list


def main() -> None:
    op_list = registry()
    TABLE.write_bytes(op_list.SerializeToString())
    print(f"wrote {len(op_list.op)} ops to {TABLE}")


if __name__ == "__main__":
    main()
