"""What values each input is meant to hold, as told by the ops that it leads to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.readers.source import Ref, SourceModel, SourceNode
from flow2onnx.verify.runners import Array

# Ops that hand on values unchanged, or nearly so.
_PASS_FIRST_INPUT = frozenset(
    """Identity Cast Reshape ExpandDims Squeeze Unsqueeze Transpose StridedSlice Slice Tile BroadcastTo Expand
    Flatten Unpack SplitV Pad PadV2 ReverseV2 Gather GatherV2 EnsureShape StopGradient PlaceholderWithDefault
    Switch Enter TensorListFromTensor TensorListGetItem ReadVariableOp ResizeBilinear StringLower Substr
    StaticRegexReplace StringStrip Unique DequantizeLinear""".split()
)
_PASS_ANY_INPUT = ("ConcatV2", "Concat", "Pack", "Split", "Select", "SelectV2", "Where")
_ROLES = {
    **dict.fromkeys([("Reshape", 1)], "shape"),
    **dict.fromkeys([("LowerBound", 0), ("UpperBound", 0)], "sorted"),
    **{(f"Segment{kind}", 1): "sorted" for kind in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{(f"SparseSegment{kind}", 2): "sorted" for kind in ("Sum", "Mean", "SqrtN")},
    **dict.fromkeys([("CropAndResize", 1), ("CombinedNonMaxSuppression", 1)], "unit"),
    **dict.fromkeys([("StringSplit", 0), ("StringSplitV2", 0)], "sentences"),
    **dict.fromkeys([("StringToNumber", 0)], "numerals"),
    **dict.fromkeys([("SpaceToBatchND", 2), ("BatchToSpaceND", 2), ("Pad", 1), ("PadV2", 1)], "counts"),
}
_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_VOCABULARY_LINES = 1000


@dataclass
class Hint:
    roles: set[str] = field(default_factory=set)  # those of _ROLES, and integer, number, pixels
    limit: int | None = None  # an index must stay below this
    keys: list[Any] = field(default_factory=list)  # what the model looks the values up in


def find_hints(source: SourceModel) -> dict[str, Hint]:
    """`source` must have its calls inlined."""
    uses = _Uses(source.nodes)
    return {i.name: uses.hint(i.ref, i.dtype) for i in source.inputs}


class _Uses:
    def __init__(self, nodes: Mapping[str, SourceNode]) -> None:
        self._nodes = nodes
        self._by_node: dict[str, list[tuple[int, SourceNode, int]]] = defaultdict(list)
        for node in nodes.values():
            for position, ref in enumerate(node.inputs):
                self._by_node[ref.node].append((ref.output, node, position))

    def hint(self, ref: Ref, dtype: np.dtype[Any]) -> Hint:
        hint = Hint()
        for node, position in self._reached(ref):
            op = node.op
            if role := _ROLES.get((op, position)):
                hint.roles.add(role)
            if op == "Cast":
                hint.roles.add("integer" if np.dtype(node.attrs.get("DstT")).kind in "iu" else "number")
            elif op in _GATHERS and position == 1 and (rows := self._rows(node)):
                hint.limit = min(rows, hint.limit or rows)
            elif op == "OneHot" and position == 0 and (depth := self._constant(node, 1)) is not None:
                hint.keys += range(-1, min(int(depth.flat[0]), _VOCABULARY_LINES) + 1)
            elif op.startswith("LookupTableFind") and position == 1:
                hint.keys += self._keys(node)
            elif "keys" in node.attrs:
                hint.keys += node.attrs["keys"]
            elif op in ("Equal", "NotEqual") and dtype.hasobject:
                other = self._constant(node, 1 - position)
                hint.keys += [] if other is None else list(other.flat)
            elif op in ("Mul", "RealDiv", "Div", "Sub") and self._scales_pixels(node, position):
                hint.roles.add("pixels")
        if dtype.hasobject and (not hint.keys or "sentences" in hint.roles):
            hint.keys += [key for node in self._nodes.values() for key in self._filled(node)]
        hint.keys = [key for key in hint.keys if isinstance(key, str) == dtype.hasobject]
        return hint

    def _reached(self, start: Ref) -> Iterator[tuple[SourceNode, int]]:
        """Each use of the values, wherever they were moved."""
        pending: list[tuple[str, int | None]] = [start]
        seen = set(pending)
        while pending:
            name, wanted = pending.pop()
            for output, node, position in self._by_node[name]:
                if wanted in (None, output):
                    yield node, position
                    onward = (node.name, position if node.op == "IdentityN" else None)
                    moves = node.op in (*_PASS_ANY_INPUT, "IdentityN") or (
                        node.op in _PASS_FIRST_INPUT and position == 0
                    )
                    if moves and onward not in seen:
                        seen.add(onward)
                        pending.append(onward)

    def _origin(self, user: SourceNode, position: int) -> SourceNode | None:
        node, index = user, position
        for _ in range(1000):
            if index >= len(node.inputs) or node.inputs[index].node not in self._nodes:
                break
            ref = node.inputs[index]
            node, index = self._nodes[ref.node], ref.output
            if (
                node.op not in ("Identity", "IdentityN", "ReadVariableOp", "Cast", "Enter")
                and "Dequant" not in node.op
            ):
                return node
        return None

    def _constant(self, user: SourceNode, position: int) -> Array | None:
        origin = self._origin(user, position)
        value = origin.attrs.get("value") if origin else None
        return value if isinstance(value, np.ndarray) and value.size else None

    def _rows(self, gather: SourceNode) -> int | None:
        table, given = self._constant(gather, 0), self._constant(gather, 2)
        axis = gather.attrs.get("axis", 0) if given is None else int(given.flat[0])
        return int(table.shape[axis]) if table is not None and -table.ndim <= axis < table.ndim else None

    def _scales_pixels(self, node: SourceNode, position: int) -> bool:
        factor = self._constant(node, 1 - position)
        if factor is None or factor.size > 4 or factor.dtype.kind != "f":
            return False
        size = float(np.abs(factor).max())
        return 1 / 257 < size < 1 / 50 if node.op == "Mul" else 50 < size < 257

    def _keys(self, lookup: SourceNode) -> list[Any]:
        def table_of(node: SourceNode) -> object:
            table = self._origin(node, 0)
            return table and (table.attrs.get("shared_name") or table.name)

        fillers = (node for node in self._nodes.values() if "Table" in node.op and node.inputs)
        return [key for node in fillers if table_of(node) == table_of(lookup) for key in self._filled(node)]

    def _filled(self, node: SourceNode) -> list[Any]:
        """Keys that the node puts into a table, if it does that."""
        is_filler = node.op.startswith(("InitializeTable", "LookupTableImport"))
        if not is_filler or (keys := self._constant(node, 1)) is None:
            return []
        if "TextFile" in node.op:
            lines = Path(keys.item()).read_text("utf-8", "ignore").splitlines()[:_VOCABULARY_LINES]
            column = node.attrs.get("key_index", -2)
            if column == -1:
                return list(range(len(lines)))
            words = [
                line.split(node.attrs.get("delimiter", "\t"))[column] if column >= 0 else line
                for line in lines
            ]
            return [*words, *(int(word) for word in words if word.isdecimal())]
        return list(keys.ravel()[:: max(keys.size // _VOCABULARY_LINES, 1)].tolist())
