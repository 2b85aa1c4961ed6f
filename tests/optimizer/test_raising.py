"""What JAX spells out becomes single ops again, and look-alikes stay as they are."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn

from jax_oracle import JaxRow
from oracle import awkward, noise

X, ODD, IMAGES = noise(3, 4, 8), awkward(3, 8), noise(2, 6, 6, 8)
SCALE, SHIFT = noise(8), noise(8, seed=1)
POOL = (1, 3, 3, 1), (1, 2, 2, 1)


def window_sum(x, padding="SAME"):
    return lax.reduce_window(x, 0.0, lax.add, *POOL, padding)


def pixels(x):
    return window_sum(jnp.ones((1, *x.shape[1:3], 1)))


def layer_norm(x):
    """As Flax writes it."""
    mean = x.mean(-1)
    variance = jnp.maximum(0, (x * x).mean(-1) - mean * mean)
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-3) * SCALE) + SHIFT


def group_norm(x, spread=lambda statistic: jnp.repeat(statistic, 4, 1)):
    groups = x.reshape(*x.shape[:-1], 2, 4)
    mean = groups.mean((1, 2, 4))
    variance = jnp.maximum(0, (groups * groups).mean((1, 2, 4)) - mean * mean)
    mean, variance = (spread(each)[:, None, None] for each in (mean, variance))
    return (x - mean) * (lax.rsqrt(variance + 1e-3) * SCALE) + SHIFT


def resized(height, width, method):
    return lambda x: jax.image.resize(x, (x.shape[0], height, width, 8), method)


def softmax_over(one, other):
    power = lambda x: jnp.exp(x - x.max(one, keepdims=True))
    return lambda x: power(x) / power(x).sum(other, keepdims=True)


def lstm(x, reverse=False):
    def step(state, row):
        i, f, g, o = jnp.split(row @ noise(8, 12) + state[0] @ noise(3, 12) + noise(12), 4, 1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        return (nn.sigmoid(o) * jnp.tanh(c), c), nn.sigmoid(o) * jnp.tanh(c)

    return lax.scan(step, (jnp.zeros((x.shape[1], 3)),) * 2, x, reverse=reverse)[1]


def gru(x):
    def step(h, row):
        r, z, n = (row @ noise(8, 3, seed=k) + noise(3, seed=k) for k in range(3))
        r, z = nn.sigmoid(r + h @ noise(3, 3)), nn.sigmoid(z + h @ noise(3, 3, seed=1))
        return ((1 - z) * jnp.tanh(n + r * (h @ noise(3, 3, seed=2) + noise(3))) + z * h,) * 2

    return lax.scan(step, jnp.zeros((x.shape[1], 3)), x)[1]


def large_bilinear(x):
    return jax.image.resize(x, (1, 260, 4, 1), "linear")


def attention(x, **options):
    return nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x), **options)


def conv_and_batch_norm(x):
    y = lax.conv_general_dilated(
        x, noise(3, 3, 8, 8), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return nn.relu6((y - SHIFT) * (lax.rsqrt(abs(SCALE) + 1) * SCALE) + SHIFT)


ANY, BATCH = "n, m, _", "n, _, _, _"
JAX_ROWS = [
    JaxRow("sigmoid", nn.sigmoid, ODD, shapes="n, m", Sigmoid=1, Exp=0),
    JaxRow("not_sigmoid", lambda x: 1 / (2 + jnp.exp(-x)), ODD, Sigmoid=0),
    JaxRow("softplus", nn.softplus, ODD, shapes="n, m", Softplus=1, Where=0),
    JaxRow("not_softplus", lambda x: jnp.logaddexp(x, 1), ODD, Softplus=0),
    JaxRow("elu", lambda x: (nn.elu(x), nn.selu(x)), ODD, shapes="n, m", Elu=2, Where=0),
    JaxRow("elu_with_many_slopes", lambda x: nn.elu(x, SCALE), ODD, Elu=0),
    JaxRow("leaky_relu", nn.leaky_relu, ODD, LeakyRelu=1, Where=0),
    JaxRow("not_leaky_relu", lambda x: jnp.where(x >= 1, x, 0.1 * x), ODD, LeakyRelu=0),
    JaxRow("exact_gelu", lambda x: nn.gelu(x, False), X, shapes=ANY, Erf=1, Where=0),
    JaxRow("hard_swish", nn.hard_swish, X, shapes=ANY, HardSwish=1),
    JaxRow(
        "softmax",
        lambda x: (nn.softmax(x), nn.softmax(x, 0), nn.log_softmax(x, 1)),
        X,
        shapes=ANY,
        Softmax=2,
        LogSoftmax=1,
        Exp=0,
    ),
    JaxRow("softmax_of_odd_values", lambda x: (nn.softmax(x), nn.log_softmax(x, 0)), ODD),
    JaxRow("not_softmax", lambda x: (softmax_over(1, 2)(x), softmax_over((1, 2), (1, 2))(x)), X, Softmax=0),
    JaxRow("mean", lambda x: x.mean((0, 1)), X, shapes=ANY, ReduceMean=1, Div=0),
    JaxRow("mean_of_nothing", lambda x: (x[1:].mean(0), x[1:].var(0)), X[:1], shapes=ANY),
    JaxRow("variance", lambda x: x.var((0, 1), keepdims=True), X, shapes=ANY, ReduceMean=2, Where=0),
    JaxRow("not_a_mean", lambda x: x.sum(0) / x.shape[1], X, shapes=ANY, ReduceMean=0),
    JaxRow("layer_norm", layer_norm, X, shapes=ANY, LayerNormalization=1, Add=0),
    JaxRow("statistics_with_another_use", lambda x: (layer_norm(x), x.mean(-1)), X, ReduceMean=2),
    JaxRow("group_norm", group_norm, IMAGES, shapes=BATCH, InstanceNormalization=1, Expand=0),
    JaxRow("group_norm_of_a_photo", group_norm, noise(1, 600, 600, 8) + 1, shapes="n, h, w, _", Expand=0),
    JaxRow(
        "not_group_norm",
        lambda x: group_norm(x, lambda s: jnp.tile(s, (1, 4))),
        IMAGES,
        InstanceNormalization=0,
    ),
    JaxRow(
        "average_pool",
        lambda x: window_sum(x, "VALID") / 9,
        IMAGES,
        shapes=BATCH,
        AveragePool=1,
        Mul=0,
        Div=0,
    ),
    JaxRow(
        "average_of_the_pixels",
        lambda x: window_sum(x) / pixels(x),
        IMAGES,
        shapes=BATCH,
        AveragePool=1,
        Div=0,
    ),
    JaxRow(
        "average_in_a_large_image",
        lambda x: window_sum(x) / pixels(x),
        noise(1, 20, 21, 1),
        AveragePool=1,
        Div=0,
    ),
    JaxRow("not_an_average", lambda x: window_sum(x) / pixels(x)[:, ::-1], IMAGES, Div=1),
    JaxRow("nearest", resized(12, 18, "nearest"), IMAGES, shapes=BATCH, Resize=1, Gather=0),
    JaxRow("bilinear", resized(12, 18, "linear"), IMAGES, shapes=BATCH, Resize=1, MatMul=0, Transpose=0),
    JaxRow(
        "not_upsampling",
        lambda x: (resized(9, 3, "nearest")(x), resized(12, 12, "cubic")(x)),
        IMAGES,
        Resize=0,
    ),
    JaxRow("large_bilinear", large_bilinear, noise(1, 130, 2, 1), Resize=1, MatMul=0, Abs=0),
    JaxRow(
        "attention", attention, IMAGES, shapes="n, t, _, _", Softmax=1, Transpose=3, Squeeze=0, Unsqueeze=0
    ),
    JaxRow("causal_attention", lambda x: attention(x, is_causal=True), IMAGES, Softmax=1, Squeeze=0),
    JaxRow(
        "grouped_heads", lambda x: nn.dot_product_attention(x, x[:, :, :2], -x[:, :, 2:4]), IMAGES, Softmax=1
    ),
    JaxRow(
        "maximum_of_other_rows", lambda x: x.transpose(1, 0, 2) - x.max(2)[..., None], IMAGES[0], Transpose=1
    ),
    JaxRow("lstm", lambda x: (lstm(x), lstm(x * 2, reverse=True)), X, shapes=ANY, LSTM=2, Loop=0),
    JaxRow("gru", gru, X, shapes=ANY, GRU=1, Loop=0),
    JaxRow("batch_norm", conv_and_batch_norm, IMAGES, shapes="n, h, w, _", Conv=1, Clip=1, Mul=0, Add=0),
]


@pytest.mark.parametrize("row", JAX_ROWS, ids=lambda row: row.name)
def test_rows(row):
    row.check([18])
