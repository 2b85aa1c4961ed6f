"""Finds the oldest known release of onnxruntime that runs a lowered model."""

from collections.abc import Iterator

from flow2onnx.builder.schemas import schema_at
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import UNKNOWN
from flow2onnx.runtimes.versions import numbers_of
from flow2onnx.targets.onnxruntime import own_ops
from flow2onnx.targets.onnxruntime.kernels import first_release, has_late_kernels
from flow2onnx.targets.onnxruntime.known_releases import NEWEST, RELEASES
from flow2onnx.targets.onnxruntime.older_faults import FAULTS

# The domains whose ops do not count as custom ops. Those of "ai.onnx.contrib" come with
# onnxruntime-extensions, and "flow2onnx" is the domain of our internal ops.
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.contrib", "flow2onnx")


def oldest_release(model: Model) -> tuple[str, ...]:
    """Return the oldest release that runs the model, as in `("1.18",)`, or `()` if it has custom ops."""
    needs = [oldest_that_loads(model)]
    for node in model.graph.walk():
        if node.domain not in _KNOWN_DOMAINS and not _is_own_op(node):
            return ()
        needs += (release for release, _ in needs_of(node, model.opset))
    return (max(needs, key=numbers_of),)


def _is_own_op(node: Node) -> bool:
    return node.domain == own_ops.DOMAIN and node.op in own_ops.FIRST_RELEASES


def oldest_that_loads(model: Model) -> str:
    """Return the oldest release that takes the model's opset and IR version, or the newest if none does."""
    for release in RELEASES:
        if model.opset <= release.last_opset and (model.ir_version or 0) <= release.last_ir_version:
            return release.version
    return NEWEST


def needs_of(node: Node, opset: int) -> Iterator[tuple[str, str]]:
    """Yield each reason why the oldest known release cannot run a node.

    A reason is the first known release that can, and a phrase for a message, as in
    `("1.23", "ONNX's Resize in cubic mode")`.
    """
    if _is_own_op(node):
        yield own_ops.FIRST_RELEASES[node.op], f"{node.op} as it is written here"
    if node.domain:
        return
    fault = FAULTS.get(node.op)
    if fault and fault.is_present(node):
        yield fault.fixed_in, f"ONNX's {node.op} {fault.form}"
    schema = schema_at(node.op, "", opset) if has_late_kernels(node.op) else None
    if schema is None:
        return
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype is not UNKNOWN:
            if release := first_release(schema, schema.input_type(index), value.dtype):
                yield release, f"ONNX's {node.op} on {value.dtype}"
