import math

from graphs import Rewrite, rewrite_table, weights

ROWS_OF_8 = ["n", 3, 8]
IMAGE = ["n", 4, 5, 6]


def tanh_gelu(b, x, cubic=0.044715):
    return 0.5 * x * (1 + b.op("Tanh", math.sqrt(2 / math.pi) * (x + cubic * x * x * x)))


def hard_sigmoid(b, x):
    return b.op("Clip", x + 3, 0, 6) / 6


def rectified(b, x, slope, below=None):
    return b.op("Relu", x) - slope * b.op("Relu", -(below or x))


test_activations = rewrite_table([
    Rewrite("gelu", lambda b, x: x * 0.5 * (b.op("Erf", x / math.sqrt(2)) + 1), ROWS_OF_8, opset=20, Gelu=1),
    Rewrite("gelu by erfc", lambda b, x: 0.5 * x * b.op("Erfc", -x * math.sqrt(0.5)), ROWS_OF_8,
            Erf=1, Where=0),
    Rewrite("tanh gelu", tanh_gelu, ROWS_OF_8, opset=20, Gelu=1, Tanh=0),
    Rewrite("no gelu with another constant", lambda b, x: tanh_gelu(b, x, 0.0447), ROWS_OF_8,
            opset=20, Gelu=0),
    Rewrite("no gelu of two tensors", lambda b, x, y: y * 0.5 * (b.op("Erf", x / math.sqrt(2)) + 1),
            ROWS_OF_8, ROWS_OF_8, opset=20, Gelu=0),
    Rewrite("hard swish", lambda b, x: x * b.op("Clip", x + 3, 0, 6) / 6, ROWS_OF_8, HardSwish=1, Mul=0),
    Rewrite("hard swish in an old opset", lambda b, x: x * (b.op("Clip", x + 3, 0, 6) * (1 / 6)), ROWS_OF_8,
            opset=13, HardSigmoid=1, Mul=1),
    Rewrite("no hard swish with another shift", lambda b, x: x * b.op("Clip", x + 2, 0, 6) / 6, ROWS_OF_8,
            Clip=1),
    Rewrite("a gate from a layer is a Clip", lambda b, x: x * hard_sigmoid(b, x @ weights(8, 8)), ["n", 8],
            Clip=1, HardSigmoid=0, Mul=1, Add=0),
    Rewrite("not any other gate", lambda b, x, y: x * hard_sigmoid(b, y), ["n", 8], ["n", 8], HardSigmoid=1),
    Rewrite("prelu", lambda b, x: rectified(b, x, weights(8)), ROWS_OF_8, PRelu=1, Relu=0),
    Rewrite("leaky relu", lambda b, x: rectified(b, x, 0.3), ROWS_OF_8, LeakyRelu=1, Relu=0),
    Rewrite("no prelu of two tensors", lambda b, x, y: rectified(b, x, 0.3, y), ROWS_OF_8, ROWS_OF_8, Relu=2),
    Rewrite("leaky relu as a maximum", lambda b, x: b.op("Max", 0.1 * x, x), ROWS_OF_8, LeakyRelu=1, Max=0),
    Rewrite("not with a steeper slope", lambda b, x: b.op("Max", x, x * 2), ROWS_OF_8, Max=1),
    Rewrite("clip", lambda b, x: b.op("Min", b.op("Relu", x), 0.5), ROWS_OF_8, Clip=1, Min=0),
    Rewrite("no clip with crossed limits", lambda b, x: b.op("Min", b.op("Relu", x), -1.0), ROWS_OF_8,
            Clip=0),
])  # fmt: skip


def normalized(b, x, axes, size, mean_axes=None):
    centred = x - b.reduce("Mean", x, mean_axes or axes, keepdims=True)
    variance = b.reduce("Mean", centred * centred, axes, keepdims=True)
    return centred / b.op("Sqrt", variance + 1e-3) * weights(*size) + weights(*size, seed=1)


def with_a_guard(b, x, size):
    mean = lambda y: b.where(
        b.op("Equal", b.dim(x, 1) * 5, size), math.nan, b.reduce("Mean", y, [1, 2], keepdims=True)
    )
    centred = x - mean(x)
    return centred / b.op("Sqrt", mean(centred * centred) + 1e-3)


def multiplied_out(b, x):
    mean, square = (b.reduce("Mean", y, [2], keepdims=True) for y in (x, x * x))
    scale = b.op("Reciprocal", b.op("Sqrt", b.op("Max", square - mean * mean, 0.0) + 1e-3)) * weights(8)
    return x * scale + (weights(8, seed=1) - mean * scale)


def root_mean_square(b, x, power=2.0):
    return x / b.op("Sqrt", b.reduce("Mean", b.op("Pow", x, power), [2], keepdims=True) + 1e-6) * weights(8)


def by_a_power(b, x, exponent):
    return x * b.op("Pow", b.reduce("Mean", x * x, [2], keepdims=True) + 1e-6, exponent)


def scaled_after_the_groups(b, x):
    groups = b.reshape(b.channels_last(x), [-1, 5, 6, 2, 2])
    y = b.reshape(normalized(b, groups, [1, 2, 4], []), [-1, 5, 6, 4])
    return b.channels_first(y * weights(4) + weights(4, seed=1))


def in_groups(b, x):
    return b.reshape(normalized(b, b.reshape(x, [-1, 4, 5, 2, 3]), [1, 2, 4], [2, 3]), [-1, 4, 5, 6])


def as_an_image(b, x):
    return b.reshape(normalized(b, b.reshape(x, [1, -1, 8, 1]), [0, 2, 3], [1]), [-1, 3, 8]) * weights(8)


test_normalizations = rewrite_table([
    Rewrite("layer", lambda b, x: normalized(b, x, [2], [8]), ROWS_OF_8, LayerNormalization=1, Mul=0, Add=0),
    Rewrite("layer over two axes", lambda b, x: normalized(b, x, [1, 2], [8]), ROWS_OF_8,
            LayerNormalization=1),
    Rewrite("layer, multiplied out", multiplied_out, ROWS_OF_8, LayerNormalization=1, Mul=0, ReduceMean=0),
    Rewrite("layer, as Keras 2 has it", as_an_image, ROWS_OF_8, LayerNormalization=1, Reshape=0, Mul=0),
    Rewrite("no layer in an old opset", multiplied_out, ROWS_OF_8, opset=13, ReduceMean=2),
    Rewrite("not with another mean", lambda b, x: normalized(b, x, [2], [8], [1]), ROWS_OF_8,
            LayerNormalization=0, InstanceNormalization=0),
    Rewrite("root mean square", root_mean_square, ROWS_OF_8, opset=23, RMSNormalization=1, Mul=0),
    Rewrite("root as a power", lambda b, x: by_a_power(b, x, -0.5), ROWS_OF_8, opset=23, RMSNormalization=1),
    Rewrite("not another power", lambda b, x: by_a_power(b, x, -0.25), ROWS_OF_8, opset=23, Pow=1),
    Rewrite("not a fourth power", lambda b, x: root_mean_square(b, x, 4.0), ROWS_OF_8, opset=23, Pow=1),
    Rewrite("instance", lambda b, x: normalized(b, x, [1, 2], [6]), IMAGE, InstanceNormalization=1, Mul=0),
    Rewrite("instance of any size", lambda b, x: with_a_guard(b, x, 0), ["n", "h", 5, 6],
            InstanceNormalization=1, Where=0),
    Rewrite("not with another guard", lambda b, x: with_a_guard(b, x, 10), ["n", "h", 5, 6], ReduceMean=2),
    Rewrite("group", in_groups, IMAGE, opset=21, GroupNormalization=1, Reshape=0, Mul=0),
    Rewrite("group in an old opset", in_groups, IMAGE, InstanceNormalization=1, ReduceMean=0),
    Rewrite("group, scaled later", scaled_after_the_groups, IMAGE, opset=21,
            GroupNormalization=1, Transpose=0, Mul=0, Add=0),
    Rewrite("group, scaled later, in an old opset", scaled_after_the_groups, IMAGE, Transpose=0),
    Rewrite("not over the batch", lambda b, x: normalized(b, x, [0, 1, 2], [6]), IMAGE, ReduceMean=2),
])  # fmt: skip
