"""The pass that replaces each layer of attention with one `FusedAttention` node, which the target spells.

`formulas/attention.py` defines that node. It is made early, while the layer still has the form that the
source gave it, and the target spells it in the optimizer's last pass.

- `merged_heads.py` first gives an axis of heads to a layer that has merged it into the batch.
- `pattern.py` finds a layer. `path.py` and `axes.py` follow its scores through any layout, and `masks.py`
  recognizes the ways to mask them.
- `heads.py` takes needless work off q and k, such as the repetition of shared heads.
- `shared_masks.py` lets layers that each build the same mask share one.

docs/attention.md describes the result for users.
"""

from flow2onnx.builder import Builder
from flow2onnx.optimizer.clean_up import clean_up
from flow2onnx.optimizer.reshapes import collapse_reshapes
from flow2onnx.optimizer.shape_arithmetic import shorten_shape_arithmetic
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.rewrite import Rules


def fuse_attention(b: Builder) -> None:
    """Replace each attention layer with one node, and clean up around those."""
    softmaxes = [node for node in b.model.graph.walk() if node.op == "Softmax" and node.is_known]
    if not any(len(node.output.known_shape or ()) >= 3 for node in softmaxes):
        return
    # Only a model that may have attention pays for these imports.
    from flow2onnx.optimizer.fusions.attention.heads import simplify_heads
    from flow2onnx.optimizer.fusions.attention.merged_heads import match_merged_heads, split_merged_heads
    from flow2onnx.optimizer.fusions.attention.path import path_through
    from flow2onnx.optimizer.fusions.attention.pattern import fuse_layers
    from flow2onnx.optimizer.fusions.attention.shared_masks import measure_at_inputs, sink_expands

    if not any(map(path_through, softmaxes)):
        return
    tidy = Rules(merge_transposes, collapse_reshapes, clean_up, shorten_shape_arithmetic)
    if any(match_merged_heads(node) for node in b.model.graph.walk() if node.op == "MatMul"):
        Rules(split_merged_heads, tidy)(b)
    paths = [path_through(node) for node in b.model.graph.walk() if node.output.made_by("Softmax")]
    scores = {value for path in paths if path for value in (*path.scores, *path.probabilities)}
    Rules(measure_at_inputs(b, scores), tidy, sink_expands)(b)
    if fuse_layers(b):
        Rules(tidy, simplify_heads)(b)
