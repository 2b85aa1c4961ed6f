import numpy as np
import pytest
import tensorflow as tf

import flow2onnx
from graphs import assert_same, checked_session
from oracle import noise


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_spectrum_is_verified_as_its_parts(is_saved, tmp_path):
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": tf.signal.rfft(x)}, [tf.TensorSpec([None, 8], name="x")])
    tf.saved_model.save(module, tmp_path / "model", module.serve)
    options = {"output_path": tmp_path / "out.onnx", "require_verified": True}
    if is_saved:
        flow2onnx.from_saved_model(tmp_path / "model", **options)
    else:
        flow2onnx.from_function(module.serve, module.serve.input_signature, **options)
    spectrum = np.fft.rfft(noise(2, 8)).astype(np.complex64)
    found = checked_session((tmp_path / "out.onnx").read_bytes()).run(None, {"x": noise(2, 8)})
    assert_same(found, [np.stack([spectrum.real, spectrum.imag], -1)])
