"""OpenCV's DNN module, with the engine of OpenCV 5."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node
from flow2onnx.rewrite import Rewritten, Rules
from flow2onnx.targets.lowerings.branches import both_branches
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Target
from flow2onnx.targets.unshared_dequantizers import unshare_dequantizers

_rules = Rules()


@_rules.rule("If")
def image_without_if(b: Builder, node: Node) -> Rewritten:
    """OpenCV keeps images in a layout of its own, and loses track of it at an If that has no convolution."""
    gives_image = any(len(output.known_shape or ()) == 4 for output in node.outputs)
    return both_branches(b, node) if gives_image else None


OPENCV = Target(
    name="opencv",
    tables=(support_table("opencv"),),
    last_edits=(unshare_dequantizers,),
    rules=_rules,
    runners=("flow2onnx.verify.runners.opencv",),
)
