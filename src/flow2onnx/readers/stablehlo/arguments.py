"""What the main function says of its arguments: their shapes, the names of their dims, and which are equal.

JAX's main function reads each symbolic dim from an argument, asserts that the other arguments agree, and
passes the dims by name to the function that does the work.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from flow2onnx.readers.stablehlo.bytecode import block_of
from flow2onnx.readers.stablehlo.program import Program, Tensor

_Item = TypeVar("_Item")
_Axis = tuple[int, int]  # an argument's place, and one of its axes


def declared_arguments(
    program: Program, functions: Mapping[str, Any], arguments: Sequence[_Item]
) -> list[_Item | Tensor]:
    """Each tensor among the arguments, behind a `jax.argument` op that holds what is known of it."""
    names, equals = _dims_of(functions)
    declared: list[_Item | Tensor] = []
    for place, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and argument.op is None:
            axes = range(len(argument.shape))
            earlier = {axis: equals[place, axis] for axis in axes if (place, axis) in equals}
            others = [argument if other == place else declared[other] for other, _ in earlier.values()]
            op = program.add(
                program.main,
                f"argument_{place}",
                "jax.argument",
                [argument, *others],  # type: ignore[list-item]
                [argument.type],
                dim_names=[names.get((place, axis), "") for axis in axes],
                equal_axes=[(axis, theirs) for axis, (_, theirs) in earlier.items()],
            )
            declared.append(op.output)
        else:
            declared.append(argument)
    return declared


def _dims_of(functions: Mapping[str, Any]) -> tuple[dict[_Axis, str], dict[_Axis, _Axis]]:
    """The name of each axis that has one, and for some axes an earlier one of the same size."""
    main = block_of(functions["main"])
    places = {argument: place for place, argument in enumerate(main.arguments)}
    axes: dict[Any, _Axis] = {}
    comparisons: dict[Any, list[_Axis]] = {}
    names: dict[_Axis, str] = {}
    equals: dict[_Axis, _Axis] = {}
    for op in (view.operation for view in main.operations):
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
            if op.attributes["call_target_name"].value == "shape_assertion" and first != second:
                equals[second] = first
        elif op.name == "func.call" and (callee := functions.get(op.attributes["callee"].value)):
            notes = callee.attributes.get("arg_attrs", ())
            for operand, note in zip(operands, notes):
                if operand in axes and "jax.global_constant" in note:
                    names[axes[operand]] = note["jax.global_constant"].value
    return names, equals
