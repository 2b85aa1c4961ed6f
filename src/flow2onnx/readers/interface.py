"""Reading the names and shapes that the user gives for inputs and outputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from flow2onnx.errors import UsageError
from flow2onnx.readers.reachability import pruned
from flow2onnx.readers.source import InputShape, SourceModel

_DIM_NAME = r"[A-Za-z_][A-Za-z_0-9]{0,63}"
_WITH_SHAPE = re.compile(rf"(.*)\[\s*((?:(?:-?\d{{1,18}}|{_DIM_NAME})\s*(?:,\s*|(?=\])))*)\]")
_MAX_LISTED = 20


def listing(names: Iterable[object]) -> str:
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - _MAX_LISTED} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + rest or "none"


def split_shape(text: str) -> tuple[str, InputShape]:
    """The name and the shape of `x:0[batch,-1,3]`. The shape is None if there are no brackets."""
    if match := _WITH_SHAPE.fullmatch(text):
        dims = [dim.strip() for dim in match[2].split(",") if dim.strip()]
        return match[1], input_shape(dim if dim.isidentifier() else int(dim) for dim in dims)
    if "[" in text:
        raise UsageError(
            f"cannot read the shape in {text!r}: write it as name:0[batch,224,-1,3], or name:0[]"
        )
    return text, None


def input_shape(dims: Iterable[int | str | None]) -> InputShape:
    """A dim is a size or a name. Otherwise it is open: negative, None or "None"."""

    def dim_of(dim: int | str | None) -> int | str | None:
        if dim is None or dim == "None":
            return None
        if not isinstance(dim, str):
            return None if dim < 0 else int(dim)
        if not re.fullmatch(_DIM_NAME, dim):
            raise UsageError(f"{dim!r} is no name for a dim: use up to 64 letters, digits and underscores")
        return dim

    return tuple(map(dim_of, dims))


def narrowed(model: SourceModel, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> SourceModel:
    """For a model whose tensors have no names of the user's: set shapes of its inputs, and choose outputs."""
    fed = {source.name: source for source in model.inputs}
    for name, shape in map(split_shape, inputs or ()):
        source = fed[_find(name, fed, "input")]
        fed[source.name] = source if shape is None else replace(source, shape=shape)
    kept = [_find(name, model.outputs, "output") for name in outputs or model.outputs]
    return pruned(
        replace(model, inputs=[*fed.values()], outputs={name: model.outputs[name] for name in kept})
    )


def _find(name: str, known: Mapping[str, object], role: str) -> str:
    if known_spelling(name, known) not in known:
        raise UsageError(f"the model has no {role} {name!r}: choose from {listing(known)}")
    return known_spelling(name, known)


def known_spelling(name: str, known: Mapping[str, object]) -> str:
    """A name of a signature may be written with `:0`."""
    return name[:-2] if name not in known and name.endswith(":0") and name[:-2] in known else name
