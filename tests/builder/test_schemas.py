"""The generated tables say what the installed onnx and onnxruntime do, at every opset that we write."""

import json

from flow2onnx.options import OPSETS
from generate_onnx_schemas import KERNELS, SCHEMAS, tables


def stored(path):
    return {op: json.loads(entry) for op, entry in json.loads(path.read_text()).items()}


def test_the_schemas_are_those_of_onnx():
    def by_version(table):
        return {(op, v["since"]): v for op in table for v in table[op] if v["since"] <= OPSETS[-1]}

    assert by_version(stored(SCHEMAS)) == by_version(tables()[SCHEMAS]), "run tools/generate_onnx_schemas.py"


def test_the_kernels_are_those_of_onnxruntime():
    def by_version(table):
        return {(op, v): types for op in table for v, types in table[op].items() if int(v) <= OPSETS[-1]}

    assert by_version(stored(KERNELS)) == by_version(tables()[KERNELS]), "run tools/generate_onnx_schemas.py"
