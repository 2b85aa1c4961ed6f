"""Which element types onnxruntime's CPU provider runs each op on, from a generated table."""

import json
from functools import cache
from pathlib import Path

from flow2onnx.builder.schemas import Schema
from flow2onnx.ir.dtypes import DType, schema_name


def supports(schema: Schema, dtype: DType | None) -> bool:
    return dtype is None or can_run(schema, (schema.inputs or schema.outputs)[0], dtype)


def can_run(schema: Schema, variable: str, dtype: DType) -> bool:
    """Whether the op has a kernel for `dtype` in the place of this type variable."""
    name, types = schema_name(dtype), _kernel_types(schema.domain, schema.op, schema.since).get(variable, ())
    # onnxruntime runs float16 on a float kernel by itself.
    return name in types or (name == "float16" and "float" in types and name in schema.allowed[variable])


@cache
def _kernel_types(domain: str, op: str, since: int) -> dict[str, frozenset[str]]:
    types = json.loads(_table()[f"{domain}:{op}"])[str(since)]
    return {variable: frozenset(names.split()) for variable, names in types.items()}


@cache
def _table() -> dict[str, str]:
    table: dict[str, str] = json.loads(Path(__file__).with_name("kernels.json").read_bytes())
    return table
