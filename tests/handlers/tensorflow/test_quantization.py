"""Fake quantization, and quantizing to integers, against TensorFlow."""

from functools import partial

import numpy as np
import tensorflow as tf

from covering import covers
from flow2onnx.readers.graphdef.reader import read_graph_def
from graphs import assert_same, checked_session
from oracle import Fixed, Row, convert, noise, table

Q, RAW = tf.quantization, tf.raw_ops
# Full of ties for the ranges that people set by hand.
ROUND = (
    np.append(np.arange(-200, 196, dtype=np.float32) / 16, [np.inf, -np.inf, 1e9, -0.0])
    .astype("f")
    .reshape(-1, 4)
)
NOISE = noise(12, 4) * 2
LOW, HIGH = np.float32([-1, 0, 0.5, -6]), np.float32([1, 0, 3, -2])
LEARNED = np.float32([1.2345678, 2.7182817, 0.5772157, 3.1415927])
PAIR = {"QuantizeLinear": 1, "DequantizeLinear": 1}
ONLY_THE_PAIR = PAIR | dict.fromkeys(["Floor", "Round", "Mul", "Clip"], 0)
scaled = Q.quantize_and_dequantize_v2


def there_and_back(x, low, high, dtype, round_mode="HALF_AWAY_FROM_ZERO", **attrs):
    q, *ends = RAW.QuantizeV2(input=x, min_range=low, max_range=high, T=dtype, round_mode=round_mode, **attrs)
    plain = tf.bitcast(q, dtype.name[1:])
    return plain, *ends, RAW.Dequantize(input=q, min_range=ends[0], max_range=ends[1], **attrs)


def uniform(x, scales, zero_points, dtype=tf.qint8, axis=-1):
    attrs = {"scales": scales, "zero_points": zero_points, "quantization_axis": axis}
    attrs |= {"quantization_min_val": -100, "quantization_max_val": 127}
    return RAW.UniformDequantize(
        input=RAW.UniformQuantize(input=x, Tout=dtype, **attrs), Tout=tf.float32, **attrs
    )


def trained_layer(x):
    x = Q.fake_quant_with_min_max_vars(x, -LEARNED[0], LEARNED[1])
    return x @ Q.fake_quant_with_min_max_vars_per_channel(noise(4, 4), -LEARNED, LEARNED, narrow_range=True)


ROWS = [
    Row("args", Q.fake_quant_with_min_max_args, ROUND, counts=PAIR),
    *(
        Row(
            f"args_{low}_{high}_{bits}_{narrow}",
            partial(Q.fake_quant_with_min_max_args, min=low, max=high, num_bits=bits, narrow_range=narrow),
            ROUND,
        )
        for low, high, bits, narrow in [
            (0, 255, 8, False),
            (0, 6, 8, True),
            (-1, 2, 3, False),
            (2, 9, 16, False),
            (-8, -1, 4, True),
        ]
    ),
    Row("args_then_a_slice", lambda x: Q.fake_quant_with_min_max_args(x, 0.21, 2.71, 4)[1:], NOISE),
    Row("vars", lambda x: Q.fake_quant_with_min_max_vars(x, -3.0, 4.5, 4), ROUND),
    Row(
        "vars_learned",
        lambda x: Q.fake_quant_with_min_max_vars(x, -LEARNED[0], LEARNED[1]),
        NOISE,
        counts=ONLY_THE_PAIR,
    ),
    Row(
        "vars_learned_narrow",
        lambda x: Q.fake_quant_with_min_max_vars(x, -LEARNED[0], LEARNED[1], 5, True),
        NOISE,
        counts=PAIR,
    ),
    Row("vars_void", lambda x: Q.fake_quant_with_min_max_vars(x, 0.0, 0.0), NOISE),
    Row(
        "vars_fed",
        Q.fake_quant_with_min_max_vars,
        ROUND,
        -6.0,
        6.0,
        more=[(NOISE, 0.0, 0.0), (NOISE[:0], 1.0, 2.0)],
    ),
    Row("per_channel", lambda x: Q.fake_quant_with_min_max_vars_per_channel(x, LOW, HIGH), ROUND),
    Row("per_channel_fed", Q.fake_quant_with_min_max_vars_per_channel, ROUND.reshape(2, 5, 10, 4), LOW, HIGH),
    Row(
        "per_channel_learned",
        lambda x: Q.fake_quant_with_min_max_vars_per_channel(x, 0 * LEARNED, LEARNED),
        NOISE,
        min_opset=13,
        counts=ONLY_THE_PAIR,
    ),
    Row(
        "trained_layer",
        trained_layer,
        Fixed(NOISE, [None, 4]),
        min_opset=13,
        counts={"QuantizeLinear": 1, "DequantizeLinear": 2},
    ),
    Row(
        "scaled_learned",
        lambda x: scaled(x, -LEARNED[1], LEARNED[1], range_given=True),
        NOISE,
        counts=ONLY_THE_PAIR,
    ),
    *(
        Row(
            f"scaled_{'_'.join(map(str, attrs.values()))}",
            lambda x, attrs=attrs: scaled(x, -2.0, 3.0, range_given=True, **attrs),
            ROUND,
        )
        for attrs in (
            {},
            {"round_mode": "HALF_UP", "num_bits": 3},
            {"signed_input": False},
            {"narrow_range": True, "num_bits": 12},
        )
    ),
    Row(
        "scaled_along_an_axis",
        lambda x: RAW.QuantizeAndDequantizeV3(input=x, input_min=LOW, input_max=HIGH, num_bits=8, axis=1),
        ROUND.reshape(-1, 4, 2),
    ),
    Row("scaled_to_the_data", lambda x: scaled(x, 0.0, 0.0), NOISE, more=[[NOISE * 0], [abs(NOISE)]]),
    Row("scaled_to_each_row", lambda x: scaled(x, LOW, HIGH, axis=0, signed_input=False), NOISE[:4]),
    Row(
        "scaled_weights", lambda x: x * scaled(NOISE, 0.0, 0.0), Fixed(NOISE), counts={"DequantizeLinear": 1}
    ),
    Row("scaled_float64", lambda x: scaled(x, -2.0, 3.0, range_given=True), NOISE.astype(np.float64)),
    Row("scaled_float16", lambda x: scaled(x, -2.0, 3.0), NOISE.astype(np.float16), refused="float32"),
    Row(
        "scaled_v2",
        lambda x, low, high: RAW.QuantizeAndDequantizeV2(
            input=x, input_min=low, input_max=high, range_given=True
        ),
        ROUND,
        -4.0,
        1.0,
    ),
    Row(
        "scaled_v3",
        lambda x: RAW.QuantizeAndDequantizeV3(input=x, input_min=-1.0, input_max=2.0, num_bits=5),
        ROUND,
    ),
    *(  # oneDNN breaks the ties of MIN_FIRST otherwise than TensorFlow's own kernel
        Row(
            f"{mode}_{dtype.name}",
            partial(there_and_back, dtype=dtype, mode=mode),
            NOISE if mode == "MIN_FIRST" else ROUND[:-1],
            -5.0,
            7.75,
            more=[(NOISE, 1.0, 3.0), (NOISE, 0.0, 0.0)],
        )
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        for dtype in (tf.qint8, tf.quint8, tf.qint16)
    ),
    Row(
        "SCALED_to_even",
        partial(there_and_back, dtype=tf.qint8, mode="SCALED", round_mode="HALF_TO_EVEN", narrow_range=True),
        ROUND,
        -15.875,
        2.0,
    ),
    *(
        Row(
            f"{mode}_along_an_axis",
            partial(there_and_back, dtype=tf.qint8, mode=mode, axis=1),
            NOISE.reshape(3, 4, 4),
            LOW,
            HIGH,
        )
        for mode in ("MIN_COMBINED", "SCALED")
    ),
    Row("qint32", partial(there_and_back, dtype=tf.qint32), NOISE, -1.0, 1.0, refused="8 or 16 bits"),
    Row("uniform", uniform, ROUND[:-1], 0.125, 3),
    Row(
        "uniform_along_an_axis",
        partial(uniform, dtype=tf.qint32, axis=0),
        NOISE[:4],
        LEARNED / 50,
        [0, 1, -9, 4],
    ),
]
test_rows = table(ROWS)


@covers("QuantizeAndDequantize")
def test_the_first_version_in_a_graph_of_its_time(opset):
    graph_def = tf.compat.v1.GraphDef(versions={"producer": 21})
    x = graph_def.node.add(name="x", op="Placeholder")
    y = graph_def.node.add(name="y", op="QuantizeAndDequantize", input=["x"])
    x.attr["dtype"].type = y.attr["T"].type = tf.float32.as_datatype_enum
    y.attr["range_given"].b, y.attr["input_min"].f, y.attr["input_max"].f = True, -2, 3
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        wanted = session.run(["y:0"], {"x:0": ROUND})
    source = read_graph_def(graph_def.SerializeToString(), ["x:0[-1,4]"], ["y:0"])
    assert_same(checked_session(convert(source, opset)).run(None, {"x:0": ROUND}), wanted)


def test_min_first_rounds_once_as_onednn_does():
    """The values are those of TensorFlow with oneDNN. Without it, TensorFlow gives 60, 118 and 175."""
    function = lambda x: there_and_back(x, -2.3, 3.1, tf.quint8, mode="MIN_FIRST")[0]
    x = np.array([-1.042, 0.185, 1.39, -9, 9], np.float32)
    session = checked_session(convert(Row("min_first", function, x).source(False)[1], 18))
    assert session.run(None, {"x0:0": x})[0].tolist() == [59, 117, 174, 0, 255]
