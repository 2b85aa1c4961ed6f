"""The symbolic dims of a module's arguments: their names, and which axes share one.

JAX's main function reads each dim from an argument, asserts that the other arguments agree, and passes the
dims by name to the function that does the work.
"""

from collections.abc import Mapping
from typing import Any

from flow2onnx.readers.stablehlo.bytecode import block_of
from flow2onnx.readers.stablehlo.program import Axis, SharedDim


def shared_dims(functions: Mapping[str, Any], places: Mapping[Any, int]) -> list[SharedDim]:
    """`places` gives the number of each argument of the main function that is a plain tensor."""
    axes: dict[Any, Axis] = {}
    comparisons: dict[Any, list[Axis]] = {}
    names: dict[Axis, str] = {}
    groups: dict[Axis, list[Axis]] = {}
    for op in (view.operation for view in block_of(functions["main"]).operations):
        operands = list(op.operands)
        if op.name == "stablehlo.get_dimension_size" and operands[0] in places:
            axes[op.result] = places[operands[0]], op.attributes["dimension"].value
        elif op.name == "stablehlo.convert" and operands[0] in axes:
            axes[op.result] = axes[operands[0]]
        elif op.name == "stablehlo.compare" and all(operand in axes for operand in operands):
            if " EQ>" in str(op.attributes["comparison_direction"]):
                comparisons[op.result] = sorted(axes[operand] for operand in operands)
        elif op.name == "stablehlo.custom_call" and operands and operands[0] in comparisons:
            first, second = comparisons[operands[0]]
            if op.attributes["call_target_name"].value == "shape_assertion":
                groups.setdefault(first, []).append(second)
        elif op.name == "func.call" and (callee := functions.get(op.attributes["callee"].value)):
            notes = callee.attributes["arg_attrs"] if "arg_attrs" in callee.attributes else ()  # noqa: SIM401
            for operand, note in zip(operands, notes):
                if operand in axes and "jax.global_constant" in note:
                    names[axes[operand]] = note["jax.global_constant"].value
    return [SharedDim(names.get(axis, ""), [axis, *groups.get(axis, ())]) for axis in {**names, **groups}]
