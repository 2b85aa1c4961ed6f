"""What the gradient of a loop does to tensor lists, and the optionals of the gradient of a branch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.arrays.fills import zero_of, zeros_like
from flow2onnx.handlers.tensorflow.control.list_values import Store, TensorList
from flow2onnx.ir import Value
from flow2onnx.translate.registry import tf_op
from flow2onnx.translate.values import Composite, Item


@tf_op("TensorListElementShape")
def element_shape(b: Builder, items: TensorList) -> Value:
    """-1 stands for a dim in which the elements may differ, or as a scalar for an unknown rank."""
    if items.element is None:
        return b.const(-1)
    sizes = b.dims(items.store(b).padded)[1:]
    return b.vector([-1 if dim is None else size for dim, size in zip(items.element, sizes)])


@tf_op("ZerosLike", on=TensorList)
def zeros_like_list(b: Builder, items: TensorList) -> TensorList:
    if items.is_blank:
        return items
    padded, shapes = items.store(b)
    return TensorList(items.dtype, items.element, Store(zeros_like(b, padded), shapes))


@tf_op("AddN", on=TensorList)
def add_lists(b: Builder, lists: list[TensorList]) -> TensorList:
    return functools.reduce(lambda total, items: total.added(b, items), lists)


@dataclass(frozen=True)
class Optional(Composite):
    """The tensors that one branch keeps for its gradient. The other branch gives stand-ins."""

    kind = "an optional value"
    values: tuple[Value, ...]

    def tensors(self) -> list[Value]:
        return list(self.values)

    def with_tensors(self, tensors: Sequence[Value]) -> Self:
        return type(self)(tuple(tensors))

    def widened(self, b: Builder, other: Self) -> Self:
        return self if self.values else self.with_tensors([_stand_in(b, x) for x in other.values])


def _stand_in(b: Builder, like: Value) -> Value:
    sizes = [dim if isinstance(dim, int) else 0 for dim in like.known_shape or ()]
    return b.expand(zero_of(b, like.dtype), sizes)


@tf_op("OptionalNone")
def no_value(b: Builder) -> Optional:
    return Optional(())


@tf_op("OptionalFromValue")
def from_values(b: Builder, items: list[Item]) -> Optional:
    values = tuple(item for item in items if isinstance(item, Value))
    if len(values) < len(items):
        raise UnsupportedError("it holds a list or a complex tensor; move that work out of the branch")
    return Optional(values)


@tf_op("OptionalGetValue")
def values_of(b: Builder, optional: Optional, **_: Any) -> list[Value]:
    if not optional.values:
        raise UnsupportedError("it reads an optional that never has a value; export the model again")
    return optional.tensors()
