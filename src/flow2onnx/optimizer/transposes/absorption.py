"""Transposes that a neighbour can take in: the weights of a Dense layer, Gemm's flags, a reshape."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.optimizer.reshapes import reshape_simply
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import Perm, is_stored, ranks_known, sole, varying_axes

absorb_transposes = Rules()

_LONGEST_CHAIN = 12
# Which input (None for the output), its value, and the permutations that it takes for free.
End = tuple[int | None, Value, Callable[[Perm], bool]]


def absorbing_ends(node: Node) -> list[End]:
    """What the planner may count on these rules for."""
    if node.domain or node.op not in ("Gemm", "Reshape", "Flatten") or not ranks_known(node):
        return []
    if node.op == "Gemm":
        ends = ((0, node[0]), (1, node[1]), (None, node.output))
        return [(index, value, lambda perm: True) for index, value in ends]
    if (kept := _flattens(node[0], node.output)) is not None and _chain_to_dense(node.output):
        return [(0, node[0], partial(_keeps_first, count=kept))]
    if (kept := _flattens(node.output, node[0])) is not None and _chain_from_dense(node[0]):
        return [(None, node.output, partial(_keeps_first, count=kept))]
    return []


def _keeps_first(perm: Perm, count: int) -> bool:
    return perm[:count] == tuple(range(count))


def _flattens(wide: Value, flat: Value) -> int | None:
    """If the last axis of `flat` is several static last axes of `wide`: how many axes come before those."""
    for kept in reversed(range(wide.rank - 1)):
        tail = [dim for dim in wide.shape[kept:] if isinstance(dim, int)]
        if len(tail) == wide.rank - kept and flat.shape[-1:] == (math.prod(tail),):
            while kept > 1 and wide.shape[kept - 1] == 1:
                kept -= 1
            return kept
    return None


def _data_of(node: Node) -> Value | None:
    """The one computed input of an op that treats each feature by itself."""
    if not node.is_known or not ranks_known(node):
        return None
    if node.op in op_kinds.QUANTIZERS:
        return node[0] if node[1].shape in ((), (1,)) else None
    computed = [value for value in node.operands if not value.is_const]
    if node.op not in op_kinds.ELEMENTWISE or len(set(computed)) != 1:
        return None
    return computed[0] if computed[0].shape == node.output.shape else None


def _joins_features(node: Node) -> bool:
    if node.op != "Concat" or node.domain or not ranks_known(node):
        return False
    return node.attrs["axis"] == node.output.rank - 1 and isinstance(node.output.shape[-1], int)


def _is_dense(node: Node) -> bool:
    if node.domain or node.op not in ("Gemm", "MatMul") or node.attrs.get("transA"):
        return False
    return node[1].known_shape is not None and node[1].rank == 2 and all(map(is_stored, node.operands[1:]))


def _chain_to_dense(value: Value) -> list[Node] | None:
    """All that reads `value`, if each path leads through per-feature ops and joins into a weight's rows."""
    chain: list[Node] = []
    values = [value]
    for current in values:
        for node in dict.fromkeys(current.consumers):
            if node.graph is not value.graph or len(chain) > _LONGEST_CHAIN:
                return None
            chain.append(node)
            if not _is_dense(node):
                if _data_of(node) is not current and not _joins_features(node):
                    return None
                values.append(node.output)
    return chain


def _chain_from_dense(value: Value) -> list[Node] | None:
    """A Dense layer, and then the per-feature ops that lead from it to `value` and nowhere else."""
    chain: list[Node] = []
    while value.node and len(set(value.consumers)) == 1 and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, value.node)
        if _is_dense(value.node):
            return chain
        if (data := _data_of(value.node)) is None:
            break
        value = data
    return None


def _reordered(b: Builder, weight: Value, axis: int, features: list[int]) -> Value:
    """A stored tensor with its entries along `axis` in another order."""
    if weight.shape[axis:][:1] in ((), (1,)):
        return weight
    if weight.node is None:
        return b.gather(weight, features, axis)
    widen = weight.node
    is_per_feature = widen.op == "DequantizeLinear" and (widen.attrs.get("axis", 1) - axis) % weight.rank == 0
    parameters = [_reordered(b, v, 0, features) if is_per_feature else v for v in widen.operands[1:]]
    return b.op(widen.op, _reordered(b, widen[0], axis, features), *parameters, **widen.attrs)


def _on_reordered_features(b: Builder, node: Node, data: Value, features: list[int]) -> Value:
    inputs = [v and (_reordered(b, v, -1, features) if v.is_const else data) for v in node.inputs]
    return b.op(node.op, *inputs, **node.attrs)


def _feature_order(wide: Value, perm: Perm, kept: int) -> list[int]:
    """For each feature of `wide` transposed, where it stands in `wide`."""
    shape = [dim for dim in wide.shape[kept:] if isinstance(dim, int)]
    indices = np.arange(math.prod(shape)).reshape(shape).transpose([axis - kept for axis in perm[kept:]])
    return list(indices.ravel())


@absorb_transposes.rule("Gemm", "MatMul")
def into_dense_rows(b: Builder, node: Node) -> Value | None:
    """Reshape(Transpose(x)) @ W  ->  Reshape(x) @ (W with its rows reordered)"""
    if not _is_dense(node) or (found := _untransposed(b, node[0])) is None:
        return None
    weights = _reordered(b, node[1], node.attrs.get("transB", 0), found.order)
    return b.op(node.op, found.build(), weights, *node.inputs[2:], **node.attrs)


class _Features(NamedTuple):
    order: list[int]
    build: Callable[[], Value]  # called last, as new nodes change what reads each value


def _untransposed(b: Builder, flat: Value, depth: int = 0) -> _Features | None:
    """The features of `flat` once the transposes before them are gone. None if none can go."""
    node = flat.node
    if node is None or depth > _LONGEST_CHAIN:
        return None
    if data := _data_of(node):
        if (inner := _untransposed(b, data, depth + 1)) is None:
            return None
        return _Features(inner.order, lambda: _on_reordered_features(b, node, inner.build(), inner.order))
    if _joins_features(node):
        parts = [(value, _untransposed(b, value, depth + 1)) for value in node.operands]
        if not any(found for _, found in parts):
            return None
        joined: list[int] = []
        for value, found in parts:
            indices = found.order if found else range(typical(value.shape[-1]))
            joined += [len(joined) + index for index in indices]
        return _Features(joined, lambda: b.concat([f.build() if f else v for v, f in parts], -1))
    transpose = flat.made_by("Reshape", "Flatten") and ranks_known(node) and node[0].made_by("Transpose")
    if not transpose or not ranks_known(transpose) or not _chain_to_dense(flat):
        return None
    x, kept, perm = transpose[0], _flattens(transpose.output, flat), transpose.attrs["perm"]
    if kept is None or not _keeps_first(perm, kept):
        return None
    order = list(np.argsort(_feature_order(x, perm, kept)))
    return _Features(order, lambda: b.reshape_to(x, flat.shape) or b.reshape(x, [*b.dims(flat)]))


@absorb_transposes.rule("Transpose")
def into_dense_columns(b: Builder, node: Node) -> Value | None:
    """Transpose(Reshape(x @ W))  ->  Reshape(x @ (W with its columns reordered))"""
    reshape = sole(node[0], "Reshape")
    if reshape is None or not ranks_known(reshape) or not (chain := _chain_from_dense(reshape[0])):
        return None
    kept, perm = _flattens(node[0], reshape[0]), node.attrs["perm"]
    if kept is None or not _keeps_first(perm, kept) or not b.reshape_to(reshape[0], node.output.shape):
        return None
    features = _feature_order(node[0], perm, kept)
    dense, *between = chain
    weights = _reordered(b, dense[1], 1 - dense.attrs.get("transB", 0), features)
    bias = [_reordered(b, value, -1, features) for value in dense.operands[2:]]
    x = b.op(dense.op, dense[0], weights, *bias, **dense.attrs)
    for step in between:
        x = _on_reordered_features(b, step, x, features)
    return b.reshape_to(x, node.output.shape)


@absorb_transposes.rule("Gemm")
def into_gemm_inputs(b: Builder, node: Node) -> Value | None:
    """Gemm(Transpose(A), B)  ->  Gemm(A, B, transA=1), and the same for B"""
    inputs, attrs = list(node.inputs), dict(node.attrs)
    for index, flag in enumerate(("transA", "transB")):
        if transpose := node[index].made_by("Transpose"):
            inputs[index], attrs[flag] = transpose[0], 1 - attrs.get(flag, 0)
    return None if inputs == node.inputs else b.op("Gemm", *inputs, **attrs)


@absorb_transposes.rule("Transpose")
def into_gemm_output(b: Builder, node: Node) -> Value | None:
    """Transpose(Gemm(A, B, C))  ->  Gemm(B, A, Transpose(C), transA=1, transB=1)"""
    gemm = sole(node[0], "Gemm")
    if gemm is None or not ranks_known(gemm):
        return None
    bias = gemm.optional(2)
    if bias is not None:
        if not is_stored(bias) and varying_axes(bias, 2) == [0, 1]:
            return None
        bias = b.transpose(b.unsqueeze(bias, range(2 - bias.rank)), [1, 0])
    flags = {"transA": 1 - gemm.attrs.get("transB", 0), "transB": 1 - gemm.attrs.get("transA", 0)}
    return b.op("Gemm", gemm[1], gemm[0], bias, **gemm.attrs | flags)


@absorb_transposes.rule("Transpose")
def into_product_order(b: Builder, node: Node) -> Value | None:
    """(x @ y)'  ->  y' @ x', if x and y are transposes already. The ' swaps the last two axes."""
    product = sole(node[0], "MatMul")
    if product is None or not ranks_known(product) or (rank := node[0].rank) < 2:
        return None
    swap = (*range(rank - 2), rank - 1, rank - 2)
    if node.attrs["perm"] != swap or not all(
        x.rank == rank and sole(x, "Transpose") for x in product.operands
    ):
        return None
    return b.transpose(product[1], swap) @ b.transpose(product[0], swap)


@absorb_transposes.rule("Transpose")
def into_reshape(b: Builder, node: Node) -> Value | None:
    """Transpose(x) that moves only axes of size 1  ->  Reshape(x)"""
    if not ranks_known(node):
        return None
    moved = [axis for axis in node.attrs["perm"] if node[0].shape[axis] != 1]
    if moved != sorted(moved):
        return None
    return reshape_simply(b, node[0], node.output.shape)
