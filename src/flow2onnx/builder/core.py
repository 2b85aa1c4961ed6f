"""What happens to each node as it is added: check, infer, fold, de-duplicate."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from flow2onnx.builder import canonical_forms, op_kinds
from flow2onnx.builder.constant_folding import fold
from flow2onnx.builder.identities import equal_value
from flow2onnx.builder.runtime import Runtime
from flow2onnx.builder.schemas import ML_DOMAIN, PRIVATE_DOMAIN, PRIVATE_OPS, Schema, schema_at, versions
from flow2onnx.builder.shape_inference import infer
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.errors import OpsetError
from flow2onnx.ir import Graph, Model, Node, Value
from flow2onnx.ir.dims import Dim, symbol
from flow2onnx.ir.dtypes import UNKNOWN, Array, DType, from_schema_name
from flow2onnx.ir.graph import Operand, Origin


class Core(ValuePool):
    """The part of the Builder that knows no particular op."""

    def __init__(self, model: Model, runtime: Runtime, *, folds: bool = True) -> None:
        super().__init__()
        self.runtime = runtime
        self.model = model
        self.graph = model.graph  # where new nodes go
        self.origin = Origin()  # what new nodes stand for
        self.anchor: Node | None = None  # the node that a rule is replacing
        self.folds = folds
        self._folded: dict[Hashable, list[Value]] = {}
        # Per open graph, outermost first: the node that computes each key.
        self._computed: list[dict[Hashable, Node]] = [{}]

    @property
    def opset(self) -> int:
        return self.model.opset

    def op(self, op: str, /, *inputs: "Operand | None", domain: str = "", **attrs: Any) -> Value:
        """Add an ONNX op with one output. An input or attribute that is None is left out."""
        return self.ops(op, 1, *inputs, domain=domain, **attrs)[0]

    def ops(
        self, op: str, count: int, /, *inputs: "Operand | None", domain: str = "", **attrs: Any
    ) -> list[Value]:
        """Add an ONNX op with `count` outputs."""
        domain = domain or (PRIVATE_DOMAIN if op in PRIVATE_OPS else "")
        if domain == ML_DOMAIN:
            self.model.domains.setdefault(domain, 2)
        schema = self.schema(op, domain)
        attrs = {name: _attribute(value) for name, value in attrs.items() if value is not None}
        typed_by = versions(op)[-1] if op in canonical_forms.MOVABLE_ATTRIBUTES and not domain else schema
        node = Node(op, self._operands(op, inputs, typed_by), attrs, domain)
        if not domain:
            canonical_forms.normalize(node, count)
            self._check_opset(node, schema)
        return self.add(node, count)

    def input(self, dtype: DType, shape: Sequence[Dim | str | None] | None, name: str = "") -> Value:
        """Add an input to the current graph. A dim may be a name, or None if it is unknown."""
        dims = shape and [symbol(dim) if isinstance(dim, str) else dim for dim in shape]
        value = self.value(dtype, dims, name)  # type: ignore[arg-type]
        value.graph = self.graph
        self.graph.inputs.append(value)
        return value

    def output(self, value: Value, name: str) -> None:
        """Add an output to the model."""
        self.model.graph.add_output(value)
        self.model.output_names.append(name)

    def note(self, text: str) -> None:
        """Tell the user something in the summary."""
        if text not in self.model.notes:
            self.model.notes.append(text)

    def require(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise OpsetError(what, opset)

    def schema(self, op: str, domain: str = "") -> Schema | None:
        """The op's signature in the form that it has in memory."""
        version = (
            self.model.domains.get(domain, 0)
            if domain
            else max(self.opset, canonical_forms.FORM_OPSETS.get(op, 0))
        )
        return schema_at(op, domain, version)

    def supports(self, op: str, dtype: DType | None = None) -> bool:
        """Whether the opset has `op`, and the target runs it with `dtype` as its first input."""
        schema = self.schema(op)
        return schema is not None and self.runtime.supports(schema, dtype)

    @contextmanager
    def inside(self, graph: Graph) -> Iterator[Graph]:
        """Make `graph` the one where new nodes go. Nothing that it held before is reused."""
        outer, computed = self.graph, self._computed
        self.graph, self._computed = graph, [*(computed if graph.parent is outer else []), {}]
        try:
            yield graph
        finally:
            self.graph, self._computed = outer, computed
            if graph is outer:
                computed[-1].clear()

    def add(self, node: Node, count: int = 0) -> list[Value]:
        """Put `node` at the end of the current graph, or give the values that make it needless.

        A new node gets `count` outputs. One that is being revisited keeps its own; if others come back,
        the caller redirects their uses.
        """
        is_new = node.graph is None
        if not is_new and node.stale and not node.domain:
            canonical_forms.normalize(node, len(node.outputs))
        key = _sharing_key(node, count or len(node.outputs))
        if key is not None and (same := self._folded.get(key) or self._outputs_of(key)):
            return same
        if is_new:
            node.origin = node.origin if node.origin.name else self.origin
            node.outputs = node.outputs or [self.value(UNKNOWN, None) for _ in range(count)]
        if node.stale:
            node.stale = False
            if infer(self, node, self.schema(node.op, node.domain)):
                for consumer in (consumer for output in node.outputs for consumer in output.consumers):
                    consumer.stale = True
            if simpler := self._simpler(node, key):
                return simpler
        if is_new:
            self._attach(node)
        self.graph.nodes.append(node)
        for alias in (key, _content_key(node)):
            if alias is not None:
                self._computed[-1][alias] = node
        return node.outputs

    def _simpler(self, node: Node, key: Hashable) -> list[Value] | None:
        if not node.domain and len(node.outputs) == 1 and (same := equal_value(node)):
            return [same]
        if self.folds and (folded := fold(self, node, self._evaluate)):
            if key is not None and node.operands and all(value.is_const for value in node.operands):
                self._folded[key] = folded
            return folded
        same_dims = self._outputs_of(_content_key(node))
        return None if self.anchor and same_dims is self.anchor.outputs else same_dims

    def _evaluate(self, node: Node) -> list[Array] | None:
        return self.runtime.evaluate(node, self.opset) if self.runtime.evaluate else None

    def _outputs_of(self, key: Hashable) -> list[Value] | None:
        for computed in self._computed:
            node = computed.get(key)
            if node is not None and node.graph is not None:
                return node.outputs
        return None

    def stop_folding_weights(self) -> None:
        self.folds_weights = False
        self._folded.clear()

    def _attach(self, node: Node) -> None:
        node.graph = self.graph
        for value in node.operands:
            value.consumers.append(node)
        for value in node.outputs:
            value.node, value.graph = node, self.graph

    def _operands(
        self, op: str, inputs: Sequence["Operand | None"], schema: Schema | None
    ) -> list[Value | None]:
        """Values, with each literal in the type that the op's other inputs imply."""
        if schema is None or not schema.inputs:
            return [None if item is None else self.const(item) for item in inputs]
        bound: dict[str, DType] = {}
        for i, item in enumerate(inputs):
            if isinstance(item, Value) and item.dtype is not UNKNOWN and op not in ("Loop", "Scan"):
                if bound.setdefault(schema.input_type(i), item.dtype) != item.dtype:
                    raise TypeError(f"{op} got both {bound[schema.input_type(i)]} and {item.dtype}")
        values: list[Value | None] = []
        for i, item in enumerate(inputs):
            if item is not None and not isinstance(item, Value):
                variable = schema.input_type(i)
                allowed = schema.allowed[variable]
                item = self.const(
                    item, from_schema_name(*allowed) if len(allowed) == 1 else bound.get(variable)
                )
                if op not in ("Loop", "Scan"):
                    bound[variable] = item.dtype
            values.append(item)
        return values

    def _check_opset(self, node: Node, schema: Schema | None) -> None:
        attrs = node.attrs.keys() - {canonical_forms.MOVABLE_ATTRIBUTES.get(node.op)}

        def fits(version: Schema) -> bool:
            has_inputs = len(version.inputs) >= min(len(node.inputs), len(history[-1].inputs))
            return has_inputs and attrs <= version.attributes.keys()

        history = versions(node.op)
        if schema is not None and fits(schema):
            return
        for version in history:
            if version.since > self.opset and fits(version):
                raise OpsetError(f"{'this form of ' if schema else ''}ONNX's {node.op}", version.since)
        raise TypeError(
            f"ONNX has no {node.op} with {len(node.inputs)} inputs and the attributes {sorted(attrs)}"
        )


def _attribute(value: Any) -> Any:
    if isinstance(value, list | range) or type(value) is tuple:
        return tuple(item.item() if isinstance(item, np.generic) else item for item in value)
    if isinstance(value, type):
        return np.dtype(value)
    if isinstance(value, np.generic):
        return value.item()
    return int(value) if isinstance(value, bool) else value


def _sharing_key(node: Node, count: int) -> Hashable:
    """Equal for nodes that compute the same. None where we cannot tell."""
    if node.op in op_kinds.RANDOM or not (node.is_known or node.domain == ML_DOMAIN):
        return None
    attrs = []
    for name, value in node.attrs.items():
        if type(value) is Graph:
            return None
        if type(value) is np.ndarray:
            elements = tuple(value.flat) if value.dtype == object else value.tobytes()
            value = value.dtype, value.shape, elements
        attrs.append((name, value))
    return node.op, count, frozenset(attrs), *node.inputs


def _content_key(node: Node) -> Hashable:
    """Equal for nodes that give the same dims by different routes."""
    content = node.output.content if len(node.outputs) == 1 else None
    if content is None or any(element is None for element in content.flat):
        return None
    return node.output.dtype, content.shape, *content.flat
