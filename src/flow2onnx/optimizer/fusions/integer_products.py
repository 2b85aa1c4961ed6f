"""The rule that multiplies 8-bit integers as integers, as the layers that Keras quantizes to int8 need.

An int8 operand is shifted to uint8 with a zero point of 128, since uint8 by uint8 is the only product that
onnxruntime computes both correctly and fast on every x86 CPU. For int8 activations it has only a slow kernel.
With uint8 activations and int8 weights, a CPU without VNNI adds two neighbouring products in 16 bits, which
saturate: 255 * 127 * 2 is beyond 32767.
"""

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.constants import element_count
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, INT32, Array
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, scalar

_products = Rules()

_MOVES = ("Transpose", *op_kinds.RESHAPES)
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_ZERO_POINT = np.uint8(128)
_MOST_TERMS = 2**15  # So many products of two bytes add up to less than 2^31.
_MOST_SIGNED_TERMS = 2**17 - 1  # This is the same limit where both operands are int8.
_LARGEST_FOLDED_CAST = 1024  # elements. A Cast of a larger constant stays in the graph.


def fuse_integer_products(b: Builder) -> None:
    """Replace products of 8-bit integers with MatMulInteger.

    A Gather that reads the same int8 table as such a product, as a tied embedding does, is changed to read
    the product's uint8 copy, so that the table is stored once.
    """
    if b.model.is_imported or not _products(b):
        return
    products = (node for node in b.model.graph.walk() if node.op == "MatMulInteger")
    tables = {_behind_folded_moves(node[1]) for node in products if node[1].is_const}
    lookups = Rules()

    @lookups.rule("Cast")
    def tied_lookup(b: Builder, node: Node) -> Value | None:
        """Cast(Gather(int8 W, ids))  ->  Cast(Gather(W + 128, ids)) - 128"""
        gather = node[0].made_by("Gather")
        if gather is None or not gather[0].is_const or gather[0].dtype != np.int8:
            return None
        unsigned = _unsigned(b, gather[0])
        if unsigned not in tables or node.output.dtype.kind != "f":
            return None
        return b.cast(b.op("Gather", unsigned, gather[1], **gather.attrs), node.output.dtype) - int(
            _ZERO_POINT
        )

    if tables:
        lookups(b)


@_products.rule("Gemm", "MatMul")
def integer_product(b: Builder, node: Node) -> Value | None:
    """Multiply 8-bit integers without casting them first. Reshapes and transposes may follow the casts.

    MatMul(Cast(int8 x), Cast(int8 W))  ->  MatMulInteger(x + 128, W + 128, 128, 128)

    The source may multiply in int32 or in float32. Integers give the exact sum, which floats only round.
    """
    if node.output.dtype not in (INT32, FLOAT32) or not ranks_known(node):
        return None
    if node.optional(2) or node.attrs.get("alpha", 1) != 1 or min(node[0].rank, node[1].rank) < 2:
        return None
    sides = [_integers_behind(b, node[0]), _integers_behind(b, node[1])]
    if sides[0] is None or sides[1] is None or not b.supports("MatMulInteger", np.dtype(np.uint8)):
        return None
    terms = node[0].shape[0 if node.attrs.get("transA") else -1]
    most = _MOST_SIGNED_TERMS if sides[0].dtype == sides[1].dtype == np.int8 else _MOST_TERMS
    if node.output.dtype == FLOAT32 and not (isinstance(terms, int) and terms <= most):
        return None  # the sum might overflow int32, where the source's does not
    operands, zero_points = [], []
    for value, integers, flag in zip(node.operands, sides, ("transA", "transB")):
        assert integers is not None
        unsigned = _moved(b, value, _unsigned(b, integers))
        operands.append(b.transpose(unsigned, [1, 0]) if node.attrs.get(flag) else unsigned)
        zero_points.append(np.uint8(0) if integers.dtype == np.uint8 else _ZERO_POINT)
    return b.cast(b.op("MatMulInteger", *operands, *zero_points), node.output.dtype)


@_products.rule("Cast")
def integers_through_floats(b: Builder, node: Node) -> Value | None:
    """Remove the casts of an integer product to float32 and back. Keras's einsum of integers has them.

    Cast(Reshape(Cast(MatMulInteger)))  ->  Reshape(MatMulInteger)

    The casts change only a sum beyond 2^24. The result is then the exact sum, where the source rounds it.
    """
    cast = _behind_moves(node[0]).made_by("Cast")
    if node.output.dtype != INT32 or node[0].dtype != FLOAT32:
        return None
    return _moved(b, node[0], cast[0]) if cast and cast[0].made_by("MatMulInteger") else None


def _behind_moves(value: Value) -> Value:
    """Return the tensor that reshape and transpose nodes compute `value` from, or `value` itself."""
    while move := value.made_by(*_MOVES):
        value = move[0]
    return value


def _behind_folded_moves(weight: Value) -> Value:
    """Return the constant that folded reshapes and transposes made `weight` from, or `weight` itself."""
    while weight.folded_from and weight.folded_from.op in _MOVES:
        weight = weight.folded_from[0]
    return weight


def _moved(b: Builder, value: Value, start: Value) -> Value:
    """Apply the reshapes and transposes that lead to `value` to the tensor `start` instead."""
    move = value.made_by(*_MOVES)
    if move is None:
        return start
    return b.assume(
        b.op(move.op, _moved(b, move[0], start), *move.inputs[1:], **move.attrs), value.known_shape
    )


def _integers_behind(b: Builder, value: Value) -> Value | None:
    """Return the 8-bit integers that `value` is cast and moved from, or None."""
    value = _behind_moves(value)
    if value.is_const:
        return _small_constant_as_int8(b, value)
    while cast := value.made_by("Cast"):
        if cast[0].dtype in _BYTES:
            return cast[0]
        if cast[0].dtype not in (INT32, FLOAT32):
            break
        value = cast[0]
    return None


def _small_constant_as_int8(b: Builder, value: Value) -> Value | None:
    """Return the int8 constant whose Cast may have been folded into `value`, or None."""
    if not 0 < element_count(value) <= _LARGEST_FOLDED_CAST:
        return None
    with np.errstate(invalid="ignore"):
        integers = value.array().astype(np.int8)
    if not np.array_equal(integers, value.array()):
        return None
    return b.const(integers, name=value.name)


def _unsigned(b: Builder, integers: Value) -> Value:
    """Shift int8 to uint8 by adding the zero point of 128. uint8 stays as it is."""
    if integers.dtype == np.uint8:
        return integers
    if integers.is_const:
        fold = integers.folded_from
        if fold and fold.op in _MOVES:  # The shift comes first, so that a tied table is still stored once.
            return b.op(fold.op, _unsigned(b, fold[0]), *fold.inputs[1:], **fold.attrs)
        return b.computed(_shifted, [integers], _ZERO_POINT.dtype, integers.shape)
    if (floats := _rounded_floats(b, integers)) and b.supports("QuantizeLinear", FLOAT32):
        return b.op("QuantizeLinear", floats, np.float32(1), _ZERO_POINT)
    return b.cast(b.cast(integers, INT32) + int(_ZERO_POINT), np.uint8)


def _shifted(integers: Array) -> Array:
    return integers.view(np.uint8) ^ _ZERO_POINT


def _rounded_floats(b: Builder, integers: Value) -> Value | None:
    """If `integers` are Cast(Clip(Round(x))), return Clip(x), so that one QuantizeLinear can do the rest."""
    cast = integers.made_by("Cast")
    clip = cast[0].made_by("Clip") if cast and cast[0].dtype == FLOAT32 else None
    rounding = clip[0].made_by("Round") if clip else None
    if clip is None or rounding is None:
        return None
    bounds = [scalar(clip.optional(index)) for index in (1, 2)]
    if not all(bound is not None and -128 <= bound <= 127 and bound.is_integer() for bound in bounds):
        return None
    return b.op("Clip", rounding[0], *clip.inputs[1:])
