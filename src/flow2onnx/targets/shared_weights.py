"""Undoing the folds that made several copies of one weight."""

from collections import defaultdict
from itertools import pairwise

from flow2onnx.builder.builder import Builder
from flow2onnx.builder.constant_folding import byte_size
from flow2onnx.ir import Value
from flow2onnx.ir.edits import remove_dead_nodes, replace_uses, sort_nodes


def store_shared_weights_once(b: Builder) -> None:
    """Store the last form that all the copies have in common, and compute them from it in the graph."""
    remove_dead_nodes(b.model.graph)
    b.stop_folding_weights()
    families = defaultdict(list)
    for value in b.model.graph.constants():
        if b.is_weight(value):
            lineage = _lineage(value)
            families[lineage[0]].append(lineage)
    for lineages in families.values():
        depth = sum(len(set(generation)) == 1 for generation in zip(*lineages))
        common = lineages[0][depth - 1]
        if sum(byte_size(lineage[-1]) for lineage in lineages) > 1.5 * byte_size(common):
            for lineage in lineages:
                _recompute(b, lineage[depth - 1 :])
    if any(len(lineages) > 1 for lineages in families.values()):
        sort_nodes(b.model.graph)


def _lineage(value: Value) -> list[Value]:
    """The weights that `value` was folded from, oldest first, and then itself."""
    lineage = [value]
    while (recipe := lineage[-1].recipe) and (parent := max(recipe.operands, key=byte_size)) not in lineage:
        lineage.append(parent)
    return lineage[::-1]


def _recompute(b: Builder, lineage: list[Value]) -> None:
    result = lineage[0]
    for parent, child in pairwise(lineage):
        recipe = child.recipe
        assert recipe is not None
        if recipe.op == "Transpose" and child is lineage[-1]:
            for gemm in [node for node in child.consumers if node.op == "Gemm" and node.inputs[1] is child]:
                gemm.attrs["transB"] = 1 - gemm.attrs.get("transB", 0)
                gemm.set_input(1, result)
        result = b.op(recipe.op, *(result if v is parent else v for v in recipe.inputs), **recipe.attrs)
    replace_uses(lineage[-1], result)
