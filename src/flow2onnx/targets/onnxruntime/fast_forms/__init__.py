"""Rewrites layers into equivalent forms that onnxruntime runs faster on an x86 CPU.

The forms may be slower in other runtimes. So they are written only if onnxruntime is the only `--target`,
without a version or with the newest one. They would also hide layers from `--precision`, so they are the last
edit of the lowering. They change only float32 nodes, and only convolutions with float32 constants as weights.
"""

from flow2onnx.builder import Builder
from flow2onnx.targets.onnxruntime.fast_forms.images import declare_equal_shapes, keep_images_blocked
from flow2onnx.targets.onnxruntime.fast_forms.steps import speed_up_step
from flow2onnx.targets.onnxruntime.fast_forms.subsampling import fold_subsampling
from flow2onnx.targets.onnxruntime.fast_forms.transformers import speed_up_transformers
from flow2onnx.targets.onnxruntime.fast_forms.whole_blocks import fill_channel_blocks
from flow2onnx.targets.onnxruntime.group_query_attention import GROUP_QUERY_ATTENTION


def write_fast_forms(b: Builder) -> None:
    """Apply the rewrites to a lowered model. Each group is skipped if the model lacks the ops it needs."""
    ops = {node.op for node in b.model.graph.walk()}
    if ops & {"LayerNormalization", "Softmax"}:
        speed_up_transformers(b)
    if GROUP_QUERY_ATTENTION in ops:
        speed_up_step(b)
    if "Conv" in ops:
        fold_subsampling(b)
        fill_channel_blocks(b)
        keep_images_blocked(b)
        declare_equal_shapes(b)
