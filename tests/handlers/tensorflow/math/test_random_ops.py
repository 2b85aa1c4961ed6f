import keras
import numpy as np
import pytest
import tensorflow as tf

from covering import covers, covers_each
from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.translate.translator import translate
from graphs import checked_session
from oracle import Fixed, Row, convert, noise, table

raw, random = tf.raw_ops, tf.random
SEED, SHAPE = Fixed([7, -3]), Fixed([3, 5])
OTHERS = [[[0, 2], [1, 2]], [[1, 1], [0, 0]]]
COUNT = 20_000
ODDS = np.float32([[0.1, 0.6, 0, 0.3], [0, 0, 1, 0]])


def seeded(name, function, tolerance=1e-5, **options):
    draw = lambda shape, seed: function(shape, seed, **options)
    return Row(name, draw, SHAPE, SEED, more=OTHERS, tolerance=tolerance)


def first_forms(shape, seed):
    ops = raw.StatelessRandomUniform, raw.StatelessRandomNormal, raw.StatelessTruncatedNormal
    return [
        [op(shape=shape, seed=seed) for op in ops],
        raw.StatelessRandomUniformInt(shape=shape, seed=seed, minval=2, maxval=9),
        raw.StatelessRandomUniformFullInt(shape=shape, seed=seed, dtype=tf.int64),
    ]


ROWS = [
    seeded("uniform", random.stateless_uniform, tolerance=0),
    seeded("uniform_float64", random.stateless_uniform, tolerance=0, dtype=tf.float64),
    seeded("uniform_float16", random.stateless_uniform, tolerance=0, dtype=tf.float16),
    seeded("integers", random.stateless_uniform, minval=-5, maxval=2**31 - 1, dtype=tf.int32),
    seeded("wide_integers", random.stateless_uniform, minval=-5, maxval=2**50, dtype=tf.int64),
    seeded("all_bits", random.stateless_uniform, minval=None, dtype=tf.uint32),
    seeded("normal", random.stateless_normal),
    seeded("normal_float64", random.stateless_normal, tolerance=1e-12, dtype=tf.float64),
    seeded("truncated", lambda shape, seed: random.stateless_truncated_normal(shape * 9, seed)),
    seeded("truncated_float64", random.stateless_truncated_normal, tolerance=1e-12, dtype=tf.float64),
    Row("first_forms", lambda x: first_forms([5], [1, 2]), 0.0),
    Row(
        "key_and_counter",
        lambda s: [*raw.StatelessRandomGetKeyCounterAlg(seed=s), raw.StatelessRandomGetAlg()],
        SEED,
    ),
    Row("categories", lambda x, seed: random.stateless_categorical(x, 7, seed), noise(3, 4), SEED),
    Row(
        "fixed_seed_is_a_constant",
        lambda x: x + random.stateless_normal([4], [1, 2]),
        noise(4),
        counts={"Mod": 0},
    ),
    Row("gamma", lambda x: random.gamma([2], x), 2.0, refused="draw outside the model"),
    Row("other_algorithm", lambda s: random.stateless_normal([2], s, alg="threefry"), SEED, refused="Philox"),
]

test_rows = table(ROWS)


def sampler(function, x, opset, is_dynamic=True):
    """Gives a function that runs the converted model once more."""
    source = Row("draw", function, x).source(is_dynamic)[1]
    session = checked_session(convert(source, opset))
    return lambda: session.run(None, {source.inputs[0].name: x})


def distance(first, second):
    """Kolmogorov and Smirnov's. Two samples of 20,000 from one distribution stay below 0.03."""
    points = np.concatenate([first, second])
    shares = [np.searchsorted(np.sort(sample), points, "right") / len(sample) for sample in (first, second)]
    return np.abs(shares[0] - shares[1]).max()


DISTRIBUTIONS = {
    "uniform": lambda shape: random.uniform(shape, -1, 3),
    "uniform_float16": lambda shape: random.uniform(shape, dtype=tf.float16),
    "normal": lambda shape: random.normal(shape, 2, 3, tf.float64),
    "truncated": random.truncated_normal,
    "integers": lambda shape: random.uniform(shape, -2, 5, tf.int32),
    "wide_integers": lambda shape: random.uniform(shape, -(2**40), 2**60, tf.int64),
}
OPS = {
    "integers": "RandomUniformInt",
    "uniform_float16": "RandomUniform",
    "normal": "RandomStandardNormal",
    "truncated": "TruncatedNormal",
    "uniform": "RandomUniform",
    "wide_integers": "RandomUniformInt",
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@covers_each("name", {name: OPS[name] for name in DISTRIBUTIONS})
def test_distribution(name, is_dynamic, opset):
    draw = DISTRIBUTIONS[name]
    run = sampler(lambda x: [draw(tf.shape(x)), draw(tf.shape(x))], noise(COUNT), opset, is_dynamic)
    (first, twin), (second, _), wanted = run(), run(), draw([COUNT]).numpy()
    assert (first.dtype, first.shape) == (wanted.dtype, wanted.shape)
    assert distance(first, wanted) < 0.03
    assert np.mean(first == second) < 0.2
    assert np.mean(first == twin) < 0.2


def test_the_first_number_varies_between_runs(opset):
    run = sampler(lambda x: random.uniform(tf.shape(x), seed=1), noise(2), opset)
    assert abs(np.mean([run()[0][0] for _ in range(1000)]) - 0.5) < 0.05


def test_seeds_make_each_session_the_same(opset):
    first, second = (sampler(lambda x: random.normal(tf.shape(x), seed=3), noise(9), opset) for _ in range(2))
    np.testing.assert_array_equal(first(), second())


@covers("RandomShuffle")
def test_shuffle(opset):
    rows = np.arange(100).reshape(50, 2)
    (shuffled,) = sampler(random.shuffle, rows, opset)()
    assert sorted(shuffled.tolist()) == rows.tolist() != shuffled.tolist()


@covers("Multinomial")
def test_categories(opset):
    (chosen,) = sampler(lambda x: random.categorical(tf.math.log(x), COUNT), ODDS, opset)()
    shares = np.array([np.bincount(row, minlength=4) for row in chosen]) / COUNT
    assert chosen.dtype == np.int64
    np.testing.assert_allclose(shares, ODDS, rtol=0.15)


@covers_each("kind", {"keras": "StatelessRandomNormalV2", "generator": "RngReadAndSkip"})
def test_a_seed_that_advances_gives_new_numbers(kind, opset):
    if kind == "keras":
        seeds = keras.random.SeedGenerator(5)
        draw = lambda x: keras.random.normal(tf.shape(x), seed=seeds)
    else:
        generator = random.Generator.from_seed(5)
        draw = lambda x: generator.normal(tf.shape(x))
    run = sampler(draw, noise(COUNT), opset)
    (first,), (second,) = run(), run()
    assert distance(first, noise(COUNT)) < 0.03
    assert np.mean(first == second) < 0.01


def test_new_numbers_are_told():
    source = Row("draw", lambda x: x + random.normal([2]), 0.0).source(False)[1]
    assert "random numbers" in translate(source, 18, ONNXRUNTIME).model.notes[0]
