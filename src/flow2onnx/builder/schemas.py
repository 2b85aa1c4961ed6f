"""The inputs, outputs and attributes that each ONNX op has at each opset.

`onnx.defs` has the same facts, but importing `onnx` takes longer than a small conversion. So they are read
from `schemas.json`, which `python -m tools.generate.onnx_schemas` writes.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

ML_DOMAIN = "ai.onnx.ml"
# Ops that exist only inside the converter. Lowering replaces them with standard ones.
PRIVATE_DOMAIN = "flow2onnx"
PRIVATE_OPS = frozenset({"BatchToSpace", "Check", "Erfc", "FusedAttention", "SpaceToBatch"})


class Schema(NamedTuple):
    """One version of an op. Inputs and outputs with the same type variable, such as T, have one type."""

    op: str
    domain: str
    since: int  # the opset that introduced this version
    inputs: list[str]  # the type variable of each; the last one repeats if the op is variadic
    outputs: list[str]  # likewise
    attributes: dict[str, int]  # the type of each attribute, as its code in AttributeProto
    allowed: dict[str, frozenset[str]]  # the element types that ONNX permits, by type variable

    def input_type(self, index: int) -> str:
        """Return the type variable of the input at `index`."""
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_type(self, index: int) -> str:
        """Return the type variable of the output at `index`."""
        return self.outputs[min(index, len(self.outputs) - 1)]


@cache
def _table() -> dict[str, str]:
    """Return the versions of each op by "domain:op". They are JSON text, which is parsed on first use."""
    table: dict[str, str] = json.loads(Path(__file__).with_name("schemas.json").read_bytes())
    return table


def is_op(op: str) -> bool:
    """Tell whether `op` is the name of an op of ONNX's main domain, or of a private op."""
    return f":{op}" in _table() or op in PRIVATE_OPS


@cache
def versions(op: str, domain: str = "") -> tuple[Schema, ...]:
    """Return every version of an op that is in force from opset 11 on, oldest first. A custom op has none."""
    result = []
    for entry in json.loads(_table().get(f"{domain}:{op}", "[]")):
        entry["allowed"] = {name: frozenset(types.split()) for name, types in entry["allowed"].items()}
        result.append(Schema(op, domain, **entry))
    return tuple(result)


@cache
def schema_at(op: str, domain: str, opset: int) -> Schema | None:
    """Return the version of an op that is in force at `opset`, or None if the op does not exist there."""
    for schema in reversed(versions(op, domain)):
        if schema.since <= opset:
            return schema
    return None
