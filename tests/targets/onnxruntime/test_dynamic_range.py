import numpy as np

from graphs import assert_same, built, checked_session, finished, op_counts, weights

X = weights(2, 9, 32)


def dense(b, x, seed):
    steps = np.int8(weights(32, 32, seed=seed) * 25)
    return x @ b.op("DequantizeLinear", steps, np.full(32, 0.01, np.float32), axis=1)


def attention(b, x):
    query, key, value = (dense(b, x, seed) for seed in range(3))
    return dense(b, b.op("Softmax", query @ b.transpose(key, [0, 2, 1])) @ value, 3)


def test_the_runtimes_optimizer_leaves_attention_exact():
    encoded = finished(built(attention, X.shape))
    assert (op_counts(encoded)["DequantizeLinear"], op_counts(encoded)["Cast"]) == (0, 4)
    results = (checked_session(encoded, optimized=flag).run(None, {"x0": X}) for flag in (True, False))
    assert_same(*results)


def test_a_classifier_keeps_its_integer_weights():
    encoded = finished(built(lambda b, x: b.op("Softmax", dense(b, dense(b, x, 0), 1)), X.shape))
    assert op_counts(encoded)["DequantizeLinear"] == 2
