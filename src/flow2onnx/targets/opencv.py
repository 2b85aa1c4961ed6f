"""OpenCV's DNN module, with the engine of OpenCV 5."""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Target
from flow2onnx.targets.traits import traits_of
from flow2onnx.targets.unshared_dequantizers import unshare_dequantizers

_rules = Rules()

# These cannot fail on the values of a branch that is not taken.
_HARMLESS = op_kinds.ELEMENTWISE | op_kinds.REDUCTIONS | {"BatchNormalization", "Squeeze", "Unsqueeze"}


@_rules.rule("If")
def both_branches(b: Builder, node: Node) -> Rewritten:
    """If(condition, an image, another)  ->  Where(condition, both), if the branches are cheap

    OpenCV keeps images in a layout of its own, and loses track of it at an If that has no convolution.
    """
    if not any(len(output.known_shape or ()) == 4 for output in node.outputs):
        return None
    inner = [each for branch in node.subgraphs for each in branch.walk()]
    if any(
        each.op not in _HARMLESS or (each.op in ("Div", "Mod") and each.output.dtype.kind != "f")
        for each in inner
    ):
        return NoMatch("a branch is costly, or may fail")
    if "branches of different shapes" in traits_of(node):
        return NoMatch("the branches have different shapes")
    results = [b.inline(node.attrs[name]) for name in ("then_branch", "else_branch")]
    return [b.where(b.reshape(node[0], []), *pair) for pair in zip(*results)]


OPENCV = Target(
    name="opencv",
    tables=(support_table("opencv"),),
    last_edits=(unshare_dequantizers,),
    rules=_rules,
    runners=("flow2onnx.verify.runners.opencv",),
)
