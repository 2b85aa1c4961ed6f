"""Equal forms that onnxruntime runs faster on an x86 CPU. Only `--target onnxruntime` alone writes them.

They may be slower in other runtimes, and would hide layers from `--precision`. So they are the last edit of
the lowering, and change only float32 nodes. A convolution must also have float32 constants as its weights.
"""

from flow2onnx.builder import Builder
from flow2onnx.targets.onnxruntime.fast_forms.images import declare_equal_shapes, keep_images_blocked
from flow2onnx.targets.onnxruntime.fast_forms.subsampling import fold_subsampling
from flow2onnx.targets.onnxruntime.fast_forms.transformers import speed_up_transformers
from flow2onnx.targets.onnxruntime.fast_forms.whole_blocks import fill_channel_blocks


def write_fast_forms(b: Builder) -> None:
    """Rewrite a model that is otherwise lowered. One without the layers in question is not walked again."""
    ops = {node.op for node in b.model.graph.walk()}
    if ops & {"LayerNormalization", "Softmax"}:
        speed_up_transformers(b)
    if "Conv" in ops:
        fold_subsampling(b)
        fill_channel_blocks(b)
        keep_images_blocked(b)
        declare_equal_shapes(b)
