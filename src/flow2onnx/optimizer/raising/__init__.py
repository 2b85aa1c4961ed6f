"""Rules that raise what StableHLO spells out to ONNX's ops, in which the other passes find patterns.

StableHLO has no softmax, no mean, no average pool and no activation: JAX writes each as arithmetic.
"""

from flow2onnx.optimizer.raising.activations import raise_activations
from flow2onnx.optimizer.raising.batched import undo_batching
from flow2onnx.optimizer.raising.images import raise_images
from flow2onnx.optimizer.raising.statistics import raise_statistics
from flow2onnx.rewrite import Rules

raise_spelled_out_ops = Rules(raise_activations, raise_statistics, raise_images, undo_batching)
