"""A Loop whose rounds are the steps of an LSTM, a GRU or a simple RNN becomes that one node."""

from flow2onnx.builder import Builder
from flow2onnx.optimizer.fusions.recurrent.directions import cancel_flips, join_directions, pair_directions
from flow2onnx.optimizer.fusions.recurrent.loops import replace_loops
from flow2onnx.rewrite import Rules


def fuse_recurrent_layers(b: Builder) -> None:
    if any(node.op == "Loop" for node in b.model.graph.walk()):
        Rules(replace_loops, cancel_flips)(b)
        pair_directions(b, b.model.graph)
        join_directions(b)
