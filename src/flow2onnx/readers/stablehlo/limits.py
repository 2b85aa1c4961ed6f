"""What a module comes to once its calls are inlined, worked out before any of them is."""

from collections.abc import Mapping
from typing import Any

from flow2onnx.errors import ModelError

_MOST_OPS = 1_000_000
_DEEPEST = 64
_CALLING = {
    "func.call": "callee",
    "stablehlo.composite": "decomposition",
    "stablehlo.custom_call": "called_computations",
}


def check_limits(functions: Mapping[str, Any]) -> None:
    extents: dict[str, tuple[int, int]] = {}

    def callee_extent(name: str, depth: int) -> tuple[int, int]:
        if name not in functions:
            raise ModelError(f"its StableHLO module lacks the function {name!r}; export it again")
        if name not in extents:
            extents[name] = extent(functions[name], depth)
        return extents[name]

    def extent(parent: Any, depth: int) -> tuple[int, int]:
        """How many ops `parent` holds, and how deep its calls and regions nest."""
        count = height = 0
        blocks = [block for region in parent.regions for block in region.blocks] if depth <= _DEEPEST else []
        for op in (view.operation for block in blocks for view in block.operations):
            inner = [callee_extent(name, depth + 1) for name in _callees(op)]
            if len(op.regions):
                inner.append(extent(op, depth + 1))
            count += 1 + sum(ops for ops, _ in inner)
            height = max([height, *(levels + 1 for _, levels in inner)])
        if depth + height > _DEEPEST or count > _MOST_OPS:
            raise ModelError(
                f"its StableHLO module nests calls over {_DEEPEST} deep, or has over {_MOST_OPS:,} ops once"
                " they are inlined, which are the limits; write what repeats as a loop"
            )
        return count, height

    callee_extent("main", 0)


def _callees(op: Any) -> list[str]:
    key = _CALLING.get(op.name)
    if key is None or key not in op.attributes:
        return []
    given = op.attributes[key]
    return [symbol.value for symbol in (given if key == "called_computations" else [given])]
