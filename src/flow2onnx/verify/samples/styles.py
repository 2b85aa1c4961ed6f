"""The styles in which an input's values can be drawn, and which of them suit which input.

A float input that holds plain data takes the style that all such inputs of a sample share, so that one
sample is noise throughout and the next is like a photo. Any other input has *own styles*: a list of guesses
at what it must hold, which the sampler tries until the source accepts one. `values.py` draws the arrays.
"""

from collections.abc import Sequence
from enum import Enum, auto

from flow2onnx.verify.samples.spec import InputSpec, Role


class Style(Enum):
    """A way to draw the values of one array."""

    # Floats that are data.
    NORMAL = auto()  # White noise of unit variance.
    LARGE = auto()  # The same times 8, which reaches the bounds of clips.
    SMALL = auto()  # The same times 0.02, which shows a wrong epsilon.
    UNIT = auto()  # Uniform between 0.02 and 1, which even a logarithm takes.
    TEXTURE = auto()  # Patches and tints.
    PIXELS = auto()  # A texture between 0 and 255.
    PHOTO = auto()  # A texture between 0 and 255 if the graph scales pixels, and else between 0 and 1.

    # A float scalar that sets the sizes of tensors.
    SIDE_LENGTH = auto()  # Such as the smallest face that a detector looks for.
    RATIO = auto()  # Such as the factor between two levels of an image pyramid.
    FAST = auto()  # A speed of about 2, which keeps a generated sound short, while its lengths still vary.
    FASTEST = auto()  # A speed of about 10, for a long input.

    # Integers of a form that the graph asks for.
    INDICES = auto()  # Rows of a table, with many zeros and with the last row.
    NONZERO_INDICES = auto()  # The same without 0, which often stands for padding.
    KEYS = auto()  # Mostly keys of a lookup table.
    KEEP_MASK = auto()  # Rows of ones that end in zeros.
    DROP_MASK = auto()  # Rows of zeros that end in ones.
    ROW_SPLITS = auto()
    SHAPE = auto()  # Factors of the number of elements in the largest other input.
    FULL_RANGE = auto()  # A texture over all values of the integer type.

    # Integers about which the graph tells nothing. INTEGER_RANGES defines them.
    POSITIVE = auto()
    SIGNED = auto()
    COUNTS = auto()
    FACTORS = auto()
    BITS = auto()
    ZERO = auto()
    ONE = auto()
    LARGER = auto()

    # A boolean scalar.
    TRUE = auto()
    FALSE = auto()


# The shared style of each ordinary sample, in order. Most checks need only the first five.
SAMPLE_STYLES = (
    Style.NORMAL,
    Style.TEXTURE,
    Style.LARGE,
    Style.SMALL,
    Style.UNIT,
    Style.PIXELS,
    Style.TEXTURE,
    Style.PIXELS,
)

# The lowest and the highest value of each plain style of integers, with the likeliest style first.
INTEGER_RANGES = {
    Style.POSITIVE: (1, 5),
    Style.SIGNED: (-9, 9),
    Style.COUNTS: (0, 2),
    Style.FACTORS: (1, 3),
    Style.BITS: (0, 1),
    Style.ZERO: (0, 0),
    Style.ONE: (1, 1),
    Style.LARGER: (6, 12),
}


def own_styles(spec: InputSpec, all_specs: Sequence[InputSpec]) -> list[Style]:
    """List the styles to try for an input, the likeliest first.

    The list is empty for a float that takes the sample's shared style, and for booleans and strings, which
    are always drawn in one way. The list of an integer input ends in all the plain ranges, in case the
    graph misled us.
    """
    if spec.dtype.kind == "f":
        if spec.has_role(Role.SPEED):
            return [Style.FAST, Style.RATIO, Style.POSITIVE, Style.LARGER]
        if spec.has_role(Role.SETS_SIZES):
            likeliest = Style.SIDE_LENGTH if spec.has_role(Role.DIVISOR) else Style.RATIO
            return [likeliest, Style.RATIO, Style.POSITIVE, Style.LARGER]
        if _mask_styles(spec) and not spec.quantization:
            return _mask_styles(spec)
        holds_ids = _is_looked_up(spec) and spec.has_role(Role.CAST_TO_INTEGER)
        if not holds_ids:
            return []
    elif spec.dtype.kind not in "iu":
        return []
    return list(dict.fromkeys([*_suggested_integer_styles(spec, all_specs), *INTEGER_RANGES]))


def _suggested_integer_styles(spec: InputSpec, all_specs: Sequence[InputSpec]) -> list[Style]:
    """Return the styles that the roles, the type and the rank of an input of whole numbers suggest."""
    if masks := _mask_styles(spec):
        return masks
    if spec.has_role(Role.ROW_SPLITS) and spec.rank == 1:
        return [Style.ROW_SPLITS]
    if _is_looked_up(spec):
        return [Style.INDICES if spec.hint.index_limit else Style.KEYS, Style.NONZERO_INDICES]
    if spec.has_role(Role.SHAPE):
        return [Style.SHAPE]
    if spec.has_role(Role.PAD_AMOUNTS):
        return [Style.COUNTS]
    # Narrow integers are pixels, sound or quantized values.
    if spec.dtype.itemsize == 1 or (spec.dtype.itemsize == 2 and spec.rank > 1):
        return [Style.FULL_RANGE]
    # What stands beside token ids, has their rank and is not looked up itself is most likely their mask.
    is_beside_ids = any(other.hint.index_limit and other.rank == spec.rank for other in all_specs)
    if is_beside_ids and spec.rank > 1:
        return [Style.KEEP_MASK]
    if spec.has_role(Role.CAST_TO_NUMBER) and spec.rank > 2:
        return [Style.PIXELS]
    return []


def _mask_styles(spec: InputSpec) -> list[Style]:
    """Return a style for each kind of mask that the graph uses the input as. A scalar is no mask."""
    styles = {Role.KEEP_MASK: Style.KEEP_MASK, Role.DROP_MASK: Style.DROP_MASK}
    return [style for role, style in styles.items() if spec.has_role(role) and spec.rank]


def _is_looked_up(spec: InputSpec) -> bool:
    return bool(spec.hint.index_limit or spec.hint.keys)
