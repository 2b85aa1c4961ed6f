"""Writing an imported StableHLO program as functions of the source graph. This is the reader's last step.

The main block and each region become a function. Loops and branches become TensorFlow's ops, which mean the
same, and every other op keeps its name, such as `stablehlo.add`.

A region may read any tensor of the blocks around it, but a source function can read only its parameters. So
each tensor that a region *captures* from outside becomes a further input of its op, and a further parameter.
"""

from collections.abc import Sequence
from typing import Any

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.stablehlo.program import CONSTANT, Block, HloOp, HloProgram, HloTensor
from flow2onnx.source.graph import FunctionRef, SourceFunction, SourceNode

_ADDED_TO_NUMPY = 2  # what `isbuiltin` is for such a dtype
_CONTROL_FLOW = {
    "stablehlo.while": "StatelessWhile",
    "stablehlo.case": "StatelessCase",
    "stablehlo.if": "StatelessIf",
}


def source_functions(program: HloProgram, prefix: str) -> tuple[FunctionRef, dict[str, SourceFunction]]:
    """Return the program's main function, and all its functions by their names, which begin with `prefix`."""
    writer = _Writer(prefix)
    return writer.function(program.main), writer.functions


def _captured(regions: Sequence[Block]) -> list[HloTensor]:
    """Return the tensors that these regions read from outside, but no constants: a function copies those."""
    used = (tensor for region in regions for tensor in region.uses() if not region.owns(tensor))
    return list(dict.fromkeys(tensor for tensor in used if not tensor.made_by(CONSTANT)))


class _Writer:
    """Writes blocks as source functions, and collects those by name."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.functions: dict[str, SourceFunction] = {}

    def function(
        self, block: Block, captured: Sequence[HloTensor] = (), *, returns_captured: bool = False
    ) -> FunctionRef:
        """Write a block as a function, with only the ops that its results depend on.

        The `captured` tensors become further parameters. With `returns_captured` they are further results
        too, as the body of a loop must give a new value for each of its parameters.
        """
        ops = dict.fromkeys(
            tensor.op
            for tensor in block.uses()
            if tensor.op and (block.owns(tensor) or tensor.op.kind == CONSTANT)
        )
        results = [*block.results, *(captured if returns_captured else ())]
        self.functions[self.prefix + block.name] = SourceFunction(
            {op.name: self._node(op) for op in ops},
            [tensor.ref for tensor in (*block.parameters, *captured)],
            [tensor.ref for tensor in results],
        )
        return FunctionRef(self.prefix + block.name)

    def _node(self, op: HloOp) -> SourceNode:
        """Return the source node for an op, and write the op's regions as functions.

        The node also states its results' shapes, and for an op that is not TensorFlow's, its element type as
        `T`.
        """
        attrs: dict[str, Any] = dict(op.attrs)
        regions = op.regions
        captured = _captured(regions)
        if captured and op.kind not in _CONTROL_FLOW:
            raise UnsupportedError(
                f"the body of {op.kind} {op.name!r} reads a tensor from outside; pass that as an operand"
            )
        for key, value in op.attrs.items():
            if isinstance(value, Block):
                is_loop_body = op.kind == "stablehlo.while" and key == "body"
                attrs[key] = self.function(value, captured, returns_captured=is_loop_body)
            elif key == "branches" and regions:
                attrs[key] = [self.function(branch, captured) for branch in value]
        kind = _CONTROL_FLOW.get(op.kind, op.kind)
        if "." in kind:  # The name has a dialect, as in "stablehlo.add" or "jax.row".
            attrs["T"] = op.output.dtype
        if kind == "stablehlo.bitcast_convert":
            # A handler gets a wider type for one that NumPy lacks, such as bfloat16, and here the bits count.
            if any(tensor.dtype.isbuiltin == _ADDED_TO_NUMPY for tensor in (op.inputs[0], op.output)):
                attrs["operand_dtype"] = op.inputs[0].dtype
        attrs["output_shapes"] = [tensor.shape for tensor in op.outputs]
        return SourceNode(op.name, kind, [tensor.ref for tensor in (*op.inputs, *captured)], attrs)
