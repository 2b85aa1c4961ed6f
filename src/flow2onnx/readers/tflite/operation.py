"""Lowering one operator to TensorFlow ops, and the table of the function that does it for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.tflite.flatbuffer import ABSENT, Operator
from flow2onnx.readers.tflite.nodes import Operand
from flow2onnx.readers.tflite.scope import FLOAT32, UNBOUNDED, Scope
from flow2onnx.readers.tflite.tensors import Grid, Tensor

# Gives the real numbers of the outputs, before the fused activation; or None if it wrote them itself.
Lowering: TypeAlias = Callable[["Operation"], Operand | Sequence[Operand] | None]
BUILTINS: dict[str, Lowering] = {}
CUSTOM_OPS: dict[str | None, Lowering] = {}  # None stands for any other

_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")
_BOUNDS = {"NONE": UNBOUNDED, "RELU": (0, math.inf), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6)}
# These work on the stored integers, whatever they stand for.
_BITWISE = frozenset({"BITCAST", "BITWISE_XOR", "CAST", "RIGHT_SHIFT"})
# These copy the stored integers of this input, which keeps their meaning if the output has the same grid.
_COPIED_INPUT = {"SPLIT": 1} | dict.fromkeys(
    "BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD RESHAPE "
    "RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE "
    "UNPACK".split(),
    0,
)
# These assume that their output has the grid of their input, even where it has another.
_IGNORE_OUTPUT_GRID = frozenset(
    "AVERAGE_POOL_2D MAXIMUM MAX_POOL_2D MINIMUM PACK PAD RESIZE_BILINEAR".split()
)
# The results of these fit the grid that TensorFlow Lite prescribes for them.
_NEVER_SATURATING = _COPIED_INPUT.keys() | set(
    "AVERAGE_POOL_2D L2_NORMALIZATION LOGISTIC MAX_POOL_2D PACK PAD RESIZE_BILINEAR SOFTMAX "
    "SPACE_TO_BATCH_ND TANH".split()
)


def lowers(*names: Any, table: dict[Any, Lowering] = BUILTINS) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        table.update(dict.fromkeys(names, lowering))
        return lowering

    return register


class Operation:
    """`operation[i]` is the operand of input `i`."""

    def __init__(self, scope: Scope, operator: Operator) -> None:
        self.scope, self.nodes = scope, scope.nodes
        self.name, self.inputs, self.outputs = operator.name, operator.inputs, operator.outputs
        self.options, self.custom_options = operator.options, operator.custom_options
        self.add, self.add_all = scope.nodes.add, scope.nodes.add_all

    def __getitem__(self, position: int) -> Operand:
        index = self._index(position)
        return self.scope.stored(index) if self._works_on_integers else self.scope.real(index)

    @property
    def operands(self) -> list[Operand]:
        return [self[position] for position in range(len(self.inputs))]

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] != ABSENT

    def tensor(self, position: int) -> Tensor:
        return self.scope.tensors[self._index(position)]

    def output(self, position: int = 0) -> Tensor:
        return self.scope.tensors[self.outputs[position]]

    def scalar(self, position: int) -> Operand:
        """An input of one element, which TensorFlow Lite takes at any rank."""
        return self.add("Reshape", self[position], [])

    def weights(self, position: int) -> Operand:
        """An input that stays as it is stored, if it is a quantized constant."""
        tensor = self.tensor(position)
        grid = tensor.grid
        if grid is None or not tensor.is_constant or self._works_on_integers:
            return self[position]
        array = tensor.array
        is_dynamic_range = self.output().dtype == FLOAT32 and self.name != "DEQUANTIZE"
        if is_dynamic_range and array.dtype == np.uint8 and self.name != "GATHER":
            # Old converters labelled the signed weights of a float op as uint8.
            array, grid = array.view(np.int8), replace(grid, zero_point=np.zeros(grid.scale.shape, np.int8))
        return self.scope.weights(array, grid, tensor.name, is_dynamic_range=is_dynamic_range)

    def with_bias(self, y: Operand, position: int, *, factors: tuple[int, int] = (0, 1)) -> Operand:
        """An integer bias counts in the product of the scales of the inputs `factors`."""
        if not self.has(position):
            return y
        tensor = self.tensor(position)
        first, second = (self.tensor(factor).grid for factor in factors)
        if tensor.dtype.kind == "f" or first is None or second is None:
            return self.add("AddV2", y, self[position])
        if not tensor.is_constant:
            raise UnsupportedError("its quantized bias is computed at run time")
        scale = np.asarray(first.scale * second.scale)
        grid = Grid(scale, np.zeros(scale.shape, tensor.dtype))
        return self.add("AddV2", y, self.scope.weights(tensor.array.ravel(), grid, tensor.name))

    @property
    def activation(self) -> str:
        number = self.options.get("fused_activation_function", 0)
        if not 0 <= number < len(_ACTIVATIONS):
            raise UnsupportedError(f"its fused activation number {number} is not supported")
        return _ACTIVATIONS[number]

    def finish(self, results: Operand | Sequence[Operand]) -> None:
        """Write the outputs, with the fused activation."""
        values = [results] if isinstance(results, Operand) else results
        for index, value in zip(self.outputs, values, strict=True):
            if self._works_on_integers:
                self.scope.write_stored(index, value)
            elif self.activation == "TANH":
                self.scope.write(index, self.add("Tanh", value))
            else:
                value = self._relabelled(value) if self.name in _IGNORE_OUTPUT_GRID else value
                saturates = self.name not in _NEVER_SATURATING
                self.scope.write(index, value, _BOUNDS[self.activation], saturates=saturates)

    def _relabelled(self, value: Operand) -> Operand:
        """What the integers of `value` on the input's grid stand for on the output's."""
        before, after = self.tensor(0).grid, self.output().grid
        if before is None or after is None or before == after:
            return value
        shift = (float(before.zero_point) - float(after.zero_point)) * after.scale
        return self.add("AddV2", self.add("Mul", value, after.scale / before.scale), shift)

    @property
    def _works_on_integers(self) -> bool:
        if self.name in _COPIED_INPUT:
            return self.tensor(_COPIED_INPUT[self.name]).grid != self.output().grid
        return self.name in _BITWISE

    def _index(self, position: int) -> int:
        if not self.has(position):
            raise ValueError(f"{self.name} lacks its input {position}")
        return self.inputs[position]


def lower_operators(scope: Scope) -> None:
    """An operator that cannot be converted becomes a node that is refused only if an output needs it."""
    for operator in scope.subgraph.operators:
        operation = Operation(scope, operator)
        scope.nodes.stem = operation.output().name if operator.outputs else operator.name
        try:
            results = _lowering(operator)(operation)
            if results is not None:
                operation.finish(results)
        except UnsupportedError as error:
            if not operator.outputs or operator.name in ("IF", "WHILE"):  # it may have changed variables
                raise UnsupportedError(f"{operator.name} {scope.nodes.stem!r}: {error}") from error
            dtypes = [scope.carried_dtype(index) for index in operator.outputs]
            refused = scope.nodes.node("TfliteOperator", [], {"refusal": f"{operator.name}: {error}"}, dtypes)
            for index, value in zip(operator.outputs, refused):
                scope.write_carried(index, value)


def _lowering(operator: Operator) -> Lowering:
    if operator.custom_options is not None:
        return CUSTOM_OPS.get(operator.name, CUSTOM_OPS[None])
    if operator.name not in BUILTINS:
        raise UnsupportedError("this builtin op is not supported; convert the model that the file came from")
    return BUILTINS[operator.name]
