import onnx

from flow2onnx.verify.instruments import messages
from graphs import built, finished, weights


def test_a_model_passes_through_unchanged():
    def build(b, x):
        return b.cond(b.reduce("Sum", x) > 0, lambda: [x @ weights(3, 300)], lambda: [x @ -weights(3, 300)])

    encoded = finished(built(build, ["n", 3]))
    partial = messages.ModelProto.FromString(encoded)
    assert partial.graph.node[-1].op_type == "If" and len(partial.graph.initializer) > 1
    assert onnx.load_from_string(partial.SerializeToString()) == onnx.load_from_string(encoded)
