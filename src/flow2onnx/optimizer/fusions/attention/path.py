"""Following a layer's scores from the product of q and k, through the softmax, to the product with v.

On the way they pass element-wise ops, and any transposes and reshapes. JAX, for example, computes the scores
in one layout, takes the softmax in another, and multiplies v from the left in a third.
"""

from typing import NamedTuple

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite.patterns import is_stored, ranks_known

MOVES = ("Transpose", *op_kinds.RESHAPES)
_LONGEST_CHAIN = 16  # ops between the softmax and either product


class Path(NamedTuple):
    """The values between the two products. Each is computed from the one before it."""

    scores: list[Value]  # from the first product's result to the input of the softmax
    softmax: Node
    probabilities: list[Value]  # from the result of the softmax to an input of the second product
    last_product: Node


def path_through(softmax: Node) -> Path | None:
    """Return the path on which this Softmax lies, if it lies between two products."""
    value = softmax.output
    for _ in range(_LONGEST_CHAIN):
        consumers = [
            node for node in value.consumers if node.op in ("Cast", "MatMul", "Mul", "Where", *MOVES)
        ]
        if product := next((node for node in consumers if node.op == "MatMul"), None):
            return path_into(product)
        if not consumers:
            break
        value = consumers[0].output
    return None


def path_into(product: Node) -> Path | None:
    """Return the path that ends in this MatMul, if one of its inputs is a softmax of another product."""
    if not ranks_known(product):
        return None
    for operand in product.operands:
        probabilities = _chain_from("Softmax", operand, ("Cast", "Mul", "Where", *MOVES), set())
        softmax = probabilities[0].node if probabilities else None
        if softmax is None or probabilities is None:
            continue
        scores = _chain_from("MatMul", softmax[0], (*op_kinds.ELEMENTWISE, *MOVES), set())
        if scores:
            return Path(scores, softmax, probabilities, product)
    return None


def _chain_from(
    first_op: str, value: Value, ops: tuple[str, ...], seen: set[Value], depth: int = _LONGEST_CHAIN
) -> list[Value] | None:
    """Search back from `value` through `ops` for a node of `first_op`. Return the values from there on.

    A MatMul whose second input is a weight or a plain matrix is a Dense layer, and does not count.
    """
    node = value.made_by(first_op, *ops)
    if node is None or depth == 0 or value in seen or not ranks_known(node):
        return None
    seen.add(value)
    if node.op == first_op:
        is_dense_layer = node.op == "MatMul" and (node[1].rank < 3 or is_stored(node[1]))
        return None if is_dense_layer else [value]
    sources = [node[0]] if node.op in MOVES else [x for x in node.operands if x.rank == value.rank]
    for source in sources:
        if chain := _chain_from(first_op, source, ops, seen, depth - 1):
            return [*chain, value]
    return None
