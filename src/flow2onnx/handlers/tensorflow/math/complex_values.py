"""A complex tensor, which ONNX's ops cannot compute with, as two real ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Self

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.math.common import filled_like
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import Array
from flow2onnx.translate.values import Composite


@dataclass(frozen=True)
class Complex(Composite):
    """Both parts have the same shape and type."""

    real: Value
    imag: Value
    is_real: bool = field(default=False, compare=False)  # `imag` is known to be 0, which saves work
    kind = "a complex tensor"

    def tensors(self) -> list[Value]:
        return [self.real, self.imag]

    def with_tensors(self, tensors: Sequence[Value]) -> Self:
        return type(self)(tensors[0], tensors[1])

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Keeps a handler of real tensors from taking this for a literal."""
        raise TypeError("a complex tensor is no literal")

    def as_output(self, b: Builder, name: str) -> Value:
        b.note(f"the output {name} is complex: its last axis holds the real and the imaginary part")
        return b.concat([b.unsqueeze(part, [-1]) for part in self.tensors()], -1)

    def map(self, function: Callable[[Value], Value]) -> "Complex":
        """Apply a linear function to both parts."""
        return Complex(function(self.real), function(self.imag), self.is_real)

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return self.product(other, Value.__mul__)

    def __truediv__(self, other: "Complex") -> "Complex":
        if other.is_real:
            return self.map(lambda part: part / other.real)
        b = self.real.builder
        size = b.op("Max", *(b.op("Abs", part) for part in other.tensors()))  # keeps the squares in range
        unit = other.map(lambda part: part / size)
        return (self * unit.conjugate()).map(lambda part: part / (unit.squared_size() * size))

    def product(self, other: "Complex", multiply: Callable[[Value, Value], Value]) -> "Complex":
        """Any product that is linear in both factors."""
        if other.is_real:
            return self.map(lambda part: multiply(part, other.real))
        if self.is_real:
            return other.map(lambda part: multiply(self.real, part))
        return Complex(
            multiply(self.real, other.real) - multiply(self.imag, other.imag),
            multiply(self.real, other.imag) + multiply(self.imag, other.real),
        )

    def conjugate(self) -> "Complex":
        return self if self.is_real else Complex(self.real, -self.imag)

    def squared_size(self) -> Value:
        return self.real * self.real + self.imag * self.imag


def as_complex(b: Builder, real: Value) -> Complex:
    return Complex(real, filled_like(b, real, 0), is_real=True)


def complex_constant(b: Builder, array: Array) -> Complex:
    return Complex(b.const(array.real.copy()), b.const(array.imag.copy()), not array.imag.any())
