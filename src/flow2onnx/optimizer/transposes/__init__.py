"""The TransposeOptimizer. docs/transposes.md explains the method."""

from flow2onnx.builder import Builder
from flow2onnx.optimizer.transposes.layout_cost import Problem
from flow2onnx.optimizer.transposes.layout_plan import plan
from flow2onnx.optimizer.transposes.layout_rewrite import apply_plan


class TransposeOptimizer:
    """Chooses the layout of every flexible op of a model so that the fewest bytes are transposed."""

    def __call__(self, b: Builder) -> None:
        if any(node.op == "Transpose" for node in b.model.graph.walk()):
            problem = Problem(b)
            plan(problem.tensors.values())
            apply_plan(b, problem.sites)
