"""Write the table of op signatures from the op registry of the installed TensorFlow."""

import json

from flow2onnx.readers.graphdef import schema
from flow2onnx.readers.signatures import TABLE, table_row


def registry_rows() -> dict[str, list[object]]:
    from tensorflow.python.client import pywrap_tf_session as c_api

    registry = schema.new("OpList").FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
    return {op.name: table_row(op) for op in sorted(registry.op, key=lambda op: op.name)}


def main() -> None:
    lines = [f'"{op}":{json.dumps(row, separators=(",", ":"))}' for op, row in registry_rows().items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"wrote {len(lines)} ops to {TABLE}")


if __name__ == "__main__":
    main()
