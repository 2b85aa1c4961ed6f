"""TensorFlow's Xla ops, against TensorFlow with its compiler."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as proto

from oracle import Fixed, Row, awkward, noise, table

X, AT = noise(5, 6), np.int32([[1], [9], [-2], [1]])
CONVOLUTION = proto.ConvolutionDimensionNumbers(
    input_feature_dimension=2,
    input_spatial_dimensions=[1],
    output_feature_dimension=1,
    output_spatial_dimensions=[2],
    kernel_input_feature_dimension=1,
    kernel_output_feature_dimension=2,
    kernel_spatial_dimensions=[0],
)
DOT = proto.DotDimensionNumbers(
    lhs_contracting_dimensions=[2],
    rhs_contracting_dimensions=[2],
    lhs_batch_dimensions=[1],
    rhs_batch_dimensions=[1],
)
GATHER = proto.GatherDimensionNumbers(
    offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1
)
SCATTER = proto.ScatterDimensionNumbers(
    update_window_dims=[1], inserted_window_dims=[0], scatter_dims_to_operand_dims=[0], index_vector_dim=1
)


def body(function, count=2):
    return tf.function(function, autograph=False).get_concrete_function(*[tf.TensorSpec([])] * count)


def compiled(name, function, *inputs):
    return Row(name, tf.function(function, jit_compile=True, autograph=False), *map(Fixed, inputs))


def products(x):
    convolved = [
        xla.conv(x, noise(2, 4, 3), [2], [[1, 0]], [1], [2], CONVOLUTION, use_v2=new) for new in (False, True)
    ]
    multiplied = [xla.dot_general(x, x, DOT, use_v2=new) for new in (False, True)]
    return convolved, multiplied, xla.einsum(x, x, "abc,adc->abd")


def reductions(x):
    both = body(lambda p, q, r, s: (p + r, tf.maximum(q, s)), 4)
    return (
        xla.reduce(x, 0.0, [1], body(lambda p, q: p + q)),
        xla.variadic_reduce([x, x * 2], [tf.constant(0.0), tf.constant(-np.inf)], [0], both),
        gen_xla_ops.xla_variadic_reduce([x, x * 2], [0.0, -np.inf], [0], both),
        xla.reduce_window(x, -np.inf, body(tf.maximum), [2, 3], [1, 2], padding=[[1, 0], [0, 1]]),
    )


def indexing(x, at):
    return (
        xla.gather(x, at, GATHER, [1, 4]),
        xla.scatter(x, at, x[:4], body(lambda p, q: p + q), SCATTER),
        xla.pad(x, 0.5, [1, -1], [0, 2], [1, 0]),
    )


def sorts(x):
    return (
        xla.sort(x),
        xla.key_value_sort(x, x * 2),
        xla.variadic_sort([x], 0, body(lambda p, q: p > q), True),
    )


def hints(x):
    return xla.optimization_barrier(gen_xla_ops.xla_sharding(x)), xla.reduce_precision(x, 5, 10)


def control_flow(x):
    total = tf.reduce_sum(abs(x))
    return xla.while_loop([total], body(lambda p: p < 100, 1), body(lambda p: p * 2, 1))


ROWS = [
    compiled("control_flow", control_flow, X),
    compiled("products", products, noise(2, 5, 4)),
    compiled("reductions", reductions, X),
    compiled("indexing", indexing, X, AT),
    compiled("sorts", sorts, X),
    compiled("hints", hints, awkward(5, 6)),
]
test_rows = table(ROWS)
