import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from covering import covers, covers_each
from graphs import assert_same, checked_session, op_counts
from oracle import Fixed, Row, convert, noise, table

X = noise(5, 2, 3)
STEPS, STATE = Fixed(X, [None, None, 3]), Fixed(noise(2, 4), [None, 4])
PEEPHOLES = {name: noise(4, seed=seed) for seed, name in enumerate(["wci", "wcf", "wco"])}
LSTM = {"w": noise(7, 16), "b": noise(16), **PEEPHOLES}
GRU = {"w_ru": noise(7, 8), "w_c": noise(7, 4), "b_ru": noise(8), "b_c": noise(4)}


def lstm_cell(**attrs):
    return lambda x, h: tf.raw_ops.LSTMBlockCell(x=x[0], cs_prev=-h, h_prev=h, **LSTM, **attrs)


def block_lstm(op, **attrs):
    """Only the two states are defined after the last step."""

    def function(x, h, count):
        outputs = op(seq_len_max=count, x=x, cs_prev=-h, h_prev=h, **LSTM, **attrs)
        return outputs.cs, outputs.h

    return function


def whole_block_lstm(x, h):
    count = tf.shape(x, tf.int64)[0]
    return tf.raw_ops.BlockLSTMV2(seq_len_max=count, x=x, cs_prev=-h, h_prev=h, **LSTM).h


def gru_cell(x, h):
    return tf.raw_ops.GRUBlockCell(x=x, h_prev=h, **GRU)


ROWS = [
    Row("lstm_cell", lstm_cell(), STEPS, STATE),
    Row("lstm_cell_with_all", lstm_cell(forget_bias=0.5, cell_clip=0.3, use_peephole=True), STEPS, STATE),
    Row(
        "block_lstm",
        block_lstm(tf.raw_ops.BlockLSTM, use_peephole=True),
        STEPS,
        STATE,
        np.int64(3),
        more=[(X, STATE, np.int64(n)) for n in (0, 5)],
    ),
    Row("block_lstm_v2", block_lstm(tf.raw_ops.BlockLSTMV2), STEPS, STATE, np.int64(4)),
    Row("block_lstm_as_one_node", whole_block_lstm, STEPS, STATE, counts={"LSTM": 1, "Loop": 0}),
    Row("gru_cell", lambda x, h: gru_cell(x[0], h), STEPS, STATE),
    Row(
        "gru_cell_in_a_loop",
        lambda x, h: tf.scan(lambda h, x: gru_cell(x, h).h, x, h),
        STEPS,
        STATE,
        counts={"GRU": 1, "Loop": 0},
    ),
]

test_rows = table(ROWS)


def run(function, opset, *inputs):
    """Convert and run what TensorFlow can run only on a GPU."""
    encoded = convert(Row("", function, *inputs).source(is_dynamic=True)[1], opset)
    feed = {f"x{i}": item.array for i, item in enumerate(inputs)}
    names = [i.name for i in checked_session(encoded).get_inputs()]
    return checked_session(encoded).run(None, dict(zip(names, feed.values()))), op_counts(encoded)


def keras_layer(kind, size, seed=0, **options):
    layer = kind(4, return_sequences=True, return_state=True, **options)
    layer.build((None, None, size))
    layer.set_weights([noise(*weight.shape, seed=seed) * 0.5 for weight in layer.weights])
    return layer


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@covers("CudnnRNNV3")
def test_what_keras_exports_on_a_gpu(kind, is_masked, opset, monkeypatch):
    monkeypatch.setattr(
        tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": True, "is_rocm_build": False}
    )
    layer = keras_layer(getattr(keras.layers, kind), 3, go_backwards=is_masked, zero_output_for_mask=True)
    x, h, mask = noise(2, 5, 3), STATE.array, np.arange(5) < np.c_[[5, 2]] if is_masked else None
    weights = layer.get_weights()
    states = lambda h: [h, -h] if kind == "LSTM" else [h]

    def on_a_gpu(x, h):
        kernel = getattr(rnn, f"_cudnn_{kind.lower()}")
        return kernel(x, *states(h), *map(tf.constant, weights), mask, False, is_masked, True)[1:]

    found, counts = run(on_a_gpu, opset, Fixed(x, [None, None, 3]), STATE)
    expected = layer(x, initial_state=states(tf.constant(h)), mask=mask)
    assert_same(found, [y.numpy() for y in expected])
    assert counts[kind] == 1


@covers_each("op", {f"CudnnRNN{v}": f"CudnnRNN{v} CudnnRNNCanonicalToParams{v}" for v in ("", "V2")})
def test_two_bidirectional_layers(op, opset):
    options = [{"size": size, "go_backwards": back} for size in (3, 8) for back in (False, True)]
    layers = [
        keras_layer(keras.layers.SimpleRNN, seed=n, activation="relu", **o) for n, o in enumerate(options)
    ]
    weights = [matrix.T for layer in layers for matrix in layer.get_weights()[:2]]
    biases = [layer.get_weights()[2] * share for layer in layers for share in (0.25, 0.75)]
    h = noise(4, 2, 4)

    def on_a_gpu(x, h):
        pack = (
            tf.raw_ops.CudnnRNNCanonicalToParams
            if op == "CudnnRNN"
            else tf.raw_ops.CudnnRNNCanonicalToParamsV2
        )
        attrs = {"rnn_mode": "rnn_relu", "direction": "bidirectional"}
        parameters = pack(num_layers=2, num_units=4, input_size=3, weights=weights, biases=biases, **attrs)
        return getattr(tf.raw_ops, op)(input=x, input_h=h, input_c=0.0, params=parameters, **attrs)[:2]

    y, finals = X.transpose(1, 0, 2), []
    for n in (0, 2):
        (forward, first), (backward, second) = (layers[k](y, [tf.constant(h[k])]) for k in (n, n + 1))
        y, finals = np.concatenate([forward, backward[:, ::-1]], 2), [*finals, first, second]
    found, _ = run(on_a_gpu, opset, STEPS, Fixed(h, [4, None, 4]))
    assert_same(found, [y.transpose(1, 0, 2), np.stack(finals)])
