"""Reading the names and shapes that the user gives for inputs and outputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from flow2onnx.errors import UsageError
from flow2onnx.readers.reachability import pruned
from flow2onnx.readers.source import SourceModel, SourceShape

_WITH_SHAPE = re.compile(r"(.*)\[\s*((?:-?\d{1,18}\s*(?:,\s*|(?=\])))*)\]")
_MAX_LISTED = 20


def listing(names: Iterable[object]) -> str:
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - _MAX_LISTED} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + rest or "none"


def split_shape(text: str) -> tuple[str, SourceShape]:
    """The name and the shape of `x:0[1,-1,3]`. The shape is None if there are no brackets."""
    if match := _WITH_SHAPE.fullmatch(text):
        sizes = [int(size) for size in match[2].split(",") if size.strip()]
        return match[1], tuple(size if size >= 0 else None for size in sizes)
    if "[" in text:
        raise UsageError(f"cannot read the shape in {text!r}: write it as name:0[1,224,-1,3], or name:0[]")
    return text, None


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
