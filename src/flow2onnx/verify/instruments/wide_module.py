"""Rewriting a StableHLO module so that it computes in float32 where it has bfloat16.

`models/unrounded.py` says what that is for.
"""

import re
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from flow2onnx.readers.stablehlo.bytecode import all_ops, functions_of, opened

# These ops keep their types: the bits count, or the type is part of an attribute or of a library's kernel.
_KEEP_TYPES = frozenset(
    "chlo.constant chlo.next_after stablehlo.bitcast_convert stablehlo.constant stablehlo.custom_call".split()
)
_CONSTANTS = ("chlo.constant", "stablehlo.constant")


def widened_module(code: bytes) -> bytes:
    """Return the module in float32, as portable bytecode of the version that it had."""
    found = re.search(rb"StableHLO_v(\d+\.\d+\.\d+)", code[:64])
    version = found[1].decode() if found else stablehlo.get_current_version()
    with opened(code) as module:
        for function in functions_of(module).values():
            _widen_function(function)
        return bytes(stablehlo.serialize_portable_artifact(module, version, True))


def _widen_function(function: Any) -> None:
    """Widen all values of a function. An op that keeps its types gets converts around it."""
    block = function.regions[0].blocks[0]
    ops = list(all_ops(function))
    last = block.operations[len(block.operations) - 1].operation
    keeping = [op for op in ops if op.name in _KEEP_TYPES]
    operand_types = [[x.type for x in op.operands] for op in keeping]
    rounding = [op for op in ops if _rounds_visibly(op)]

    for op in ops:
        for region in op.regions:
            for argument in region.blocks[0].arguments:
                argument.set_type(_wide(argument.type))
        for result in op.results:
            if op.name in _KEEP_TYPES:
                _widen_uses(result, op)
            else:
                result.set_type(_wide(result.type))
    for argument in block.arguments:
        argument.set_type(_wide(argument.type))
    for op, types in zip(keeping, operand_types):
        with ir.InsertionPoint(op):
            for index, wanted in enumerate(types):
                if op.operands[index].type != wanted:
                    op.operands[index] = stablehlo.convert(wanted, op.operands[index])
    for op in rounding:
        with ir.InsertionPoint.after(op):  # The compiler would drop a pair of converts.
            rounded = stablehlo.reduce_precision(op.result, 8, 7)
        op.result.replace_all_uses_except(rounded, rounded.owner.operation)
    signature = ir.FunctionType.get([x.type for x in block.arguments], [y.type for y in last.operands])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _wide(given: Any) -> Any:
    if isinstance(given, ir.TupleType):
        return ir.TupleType.get_tuple([_wide(given.get_type(i)) for i in range(given.num_types)])
    if isinstance(given, ir.RankedTensorType) and str(given.element_type) == "bf16":
        return ir.RankedTensorType.get(given.shape, ir.F32Type.get())
    return given


def _widen_uses(value: Any, producer: Any) -> None:
    """Let all consumers of a value in bfloat16 read it as float32."""
    if _wide(value.type) != value.type:
        with ir.InsertionPoint.after(producer):
            wide = stablehlo.convert(_wide(value.type), value)
        value.replace_all_uses_except(wide, wide.owner.operation)


def _rounds_visibly(op: Any) -> bool:
    """Tell whether an op is a convert to bfloat16 that must still round in the widened module.

    That holds if it converts a weight, or if another convert reads its result directly. A constant counts as
    a weight, and so does every block argument, since TensorFlow passes its variables as arguments.
    """
    if op.name != "stablehlo.convert" or _wide(op.result.type) == op.result.type:
        return False
    producer = op.operands[0].owner
    is_weight = isinstance(producer, ir.Block) or producer.operation.name in _CONSTANTS
    return is_weight or any(use.owner.operation.name == "stablehlo.convert" for use in op.result.uses)
