"""What a runtime supports, as `tools/probe_targets.py` measured it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from flow2onnx.builder.schemas import ML_DOMAIN, Schema
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import FLOAT32, STRING, UNKNOWN, DType
from flow2onnx.ir.graph import Origin
from flow2onnx.targets.obstacles import NOT_BY_SHAPES
from flow2onnx.targets.target import Gap
from flow2onnx.targets.traits import element_type, traits_of

TABLES = Path(__file__).with_name("tables")
FAILS, WRONG = "fails", "wrong"


class Row(TypedDict):
    types: str  # the element types that the op runs on
    gaps: dict[str, str]  # traits, joined by commas, with which it FAILS or is WRONG. "" is the op itself


@dataclass(frozen=True)
class SupportTable:
    path: Path

    @cached_property
    def runtime(self) -> str:
        """With the version that was probed."""
        return str(json.loads(self.path.read_bytes())["runtime"])

    @cached_property
    def rows(self) -> dict[str, Row]:
        return dict(json.loads(self.path.read_bytes())["ops"])

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        return self.allows(schema.op, dtype)

    def allows(self, op: str, dtype: DType | None = None, traits: Iterable[str] = ()) -> bool:
        row = self.rows.get(op)
        if row is None or any(_traits(text) <= set(traits) for text in row["gaps"]):
            return False
        return dtype is None or type_name(dtype) in row["types"].split()

    def gaps(self, node: Node) -> list[Gap]:
        if is_custom(node) or (node.op == "Identity" and not node.domain):
            return []
        row = self.rows.get(node.op)
        if row is None:
            return [Gap(f"{self.runtime} is not known to run ONNX's {node.op}")]
        traits, found = traits_of(node) if row["gaps"] else frozenset(), []
        for text, outcome in row["gaps"].items():
            if _traits(text) <= traits:
                verb = "cannot run" if outcome == FAILS else "gives wrong results for"
                form = f" with {text}" if text else ""
                found.append(Gap(f"{self.runtime} {verb} ONNX's {node.op}{form}", traits=_traits(text)))
        dtype = element_type(node)
        if (
            "" in row["gaps"]
            or node.subgraphs
            or dtype is UNKNOWN
            or type_name(dtype) in row["types"].split()
        ):
            return found
        reason = f"{self.runtime} cannot run ONNX's {node.op} on {type_name(dtype)}"
        return [*found, Gap(reason, is_of_type=True)]

    def boundary_gaps(self, model: Model) -> Iterator[tuple[Origin, Gap]]:
        """The inputs and outputs that cannot cross into or out of the runtime."""
        ends = [(Origin(value.name, "input"), value) for value in model.graph.inputs]
        ends += [(Origin(name, "output"), y) for name, y in zip(model.output_names, model.graph.outputs)]
        for origin, value in ends:
            is_input = origin.op == "input"
            if is_input and value.known_shape is None and not value.type_proto:
                reason = f"{self.runtime} needs the rank of each input"
                yield origin, Gap(reason, f"give its shape, as in --inputs '{origin.name}[-1,-1,3]'")
            elif value.dtype is not UNKNOWN and not self._can_cross(value.dtype, is_input):
                way_out = f"{NOT_BY_SHAPES}: cut the model at a tensor of another type with --{origin.op}s"
                yield origin, Gap(f"{self.runtime} has no tensors of type {type_name(value.dtype)}", way_out)

    def _can_cross(self, dtype: DType, is_input: bool) -> bool:
        if is_input or dtype == STRING:
            return self.allows("Cast", dtype)
        return self.allows("Cast", FLOAT32, [f"to={dtype}"])


def support_table(name: str) -> SupportTable:
    return SupportTable(TABLES / f"{name}.json")


def is_custom(node: Node) -> bool:
    """Whether the user asked to keep this op, for a kernel of their own."""
    return node.domain not in ("", "ai.onnx", ML_DOMAIN, "ai.onnx.contrib")


def type_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def _traits(text: str) -> frozenset[str]:
    return frozenset(filter(None, text.split(", ")))
