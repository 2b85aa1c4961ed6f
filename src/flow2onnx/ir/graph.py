"""The ONNX graph in memory: values, nodes, graphs and the model.

Unlike in ONNX's protobuf, nodes refer to values as objects and not by name. A value knows the node that
computes it and the nodes that consume it, so a pattern is matched by following references. A constant is a
value without a node, and belongs to no graph.

Make nodes through the Builder, and change graphs through `edits.py`, which keep those references true. An
imported model is one that was read from an ONNX file, as opposed to translated from a source model. A
private op is one of our own, such as `Check`. It exists only in memory, and is replaced with standard ops
before the file is written. A folded weight is a constant that constant folding computed from other constants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, final

import numpy as np

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir.dims import Dim, Shape, is_anonymous
from flow2onnx.ir.dtypes import Array, DType

# What the Builder takes as an input of an op: a value, or a literal such as 1 or [2, 3]. A literal gets the
# element type of the values that it is combined with.
Operand: TypeAlias = "Value | Array | np.generic | bool | int | float | str | Sequence[Any]"


class Origin(NamedTuple):
    """The node of the source model that an ONNX node stands for."""

    name: str = ""
    op: str = ""
    # Whether the source op reduces over its last axis. TensorFlow then adds up partial sums, as in a tree,
    # which loses fewer digits than one running sum.
    sums_in_a_tree: bool = False
    # Whether the op is one of StableHLO's or XLA's, so that our results must match the XLA compiler's.
    is_xla: bool = False
    # Whether the source asserts that each dynamic dim of its inputs is at least 1, as JAX's exports do.
    has_positive_dims: bool = False
    # The runtimes whose cure for this node has been applied. A cure often keeps the op, and must not be
    # applied to its own result.
    cured_for: tuple[str, ...] = ()

    def cured(self, runtime: str) -> Origin:
        """Return the origin for the nodes that cure this one for a runtime."""
        return self._replace(cured_for=(*self.cured_for, runtime))


class NodeFactory(Protocol):
    """What a value's operators and the shape rules need of the Builder that made the value.

    The Builder imports this module, so it is described here by a protocol.
    """

    @property
    def opset(self) -> int: ...

    def op(self, op: str, /, *inputs: Operand | None) -> Value: ...

    def floor_divide(self, dividend: Operand, divisor: Operand) -> Value: ...

    def unknown_dim(self) -> Dim: ...


def _operator(op: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    """Return a method of `Value` that adds this binary op. A reflected one has the value on the right."""

    def apply(self: Value, other: Operand) -> Value:
        return self.builder.op(op, other, self) if reflected else self.builder.op(op, self, other)

    return apply


@final
class Value:
    """A tensor, and all that is certain about it.

    Arithmetic, comparison and logical operators add nodes, with NumPy's meaning; `/` is ONNX's Div.
    `==` stays identity, so that values can be keys: write `b.op("Equal", x, y)`.
    """

    __slots__ = (
        "builder", "consumers", "content", "dtype", "extra", "folded_from", "graph", "known_shape", "load",
        "name", "node", "type_proto",
    )  # fmt: skip
    __array_ufunc__ = None  # makes `array * value` call our operator

    def __init__(self, builder: NodeFactory, dtype: DType, shape: Shape | None, name: str = "") -> None:
        self.builder = builder
        self.dtype = dtype
        self.known_shape = shape  # None if even the rank is unknown
        self.name = name  # the preferred name; `names.py` chooses the unique one that the file gets
        self.graph: Graph | None = None  # None for a constant, which every graph can see
        self.node: Node | None = None  # the producer; None for a constant or a graph's input
        self.consumers: list[Node] = []  # once per use, in any graph
        # The elements of a small integer tensor, such as the result of Shape. Each is a Dim, or None if it is
        # unknown.
        self.content: Array | None = None
        self.load: Callable[[], Array] | None = None  # gives a constant's array; None if it is no constant
        self.folded_from: Node | None = None  # of a folded weight: the node that computed it from constants
        self.type_proto = b""  # an encoded TypeProto, where dtype and shape do not say it all
        self.extra = b""  # the encoded doc string and metadata from an imported file, which are written back

    def __repr__(self) -> str:
        if self.is_const:
            source = "constant"
        elif self.node is not None:
            source = self.node.op
        else:
            source = self.name or "input"
        shape = "[...]" if self.known_shape is None else list(self.known_shape)
        return f"<{source} {self.dtype}{shape}>"

    @property
    def shape(self) -> Shape:
        """The dims. If the rank is unknown, this refuses the model: `known_shape` gives None instead."""
        if self.known_shape is None:
            raise UnsupportedError(
                "the number of dims of a tensor is unknown; if it comes from an input,"
                " give that input's shape, as in --inputs name:0[1,-1,3]"
            )
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every dim is a plain int, and else None."""
        shape = self.known_shape
        if shape is None:
            return None
        for dim in shape:
            if type(dim) is not int:
                return None
        return shape  # type: ignore[return-value]

    @property
    def is_const(self) -> bool:
        return self.load is not None

    @property
    def const(self) -> Array | None:
        """A constant's array, or None if the value is computed at run time.

        A lazy constant, which is a large folded weight, computes its array on each call. So ask `is_const`
        where the elements are not needed.
        """
        return self.load() if self.load else None

    def array(self, what: str = "an input") -> Array:
        """Return the array of a value that must be a constant, or refuse the model and name `what`."""
        if self.load is None:
            raise UnsupportedError(f"{what} is computed at run time, and must be a constant in the model")
        return self.load()

    def ints(self, what: str = "an input") -> list[int]:
        """Return the elements of a constant as a flat list of ints, or refuse as `array` does."""
        return [int(item) for item in self.array(what).flat]

    def item(self, what: str = "an input") -> Any:
        """Return the only element of a constant as a Python object, or refuse as `array` does."""
        return self.array(what).item()

    def made_by(self, *ops: str) -> Node | None:
        """Return the node that computes this value if it is one of these standard or private ops."""
        node = self.node
        return node if node is not None and node.op in ops and node.is_known else None

    def refine(self, shape: Shape | None) -> bool:
        """Merge in a shape that is also true of this value. Tell whether that added knowledge.

        Each axis keeps the more telling of its two dims: [batch, ?1] refined by [?2, 8] is [batch, 8]. Here
        ?1 and ?2 are anonymous dims, that is, sizes of which nothing is known.
        """
        known = self.known_shape
        if shape is None or shape == known:
            return False
        if known is not None:
            if len(known) != len(shape):
                return False
            shape = tuple(
                new if _uncertainty(new) < _uncertainty(old) else old for old, new in zip(known, shape)
            )
        self.known_shape = shape
        return shape != known

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __mod__, __rmod__ = _operator("Mod"), _operator("Mod", reflected=True)  # for integers only
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)

    def __floordiv__(self, other: Operand) -> Value:  # for integers only
        return self.builder.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.builder.floor_divide(other, self)

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)


def _uncertainty(dim: Dim) -> int:
    """Rank a dim by how little it tells, so that the better of two equal dims can be kept.

    A number is best. Next is a polynomial of the inputs' sizes, and then one with a function such as a floor
    in it. Last come the anonymous dims, which depend on data or on something that was not inferred. Among
    those too, one without a function is better.
    """
    if isinstance(dim, int):
        return 0
    has_function = any(atom.operands for atoms in dim.terms for atom in atoms)
    if is_anonymous(dim):
        return 4 if has_function else 3
    return 2 if has_function else 1


class RawAttribute(NamedTuple):
    """An encoded AttributeProto of an imported file, which is written back unchanged."""

    encoded: bytes


@final
class Node:
    """One op. An attribute is an int, float, str, tuple, array, dtype, `Graph` or `RawAttribute`.

    Whatever the opset, ops have one form in memory; see `builder/canonical_forms.py`.
    """

    __slots__ = ("attrs", "domain", "extra", "graph", "inputs", "op", "origin", "outputs", "stale")

    def __init__(
        self, op: str, inputs: Sequence[Value | None], attrs: dict[str, Any], domain: str = ""
    ) -> None:
        self.op = op
        self.domain = domain
        self.inputs = list(inputs)  # None is an optional input that is left out
        self.attrs = attrs
        self.outputs: list[Value] = []
        self.graph: Graph | None = None  # None before it is placed, and once it is removed
        self.origin = Origin()
        self.stale = True  # whether the node is new or an input has changed, so its outputs need inference
        self.extra = b""  # encoded NodeProto fields of an imported file, which are written back unchanged

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, [*self.inputs, self.attrs]))})"

    def __getitem__(self, index: int) -> Value:
        """Return the input at `index`, which must not be left out."""
        value = self.inputs[index]
        assert value is not None, f"{self.op} lacks input {index}"
        return value

    def optional(self, index: int) -> Value | None:
        """Return the input at `index`, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        """The inputs, without those that are left out."""
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        """The first output, which for most ops is the only one."""
        return self.outputs[0]

    @property
    def is_known(self) -> bool:
        """Whether the op is ONNX's or our private one. In another domain, its name may mean anything."""
        return self.domain in ("", "flow2onnx")

    @property
    def is_if_or_loop(self) -> bool:
        """Whether this is an If or a Loop of ONNX's main domain."""
        return self.op in ("If", "Loop") and not self.domain

    @property
    def subgraphs(self) -> list[Graph]:
        """The graphs among the attributes. Few standard ops have any, so the others are not searched."""
        if not self.domain and self.op not in ("If", "Loop", "Scan", "SequenceMap"):
            return []
        return [value for value in self.attrs.values() if type(value) is Graph]

    def attrs_with(self, **changes: Any) -> dict[str, Any]:
        """Return a copy of the attributes with these changes, for building a similar node."""
        return self.attrs | changes

    def set_input(self, index: int, value: Value) -> None:
        """Replace one input of a node that is in a graph, and keep both values' consumers true."""
        old = self.inputs[index]
        if old is not None:
            old.consumers.remove(self)
        self.inputs[index] = value
        value.consumers.append(self)
        self.stale = True


class Graph:
    """Nodes in an order in which they can run. A subgraph may use any value of the graphs around it."""

    __slots__ = ("extra", "inputs", "nodes", "parent", "sink")

    def __init__(self, parent: Graph | None = None) -> None:
        self.parent = parent
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.sink = Node("Output", [], {})  # consumes the outputs, so that they count as uses
        self.sink.graph = self
        self.extra = b""  # encoded GraphProto fields of an imported file, which are written back unchanged

    @property
    def outputs(self) -> list[Value]:
        return self.sink.operands

    def add_input(self, value: Value) -> None:
        """Make a new value the graph's next input."""
        value.graph = self
        self.inputs.append(value)

    def add_output(self, value: Value) -> None:
        """Make `value` the graph's next output."""
        self.sink.inputs.append(value)
        value.consumers.append(self.sink)

    def walk(self) -> Iterator[Node]:
        """Yield each node that is not removed. The nodes of a subgraph come before the node that holds it."""
        for node in self.nodes:
            if node.graph is self:
                for subgraph in node.subgraphs:
                    yield from subgraph.walk()
                yield node

    def constants(self) -> list[Value]:
        """Return the constants that this graph and its subgraphs use, each once and in order of first use."""
        nodes = [*self.walk(), self.sink]
        nodes += [subgraph.sink for node in nodes for subgraph in node.subgraphs]
        return list(dict.fromkeys([value for node in nodes for value in node.operands if value.is_const]))


@dataclass
class Model:
    """An ONNX model in memory: its main graph, its opsets, and what the user is to be told about it."""

    opset: int
    graph: Graph = field(default_factory=Graph)
    name: str = "main"  # of the graph
    output_names: list[str] = field(default_factory=list)  # one for each output of the graph
    domains: dict[str, int] = field(default_factory=dict)  # the version of each other domain
    notes: list[str] = field(default_factory=list)  # what the summary should tell the user
    # Why a rule left a node alone, by the node's origin and the rule's name.
    declined: dict[tuple[Origin, str], str] = field(default_factory=dict)
    # The types that are written in place of the inferred ones, by tensor name, for outputs of the model and
    # of custom ops. Each value here belongs to no graph, and only carries a type and a shape.
    output_declarations: dict[str, Value] = field(default_factory=dict)
    # Values inside the main graph whose shapes the file states, since a runtime would not infer them.
    declared_values: set[Value] = field(default_factory=set)
    input_defaults: dict[Value, Value] = field(default_factory=dict)  # the initializer of an optional input
    # The state that a caller feeds back: for each such input's name, the output that has its next value.
    states: dict[str, str] = field(default_factory=dict)
    narrow_types: set[DType] = field(default_factory=set)  # the source's, such as bfloat16, which we widen
    metadata: dict[str, str] = field(default_factory=dict)  # the file's `metadata_props`
    fixed_shapes_flag: str = ""  # an `--inputs` that would fix the source's shapes, as an example in messages
    # Pairs of dims that an op of the source demands to be equal, where the ONNX ops for it would broadcast.
    equal_dims: list[tuple[Dim, Dim]] = field(default_factory=list)
    dim_labels: Mapping[str, Dim] = field(default_factory=dict)  # what the file shows in place of a symbol
    # The rest describes an imported file.
    is_imported: bool = False
    ir_version: int | None = None
    extra: bytes = b""  # encoded ModelProto fields, which are written back unchanged

    def opset_of(self, domain: str) -> int:
        """Return the model's version of a domain, where "" is ONNX's main one. It is 0 if there is none."""
        return self.domains.get(domain, 0) if domain else self.opset
