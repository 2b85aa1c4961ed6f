"""Which tensors of the whole call depend on the tokens, and whether each token is computed by itself.

A tensor is *token-dependent* if it depends on the ids. It is *length-dependent* if it depends only on their
shape, as a causal mask or a table of positions does. All others follow from the weights alone.
"""

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.attention import FUSED_ATTENTION
from flow2onnx.generation.interface import SEQUENCE
from flow2onnx.ir import Model, Node, Value
from flow2onnx.ir.dims import Dim, divide_exactly, is_anonymous, product, symbols_in
from flow2onnx.ir.edits import dependencies
from flow2onnx.source.language_model import WITHOUT_THE_TASK

# If one of these ops mixed tokens, its result would no longer have one entry for each token.
_SHOWN_BY_SHAPE = (
    op_kinds.ELEMENTWISE
    | op_kinds.REDUCTIONS
    | op_kinds.RESHAPES
    | op_kinds.QUANTIZERS
    | {"ArgMax", "ArgMin", "Einsum", "Expand", "Gemm", "MatMul", "MatMulInteger", "OneHot", "RotaryEmbedding"}
    | {"Tile", "Transpose", FUSED_ATTENTION}
)
# These work along the axis of their first input that their attribute names.
_ALONG_AN_AXIS = op_kinds.SOFTMAXES | {
    "Concat",
    "Gather",
    "GatherElements",
    "ScatterElements",
    "Split",
    "TopK",
}
_FROM_AN_AXIS_ON = {"LayerNormalization", "RMSNormalization"}


def no_step(reason: str, node: Node | None = None) -> UnsupportedError:
    """Return the error for a model of which no step can be derived. `node` is where that shows."""
    place = f" at {node.origin.name!r}" if node and node.origin.name else ""
    return UnsupportedError(f"the model cannot run token by token, since{place} {reason}: {WITHOUT_THE_TASK}")


def counts_tokens(dim: Dim) -> bool:
    """Tell whether a dim depends on the length of the texts."""
    return symbols_in(SEQUENCE) <= symbols_in(dim)


class TokenFlow:
    """The nodes that lead from the ids to the logits, in the order in which they run."""

    def __init__(self, model: Model) -> None:
        self.of_tokens: set[Value] = set(model.graph.inputs)
        self.of_length: set[Value] = set()
        for node in model.graph.nodes:
            read = dependencies(node)
            if not self.of_tokens.isdisjoint(read):
                (self.of_length if node.op in ("Shape", "Size") else self.of_tokens).update(node.outputs)
            elif not self.of_length.isdisjoint(read):
                self.of_length.update(node.outputs)
        needed = set(model.graph.outputs)
        self.nodes: list[Node] = []
        for node in reversed(model.graph.nodes):
            if node.output in self.of_tokens and not needed.isdisjoint(node.outputs):
                needed.update(dependencies(node))
                self.nodes.append(node)
        self.nodes.reverse()

    def refuse_other_mixing(self) -> None:
        """Refuse the model if anything but attention lets one token affect another.

        Only keys and values are cached, so such an op would see just the new tokens.
        """
        for node in self.nodes:
            if sum(map(counts_tokens, node.output.known_shape or ())) > 1:
                reason = (
                    "scores of tokens against tokens go through more than a masked softmax, such as sinks"
                )
                raise no_step(reason, node)
            if not all(map(_has_an_entry_per_token, node.outputs)) or not self._keeps_tokens_apart(node):
                op = node.origin.op or node.op
                raise no_step(f"a {op} may mix the tokens, and only plain attention has a cache", node)

    def _keeps_tokens_apart(self, node: Node) -> bool:
        """Tell whether a node whose results have an entry for each token computes each from that token."""
        if not node.is_known:
            return False
        if node.op in _SHOWN_BY_SHAPE:
            return True
        if node.op in _ALONG_AN_AXIS:
            return not counts_tokens(node[0].shape[node.attrs["axis"]])
        if node.op in _FROM_AN_AXIS_ON:
            return not any(map(counts_tokens, node[0].shape[node.attrs["axis"] :]))
        axes = slice_axes(node) if node.op == "Slice" else None
        return axes is not None and not any(counts_tokens(node[0].shape[axis]) for axis in axes)


def _has_an_entry_per_token(value: Value) -> bool:
    """Tell whether a tensor's size is a multiple of the length, as [batch * sequence, 64] is."""
    if value.known_shape is None or any(map(is_anonymous, value.shape)):
        return False
    per_token = divide_exactly(product(value.shape), SEQUENCE)
    return per_token is not None and not counts_tokens(per_token)
