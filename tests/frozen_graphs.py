"""Judging a reader without the translator: TensorFlow runs what was read."""

import numpy as np
import tensorflow as tf

from flow2onnx.readers.graphdef.export import to_graph_def


def run_frozen(model, feed):
    """The outputs of a source model by name, for inputs by name."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(to_graph_def(model)), name="")
        fetches = {name: str(ref) for name, ref in model.outputs.items()}
        return session.run(fetches, {str(source.ref): feed[source.name] for source in model.inputs})


def assert_computes(model, feed, expected):
    actual = run_frozen(model, feed)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-6, strict=True)


def ops_of(model):
    graphs = [model.nodes, *(function.nodes for function in model.functions.values())]
    return [node.op for graph in graphs for node in graph.values()]


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)
