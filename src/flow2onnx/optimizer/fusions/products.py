"""A product that was flattened to two dims and back is one MatMul."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

fuse_products = Rules()


@fuse_products.rule("Reshape")
def _flattened_product(b: Builder, node: Node) -> Value | None:
    """Reshape([rows, k]) -> Gemm -> Reshape([..., n])  =>  MatMul, and Add for a bias"""
    product = sole(node[0], "Gemm", "MatMul")
    flatten = product and product[0].made_by("Reshape", "Flatten")
    if not product or not flatten or not all(map(ranks_known, (node, product, flatten))):
        return None
    x, weights, bias = flatten[0], product[1], product.optional(2)
    if (
        x.rank < 3
        or product[0].rank != 2
        or weights.rank != 2
        or (bias and bias.shape[:-1] not in ((), (1,)))
    ):
        return None
    if product.attrs.get("transA") or {product.attrs.get(name, 1) for name in ("alpha", "beta")} != {1}:
        return None
    if x.shape[-1] != product[0].shape[-1] or node.output.shape != (*x.shape[:-1], product.output.shape[-1]):
        return None
    if product.attrs.get("transB"):
        if not weights.is_const or len(weights.consumers) > 1:
            return None
        weights = b.transpose(weights, [1, 0])
    elif weights.recipe and weights.recipe.op == "Transpose" and weights.recipe[0].consumers:
        return None  # a tied weight, which only Gemm can read transposed
    return x @ weights + bias if bias else x @ weights
