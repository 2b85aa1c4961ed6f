"""The rule that merges a LoRA adapter which runs beside its layer, as in Flax, into that layer's weights.

Keras computes `x @ (W + A @ B)`, and `builder/low_rank.py` folds the sum of weights in that. Flax computes
`x @ W + (x @ A) @ B`. This rule rewrites Flax's form as Keras's, so that it is folded too.
"""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, FLOAT64
from flow2onnx.optimizer.matching import operands_in_both_orders
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

merge_adapters = Rules()


@merge_adapters.rule("Add")
def adapter_beside_layer(b: Builder, node: Node) -> Rewritten:
    """Merge an adapter's two low-rank products into the weights of the layer that they are added to.

    (x @ W + bias) + (x @ A) @ B  ->  x @ (W + A @ B) + bias

    A factor on the adapter has been folded into its weights by now.
    """
    for main, side in operands_in_both_orders(node):
        up = _dense_layer(side)
        down = _dense_layer(up[0]) if up and not up.optional(2) else None
        if up is None or down is None or down.optional(2):
            continue
        biased = sole(main, "Add")
        bias = biased[1] if biased and biased[1].is_const else None
        layer = _dense_layer(biased[0] if biased and bias else main)
        if layer is None or layer[0] is not down[0] or layer.output.shape != side.shape:
            continue
        if layer[1].shape != (down[1].shape[0], up[1].shape[1]) or main.dtype not in (FLOAT32, FLOAT64):
            continue
        if len(layer[1].consumers) > 1 or b.model.narrow_types:
            return NoMatch("the merged weights would take more room than the shared or narrow ones")
        result = b.op(layer.op, layer[0], layer[1] + down[1] @ up[1], *layer.inputs[2:])
        return result + bias if bias else result
    return None


def _dense_layer(value: Value) -> Node | None:
    """Return the MatMul or Gemm by a constant matrix that gives `value`, or None.

    The node must have no attributes, such as `transB` or `alpha`, and `value` must have just one consumer.
    """
    product = sole(value, "Gemm", "MatMul")
    if product is None or product.attrs or not ranks_known(product):
        return None
    return product if product[1].is_const and product[1].rank == 2 else None
