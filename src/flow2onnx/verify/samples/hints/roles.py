"""Telling an input's roles from the ops that use it. `spec.Role` says what each role means."""

import re
from collections.abc import Iterator

import numpy as np

from flow2onnx.source.graph import Ref, SourceNode
from flow2onnx.verify.samples.hints.comparisons import compares_two_dims, is_asserted, picks_dims
from flow2onnx.verify.samples.hints.op_groups import COMPARISONS, SUPPRESSIONS, cast_kind, rounds_to_integer
from flow2onnx.verify.samples.hints.uses import Use, Uses
from flow2onnx.verify.samples.spec import Role

# The role of an input that is an operand of an op, by the op and the operand's position.
_OPERAND_ROLES = {
    ("Reshape", 1): Role.SHAPE,
    ("CropAndResize", 1): Role.FRACTIONS,
    ("StringSplit", 0): Role.SENTENCES,
    ("StringSplitV2", 0): Role.SENTENCES,
    ("StringToNumber", 0): Role.NUMERALS,
    ("RealDiv", 1): Role.DIVISOR,
    ("RaggedTensorToTensor", 3): Role.ROW_SPLITS,
    ("RaggedTensorToSparse", 0): Role.ROW_SPLITS,
    ("RaggedTensorToVariant", 0): Role.ROW_SPLITS,
    ("RaggedGather", 0): Role.ROW_SPLITS,
    ("SpaceToBatchND", 2): Role.PAD_AMOUNTS,
    ("BatchToSpaceND", 2): Role.PAD_AMOUNTS,
    ("Pad", 1): Role.PAD_AMOUNTS,
    ("PadV2", 1): Role.PAD_AMOUNTS,
    ("LowerBound", 0): Role.SORTED,
    ("UpperBound", 0): Role.SORTED,
    **{(f"Segment{kind}", 1): Role.SORTED for kind in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{(f"SparseSegment{kind}", 2): Role.SORTED for kind in ("Sum", "Mean", "SqrtN")},
    **{(op, 0): Role.BOXES for op in SUPPRESSIONS},
    **{(op, 1): Role.FRACTIONS for op in SUPPRESSIONS},
}
# The role of an input that is the first operand of an op whose name matches.
_FIRST_OPERAND_ROLES = {
    Role.IMAGE: re.compile("^Resize|Conv2D|^CropAndResize"),
    Role.RESIZED: re.compile("^Resize"),
    Role.SUMMED: re.compile(
        "^(Sum|Mean|Cumsum|EuclideanNorm|L2Loss|Reduce(Sum|Mean|L2)|CumSum|GlobalAveragePool)$"
    ),
}
# These treat integers as labels, whose every bit counts.
_TAKES_IDS = re.compile("Mod$|^FloorDiv$|^Bitwise|Shift$|^AsString$|^LookupTableFind|^Unique|Cross|Equal$")
# These take the size of a tensor, or a number of iterations.
_TAKES_SIZES = re.compile("^(Range|Fill|Tile|LoopCond|(Stateless)?While|Resize.*)$")
_MIXES_FEATURES = re.compile("Conv|MatMul|Gemm|Einsum")
_SIZE_ARITHMETIC = frozenset(
    "StridedSlice Unpack Pack Cast Identity Mul RealDiv Sub AddV2 Maximum Minimum".split()
)
_LEAST_MASK_SCALE = 1e3  # A term of this size is added to scores in order to rule some of them out.
_MOST_CHANNELS = 4
_PIXEL_RANGE = (50, 257)  # The constants that normalize pixels, such as 255, 127.5 and 58.4, lie in between.
_FIRST_SUPPRESSION_THRESHOLD = 4  # From this operand on, a suppression takes only thresholds and the like.


def roles_of(uses: Uses, use: Use) -> Iterator[Role]:
    """Yield the roles that one use of an input gives to it."""
    node, position, op = use.node, use.position, use.node.op
    operand_role = _OPERAND_ROLES.get((op, position))
    if operand_role and (use.is_direct or operand_role is Role.BOXES):  # Scaled boxes are still boxes.
        yield operand_role
    if position == 0:
        yield from (role for role, pattern in _FIRST_OPERAND_ROLES.items() if pattern.search(op))
    if mask_role := _mask_role(uses, use):
        yield mask_role
    if use.is_direct:
        yield from _roles_of_direct_use(uses, use)
    if op == "Shape":
        yield from _roles_of_shape(uses, node)
    if _TAKES_IDS.search(op) and not is_asserted(uses, node):
        yield Role.IDS
    if _TAKES_SIZES.search(op) and (position > 0 or op in ("Range", "Fill")):
        yield Role.SIZE


def _roles_of_direct_use(uses: Uses, use: Use) -> Iterator[Role]:
    """Yield the roles that hold only if the op gets the input's values unscaled."""
    node, op = use.node, use.node.op
    if op == "Cast":
        yield Role.CAST_TO_INTEGER if cast_kind(node) in "iu" else Role.CAST_TO_NUMBER
    if _scales_pixels(uses, use):
        yield Role.PIXELS
    if op in COMPARISONS and uses.constant(node, use.other_position) is None:
        yield Role.THRESHOLD
    if op in SUPPRESSIONS and use.position >= _FIRST_SUPPRESSION_THRESHOLD:
        yield Role.THRESHOLD


def _roles_of_shape(uses: Uses, shape: SourceNode) -> Iterator[Role]:
    """Yield the roles that follow from what the graph does with the result of an input's Shape op."""
    arithmetic = uses.downstream(shape.name, lambda node: node.op in _SIZE_ARITHMETIC)
    if any(map(rounds_to_integer, arithmetic)):
        yield Role.ROUNDED_SIZE
    if any(compares_two_dims(uses, node) for node in uses.downstream(shape.name, picks_dims)):
        yield Role.DIMS_COMPARED


def _mask_role(uses: Uses, use: Use) -> Role | None:
    """Recognize a mask that is multiplied by a huge number, and added to scores.

    `(1 - x) * -1e9` arrives with scale 1e9 and offset -1e9. It vanishes where x is 1, so 1 keeps a position.
    `x * -1e9` arrives with scale -1e9 and no offset, so 1 drops a position.
    """
    op = use.node.op
    if op not in ("Add", "AddV2", "Sub") or abs(use.scale) < _LEAST_MASK_SCALE:
        return None
    if uses.number(use.node, use.other_position) is not None:  # This adds a number, and no scores.
        return None
    if use.offset == -use.scale:
        return Role.KEEP_MASK
    is_subtracted = op == "Sub" and use.position == 1
    added_scale = -use.scale if is_subtracted else use.scale
    return Role.DROP_MASK if use.offset == 0 and added_scale < 0 else None


def _scales_pixels(uses: Uses, use: Use) -> bool:
    """Tell whether the op normalizes pixels, as in `x / 255`, `x * (1 / 127.5)` or `x - [124, 117, 104]`."""
    if use.node.op not in ("Mul", "RealDiv", "Div", "Sub"):
        return False
    constant = uses.constant(use.node, use.other_position)
    if constant is None or constant.size > _MOST_CHANNELS or constant.dtype.kind != "f":
        return False
    size = float(np.abs(constant).max())
    low, high = _PIXEL_RANGE
    if use.node.op == "Mul":
        return 1 / high < size < 1 / low
    return low < size < high


def sets_sizes(uses: Uses, ref: Ref) -> bool:
    """Tell whether a float scalar leads to the size of a tensor, or to a number of iterations.

    An example is the scale factor of an image pyramid. Noise in its place could make an empty image or an
    endless loop. What lies behind a convolution or a product is computed from data, and does not count.
    """
    reached = uses.downstream(ref.node, lambda node: not _MIXES_FEATURES.search(node.op))
    becomes_a_count = any(rounds_to_integer(node) or node.op == "LoopCond" for node in reached)
    return becomes_a_count and any(_TAKES_SIZES.search(node.op) for node in reached)


def divides_a_prediction(uses: Uses, use: Use) -> bool:
    """Tell whether an input divides values that a convolution or a product has computed.

    If it also sets sizes, it is a speed: a voice divides the predicted length of each phoneme by it. Noise in
    its place is often near zero, which makes minutes of sound, or negative, which makes all lengths equal.
    """
    if use.node.op not in ("Div", "RealDiv") or use.position != 1 or not use.is_direct:
        return False
    layers = [node.name for node in uses.nodes.values() if _MIXES_FEATURES.search(node.op)]
    predictions = uses.downstream(layers, lambda node: node.op not in ("Shape", "Size"))
    return use.node.inputs[0].node in {*layers, *(node.name for node in predictions)}
