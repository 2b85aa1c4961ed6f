"""What the Builder asks of the runtime that a model is built for. A `Target` answers."""

from collections.abc import Callable
from typing import Protocol

from flow2onnx.builder.schemas import Schema
from flow2onnx.ir import Node
from flow2onnx.ir.dtypes import Array, DType

# Computes the outputs of a node whose inputs are constants, at an opset. Gives None if it cannot.
Evaluator = Callable[[Node, int], list[Array] | None]


class Runtime(Protocol):
    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        """Whether the runtime has this version of an op; with `dtype`, for a first input of that type."""

    @property
    def evaluate(self) -> Evaluator | None:
        """Folds the ops that have no NumPy kernel."""
