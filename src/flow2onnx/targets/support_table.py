"""Support tables: what a runtime runs, op by op, as `python -m tools.probe.targets` measured it.

A table is a JSON file with a row for each op that was probed. This row says that the runtime pads float32 and
int32, that it fails on `mode="wrap"`, and that it is wrong for a fill value that comes from data:

    "Pad": {"types": "float32 int32", "gaps": [
        {"traits": [["ATTRIBUTE", "mode", "wrap"]], "outcome": "fails"},
        {"traits": [["COMPUTED", "fill", "data"]], "outcome": "wrong"}]}

A gap applies to a node that has all of its traits, so a gap without traits applies to every node of the op.
An op that has no row counts as unsupported.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from flow2onnx.builder.schemas import ML_DOMAIN, Schema
from flow2onnx.ir import Model, Node, Value
from flow2onnx.ir.dtypes import FLOAT32, STRING, UNKNOWN, DType
from flow2onnx.ir.graph import Origin
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.limits import Gap, Limit
from flow2onnx.targets.obstacles import NOT_BY_SHAPES
from flow2onnx.targets.traits import Kind, Trait, attribute, describe
from flow2onnx.targets.traits.finding import element_type, traits_of

TABLES = Path(__file__).with_name("tables")
# The two outcomes of a probe that does not pass: an error, or other numbers than onnxruntime's.
FAILS = "fails"
WRONG = "wrong"


class Row(NamedTuple):
    """What the probes of one op showed."""

    types: list[str]  # the element types that the op runs on
    gaps: dict[frozenset[Trait], str]  # each set of traits with which it FAILS or is WRONG


@dataclass(frozen=True)
class SupportTable(Limit):
    """The limit that a table describes. The file is read when it is first needed."""

    path: Path
    is_measured = True

    @cached_property
    def runtime(self) -> str:
        """The runtime's name with the version that was probed, for messages."""
        return str(json.loads(self.path.read_bytes())["runtime"])

    @cached_property
    def rows(self) -> dict[str, Row]:
        """The row of each op that was probed."""
        return {op: _row_from_json(row) for op, row in json.loads(self.path.read_bytes())["ops"].items()}

    def _gap(self, what: str, way_out: str = "", **blame: Any) -> Gap:
        """Return the gap whose reason is the runtime's name, followed by `what`."""
        return Gap(f"{self.runtime} {what}", way_out, what=what, **blame)

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        """Tell whether the plainest form of the op runs on this type."""
        return self.allows(schema.op, dtype, ())

    def allows(self, op: str, dtype: DType | None, traits: Iterable[Trait]) -> bool:
        """Tell whether the op has a row that lists the type, and no gap for these traits."""
        row, present = self.rows.get(op), frozenset(traits)
        if row is None or any(blamed <= present for blamed in row.gaps):
            return False
        return dtype is None or type_name(dtype) in row.types

    def gaps(self, node: Node) -> Iterator[Gap]:
        """Yield each gap of the op's row that applies to `node`, and one if the row lacks its type."""
        if is_custom(node) or (node.op == "Identity" and not node.domain):
            return
        row = self.rows.get(node.op)
        if row is None:
            yield self._gap(f"is not known to run ONNX's {node.op}")
            return
        present = traits_of(node) if row.gaps else frozenset()
        for blamed, outcome in row.gaps.items():
            if blamed <= present:
                verb = "cannot run" if outcome == FAILS else "gives wrong results for"
                form = f" with {describe(blamed)}" if blamed else ""
                yield self._gap(f"{verb} ONNX's {node.op}{form}", traits=blamed)
        # Another type would not help an op that fails in any form, and a Loop or an If only hands values on.
        if frozenset() in row.gaps or node.subgraphs:
            return
        dtype = element_type(node)
        if dtype is not UNKNOWN and type_name(dtype) not in row.types:
            yield self._gap(f"cannot run ONNX's {node.op} on {type_name(dtype)}", is_of_type=True)

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterator[tuple[Origin, Gap]]:
        """Yield a gap for each input that the runtime cannot take, and each output that it cannot give.

        The probes of Cast show which types those are: its input is fed, and its result is handed out.
        """
        for x in model.graph.inputs:
            origin = Origin(x.name, "input")
            if x.known_shape is None and not x.type_proto:
                way_out = f"give its shape, as in --inputs '{x.name}[-1,-1,3]'"
                yield origin, self._gap("needs the rank of each input", way_out)
            elif x.dtype is not UNKNOWN and not self.allows("Cast", x.dtype, ()):
                yield origin, self._gap_of_type(x, "--inputs")
        for name, y in zip(model.output_names, model.graph.outputs):
            if y.dtype is not UNKNOWN and not self._can_hand_out(y.dtype):
                yield Origin(name, "output"), self._gap_of_type(y, "--outputs")

    def _can_hand_out(self, dtype: DType) -> bool:
        """Tell whether an output may have this type. For strings, the runtime must take them as an input."""
        if dtype == STRING:
            return self.allows("Cast", STRING, ())
        return self.allows("Cast", FLOAT32, [attribute("to", dtype)])

    def _gap_of_type(self, value: Value, flag: str) -> Gap:
        """Return the gap for an input or output of a type that the runtime lacks. `flag` cuts it off."""
        way_out = f"{NOT_BY_SHAPES}: cut the model at a tensor of another type with {flag}"
        return self._gap(f"has no tensors of type {type_name(value.dtype)}", way_out)


def support_table(name: str) -> SupportTable:
    """Return the built-in table of a release, which is named as in "opencv-4.12"."""
    return SupportTable(TABLES / f"{name}.json")


def write_table(path: Path, runtime: str, rows: Mapping[str, Row]) -> None:
    """Write a table with a line for each op, so that a new version of a runtime makes a readable diff."""
    lines = ",\n".join(f"{json.dumps(op)}: {json.dumps(_row_to_json(rows[op]))}" for op in sorted(rows))
    path.write_text(f'{{"runtime": {json.dumps(runtime)}, "ops": {{\n{lines}\n}}}}\n')


def _row_from_json(row: dict[str, Any]) -> Row:
    """Read a row from the form that the module's docstring shows."""
    gaps = {}
    for gap in row["gaps"]:
        traits = frozenset(Trait(Kind[kind], *details) for kind, *details in gap["traits"])
        gaps[traits] = gap["outcome"]
    return Row(row["types"].split(), gaps)


def _row_to_json(row: Row) -> dict[str, Any]:
    """Return a row in the form that the module's docstring shows."""
    gaps = [
        {"traits": sorted(map(_trait_to_json, traits)), "outcome": outcome}
        for traits, outcome in row.gaps.items()
    ]
    return {"types": " ".join(row.types), "gaps": gaps}


def _trait_to_json(trait: Trait) -> list[str]:
    """Return the name of the trait's kind, followed by its subject and its value if it has either."""
    if trait.subject or trait.value:
        return [trait.kind.name, trait.subject, trait.value]
    return [trait.kind.name]


def is_custom(node: Node) -> bool:
    """Tell whether `node` is of a domain for which the user brings kernels of their own."""
    return node.domain not in ("", "ai.onnx", ML_DOMAIN, "ai.onnx.contrib")


def type_name(dtype: DType) -> str:
    """Return the name of an element type in the tables and in messages."""
    return "string" if dtype == STRING else dtype.name
