"""Einsum as sums, diagonals and one matrix product, with the fewest transposes."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from flow2onnx.builder import Builder
from flow2onnx.errors import ModelError
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dtypes import is_float
from flow2onnx.translate.registry import tf_op

_FIRST_UNNAMED = 0x100  # the axes of an ellipsis get characters from here on, counted from its end


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: str

    def sizes(self, b: Builder, labels: str) -> list[Value]:
        return b.dims(self.value, [self.labels.index(label) for label in labels])

    def arranged(self, b: Builder, labels: str) -> Value:
        """The axes in this order, with one of size 1 for each label that it lacks past its first."""
        value = b.transpose(self.value, [self.labels.index(label) for label in _among(labels, self.labels)])
        needed = "".join(itertools.dropwhile(lambda label: label not in self.labels, labels))
        return b.unsqueeze(value, [i for i, label in enumerate(needed) if label not in self.labels])

    def cost(self, labels: str) -> int:
        """How many elements `arranged` moves at run time."""
        shape = self.value.known_shape
        if self.value.is_const or _among(labels, self.labels) == self.labels:
            return 0
        return 1 if shape is None else dims.typical(dims.product(shape))


@dataclass(frozen=True)
class _Product:
    """[batch, rows, inner] @ [batch, inner, columns]. Inner axes are merged into one, and so are columns."""

    left: _Term
    right: _Term
    batch: str
    rows: str
    inner: str
    columns: str

    @property
    def labels(self) -> str:
        return self.batch + self.rows + self.columns

    def cost(self, output: str) -> tuple[int, int, bool]:
        moved = [self.left.cost(self.batch + self.rows + self.inner)]
        moved.append(self.right.cost(self.batch + self.inner + self.columns))
        count = sum(map(bool, moved)) + (self.labels != output)
        return count, sum(moved), self.left.value.is_const

    def compute(self, b: Builder) -> Value:
        outer = self.batch + self.rows[:-1] if self.batch else ""
        inner = _merged(b, self.left.sizes(b, self.inner))
        left = self.left.arranged(b, self.batch + self.rows + self.inner)
        right = self.right.arranged(b, outer + self.inner + self.columns)
        lead = self.batch + self.rows
        if len(self.inner) > 1:
            left = b.reshape(left, [*b.dims(left, range(len(lead))), inner])
        one_row = [len(lead)] if self.batch and not self.rows else []
        left = b.unsqueeze(left, one_row)
        columns = self.right.sizes(b, self.columns)
        if len(self.inner) == 1 and not columns:
            right = b.unsqueeze(right, [-1])
        elif len(self.inner) > 1 or len(columns) > 1:
            inner = _merged(b, self.right.sizes(b, self.inner))
            right = b.reshape(right, [*b.dims(right, range(len(outer))), inner, _merged(b, columns)])
        is_plain = not outer and len(lead) == 1 and is_float(left.dtype)
        result = b.op("Gemm" if is_plain else "MatMul", left, right)
        if len(columns) < 2:
            return b.squeeze(result, one_row if columns else [*one_row, -1])
        return b.reshape(result, [*b.dims(result, range(len(lead))), *columns])


@tf_op("Einsum")
def einsum(b: Builder, inputs: list[Value], *, equation: str) -> Value:
    terms, output = _parsed(equation, inputs)
    terms = [_on_diagonals(b, term) for term in terms]
    others = [output + other.labels for other in terms[::-1]] if len(terms) == 2 else [output]
    terms = [_summed(b, term, needed) for term, needed in zip(terms, others)]
    if len(terms) == 1:
        return terms[0].arranged(b, output)
    if set(terms[0].labels) <= set(output):
        return terms[0].arranged(b, output) * terms[1].arranged(b, output)
    plans = [*_products(terms[0], terms[1], output), *_products(terms[1], terms[0], output)]
    best = min(plans, key=lambda plan: plan.cost(output))
    return _Term(best.compute(b), best.labels).arranged(b, output)


def _parsed(equation: str, inputs: Sequence[Value]) -> tuple[list[_Term], str]:
    sources, arrow, output = equation.replace(" ", "").partition("->")
    misfit = ModelError(f"the equation {equation!r} does not fit its {len(inputs)} inputs")
    if not arrow or sources.count(",") + 1 != len(inputs) or len(inputs) > 2:
        raise misfit
    terms, widest = [], 0
    for labels, value in zip(sources.split(","), inputs):
        count = value.rank - len(labels) + 3 if "..." in labels else 0
        terms.append(_Term(value, labels.replace("...", _unnamed(count))))
        widest = max(widest, count)
        if value.known_shape is not None and value.rank != len(terms[-1].labels):
            raise misfit
    output = output.replace("...", _unnamed(widest))
    if len(set(output)) != len(output) or not set(output) <= {c for term in terms for c in term.labels}:
        raise misfit
    return terms, output


def _unnamed(count: int) -> str:
    return "".join(chr(_FIRST_UNNAMED + i) for i in reversed(range(count)))


def _on_diagonals(b: Builder, term: _Term) -> _Term:
    """Keep one axis of each label that is repeated."""
    for label in dict.fromkeys(term.labels):
        while term.labels.count(label) > 1:
            pair = [term.labels.index(label), term.labels.rindex(label)]
            rest = [axis for axis in range(len(term.labels)) if axis not in pair]
            size = b.dim(term.value, pair[0])
            flat = b.reshape(b.transpose(term.value, rest + pair), [*b.dims(term.value, rest), size * size])
            diagonal = b.gather(flat, b.range(size) * (size + 1), len(rest))
            term = _Term(diagonal, "".join(term.labels[axis] for axis in rest) + label)
    return term


def _summed(b: Builder, term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    return _Term(b.reduce("Sum", term.value, axes), _among(term.labels, needed))


def _products(left: _Term, right: _Term, output: str) -> Iterator[_Product]:
    """Each group of labels may follow its order in any of the tensors that have it."""
    ours, theirs, kept = set(left.labels), set(right.labels), set(output)
    groups = [ours & theirs & kept, ours - theirs, ours & theirs - kept, theirs - ours]
    sources = (output, left.labels, right.labels)
    orders = [
        dict.fromkeys(_among(labels, "".join(group)) for labels in sources if group <= set(labels))
        for group in groups
    ]
    return (_Product(left, right, *choice) for choice in itertools.product(*orders))


def _among(labels: str, allowed: str) -> str:
    return "".join(label for label in labels if label in allowed)


def _merged(b: Builder, sizes: Sequence[Value]) -> Value:
    return reduce(operator.mul, sizes) if sizes else b.const(1)
