import keras
import numpy as np
import tensorflow as tf

from graphs import op_counts
from oracle import Fixed, Row, convert, noise, table

raw = tf.raw_ops
SQUARE = noise(3, 3)
SIZES = dict(zip("abcdefijk", (2, 3, 4, 5, 2, 3, 3, 4, 5)))
EQUATIONS = """
    ij,jk->ik ij,kj->ki aij,ajk->aik aij,jk->aik abc,cde->abde abcd,cde->abe aecd,abcd->acbe acbe,aecd->abcd
    i,i-> i,j->ij ij,j->i i,ij->j ai,ai->a ij,ij->ij aij,aj->ai ai,aij->aj ij,jk-> ij->ji ij->i ii->i ii->
    aii,aj->ij abc,abd->cd ,i->i
"""
MERGING = {"abcd,cde->abe", "aii,aj->ij"}  # a Reshape cannot infer the merged size of an empty batch


def einsum_row(equation):
    terms = equation.partition("->")[0].split(",")
    inputs = [noise(*(SIZES[label] for label in term), seed=i) for i, term in enumerate(terms)]
    empty = [noise(*(SIZES[label] * (label != "a") for label in term)) for term in terms]
    more = [] if equation in MERGING else [empty]
    return Row(equation, lambda *xs: raw.Einsum(inputs=xs, equation=equation), *inputs, more=more)


def turned(x, y):
    return [tf.matmul(x, y, first, second) for first in (False, True) for second in (False, True)]


ROWS = [
    Row("matmul", turned, SQUARE, noise(3, 3, seed=1), counts={"Transpose": 0}),
    Row("matmul_of_nothing", tf.matmul, noise(2, 0), noise(0, 3), more=[[noise(0, 2), noise(2, 3)]]),
    Row("integer_matmul", turned, np.int64(SQUARE * 2**29), np.int64(SQUARE.T * 2**29)),
    Row("batches_broadcast", turned, noise(2, 1, 3, 3), noise(4, 3, 3)),
    Row("batches_of_nothing", tf.matmul, noise(2, 3, 0), noise(2, 0, 4)),
    Row("old_batches", lambda x: raw.BatchMatMul(x=x, y=x, adj_y=True), noise(2, 3, 4)),
    Row("widening", lambda x: raw.BatchMatMulV3(x=x, y=x, Tout=tf.int32), np.int8(noise(2, 3, 3) * 40)),
    Row("mostly_zeros", lambda x: tf.matmul(x, x, transpose_a=True, a_is_sparse=True), SQUARE),
    Row("tensordot", lambda x, y: tf.tensordot(x, y, [[0, 2], [1, 0]]), noise(2, 3, 4), noise(4, 2, 5)),
    Row("cross", tf.linalg.cross, noise(2, 3), noise(2, 3, seed=1)),
    *map(einsum_row, EQUATIONS.split()),
    Row("ellipsis", lambda x, y: tf.einsum("...ij,...jk->...ik", x, y), noise(2, 1, 3, 4), noise(5, 4, 2)),
    Row(
        "ellipsis_in_the_middle",
        lambda x, y: tf.einsum("i...j,j...->...i", x, y),
        noise(2, 3, 4),
        noise(4, 1),
    ),
    Row(
        "einsum_with_weights",
        lambda x: tf.einsum("abc,cde->abde", x, noise(4, 2, 3)),
        Fixed(noise(2, 3, 4), [None, None, 4]),
        counts={"Einsum": 0, "Transpose": 0},
    ),
]

test_rows = table(ROWS)


def test_keras_attention_needs_four_transposes(opsets):
    layer, x = keras.layers.MultiHeadAttention(2, 4), noise(2, 5, 6)
    layer(x, x)
    row = Row("attention", lambda x: layer(x, x), Fixed(x, [None, None, 6]), more=[[noise(1, 3, 6)]])
    row.check(opsets, is_dynamic=True)
    counts = op_counts(convert(row.source(is_dynamic=True)[1], opsets[-1]))
    assert counts["Transpose"] <= 4
    assert counts["Einsum"] == 0
