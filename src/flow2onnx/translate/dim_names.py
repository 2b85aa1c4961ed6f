"""Making up readable names for the dynamic dims of a model's inputs.

TensorFlow has no names for dims, so they are guessed from the rank: [None, None, None, 3] becomes
[batch, height, width, 3]. In ONNX, two dims with the same name are equal, which the source does not promise.
So if several inputs have dynamic dims, each puts its own name in front: `image_batch`, `mask_batch`. Once the
graph is built, `dim_labels.py` finds those that are equal after all.
"""

import re
from collections.abc import Sequence

from flow2onnx.source.graph import SourceInput

BATCH, SEQUENCE = "batch", "sequence"
_AXIS_NAMES = {
    2: (BATCH, "length"),
    3: (BATCH, "length", "channels"),
    4: (BATCH, "height", "width", "channels"),
    5: (BATCH, "depth", "height", "width", "channels"),
}


def shapes_with_names(inputs: Sequence[SourceInput]) -> list[list[int | str] | None]:
    """Return each input's shape with a name of its own for each dynamic dim that has none yet."""
    dynamic = [given for given in inputs if not all(isinstance(dim, int) for dim in given.shape or ())]
    taken = {dim for given in inputs for dim in given.shape or () if isinstance(dim, str)}
    prefixes: set[str] = set()
    shapes: list[list[int | str] | None] = []
    for given in inputs:
        prefix = ""
        if len(dynamic) > 1:
            prefix = unlike(as_identifier(given.name) + "_", prefixes)
            prefixes.add(prefix)
        named = zip(given.shape or (), axis_names(given))
        dims = [unlike(prefix + name, taken) if dim is None else dim for dim, name in named]
        shapes.append(None if given.shape is None else dims)
    return shapes


def is_per_token(given: SourceInput) -> bool:
    """Tell whether an input looks like ids or a padding mask: a matrix of integers or booleans.

    The shape [None, 1] does not count, since it holds one value for each sample.
    """
    return given.dtype.kind in "iub" and len(given.shape or ()) == 2 and given.shape != (None, 1)


def axis_names(given: SourceInput) -> Sequence[str]:
    """Guess a name for each axis. An image whose dim 1 is fixed and whose last is not has channels first."""
    if is_per_token(given):
        return BATCH, SEQUENCE
    shape = given.shape or ()
    names = _AXIS_NAMES.get(len(shape)) or (BATCH, *(f"dim{axis}" for axis in range(1, len(shape))))
    is_channels_first = len(shape) > 3 and isinstance(shape[1], int) and not isinstance(shape[-1], int)
    return (names[0], names[-1], *names[1:-1]) if is_channels_first else names


def as_identifier(tensor_name: str) -> str:
    """Return a tensor's name as it can stand in the name of a dim: `past.0/key:0` becomes `past_0_key`."""
    return re.sub(r"\W", "_", tensor_name.removesuffix(":0"))


def unlike(name: str, taken: set[str]) -> str:
    """Return the name, with as many underscores after it as it needs to differ from all that are taken."""
    while name in taken:
        name += "_"
    return name
