"""Finding the counters of a loop body, so that its Loop gets a number of rounds in place of a condition."""

from collections.abc import Mapping

from flow2onnx.builder.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT32, INT64


def counts_up(parameter: Value, result: Value) -> bool:
    """Whether a round adds one to this integer."""
    node = result.made_by("Add")
    if (
        node is None
        or parameter.dtype not in (INT32, INT64)
        or (parameter.known_shape, result.known_shape) != ((), ())
    ):
        return False
    return any(node[i] is parameter and elements(node[1 - i]) == [1] for i in (0, 1))


def split_condition(
    b: Builder, condition: Value, starts: Mapping[Value, Value]
) -> tuple[list[tuple[Value, Value]], list[Value]]:
    """The start and the end of each count that `condition` limits, and what else it asks for.

    `starts` gives the first value of each counter, by its value after a round. The current graph is the body.
    """
    spans, others = [], []
    pending = [condition]
    while pending:
        part = pending.pop()
        if node := part.made_by("And"):
            pending += node.operands
            continue
        counter = end = part
        if node := part.made_by("Less", "Greater"):
            counter, end = node.operands if node.op == "Less" else node.operands[::-1]
        if counter in starts and end.graph is not b.graph and end.known_shape == ():
            spans.append((starts[counter], end))
        elif not (part.is_const and part.item()):
            others.append(part)
    return spans, others


def round_count(b: Builder, spans: list[tuple[Value, Value]]) -> Value | None:
    """It is negative where the end lies before the start, and then there is no round."""
    counts: dict[object, Value] = {}
    for start, end in spans:
        count = b.cast(end, INT64) if elements(start) == [0] else b.cast(end, INT64) - b.cast(start, INT64)
        counts.setdefault((elements(count) or [None])[0] or count, count)
    return b.op("Min", *counts.values()) if counts else None
