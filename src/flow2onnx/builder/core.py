"""The steps that each node goes through as it is added to a graph.

`Core.ops` turns literals into constants, brings the node into its canonical form, and checks it against the
op's schema. `Core.add` then

1. returns the outputs of an equal node, if there is one;
2. infers the element types, shapes and symbolic contents of the outputs;
3. returns the node's input if the node changes nothing, or constants if it can be folded;
4. otherwise appends the node to the current graph.

The rule walk passes every existing node through `add` again, so the same steps clean up after a rewrite.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from flow2onnx.builder import canonical_forms
from flow2onnx.builder.capabilities import TargetCapabilities
from flow2onnx.builder.constant_folding import fold
from flow2onnx.builder.duplicates import computation_key, content_key
from flow2onnx.builder.identities import equal_value
from flow2onnx.builder.schema_checks import check_opset, typed_inputs
from flow2onnx.builder.schemas import ML_DOMAIN, PRIVATE_DOMAIN, PRIVATE_OPS, Schema, schema_at, versions
from flow2onnx.builder.shape_inference import infer
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.errors import OpsetError
from flow2onnx.ir import Graph, Model, Node, Value
from flow2onnx.ir.dims import Dim, symbol
from flow2onnx.ir.dtypes import UNKNOWN, Array, DType
from flow2onnx.ir.graph import Operand, Origin

_ML_OPSET = 2  # the version of the domain ai.onnx.ml that a model gets unless it has one


class Core(ValuePool):
    """The part of the Builder that treats all ops alike. With `folds=False` it folds no constants."""

    def __init__(self, model: Model, target: TargetCapabilities, *, folds: bool = True) -> None:
        super().__init__()
        self.target = target
        self.model = model
        self.graph = model.graph  # where new nodes go
        self.origin = Origin()  # the source node that new nodes stand for
        self.anchor: Node | None = None  # the node that a rule is replacing
        self.folds = folds
        self._simplifies = True  # see `as_written`
        # The constants that a node was folded to, by its computation key.
        self._folded: dict[Hashable, list[Value]] = {}
        # The nodes that may be reused, by their keys: a table for the current graph and each one around it.
        self._reusable: list[dict[Hashable, Node]] = [{}]

    @property
    def opset(self) -> int:
        return self.model.opset

    def op(self, op: str, /, *inputs: "Operand | None", domain: str = "", **attrs: Any) -> Value:
        """Add an ONNX op with one output, and return that. An input or attribute that is None is left out."""
        return self.ops(op, 1, *inputs, domain=domain, **attrs)[0]

    def ops(
        self, op: str, count: int, /, *inputs: "Operand | None", domain: str = "", **attrs: Any
    ) -> list[Value]:
        """Add an ONNX op with `count` outputs, and return them.

        Raises `OpsetError` if the op, or this form of it, needs a later opset.
        """
        if not domain and op in PRIVATE_OPS:
            domain = PRIVATE_DOMAIN
        elif domain == ML_DOMAIN:
            self.model.domains.setdefault(domain, _ML_OPSET)
        schema = input_schema = self.schema(op, domain)
        if not domain and op in canonical_forms.MOVABLE_ATTRIBUTES:
            input_schema = versions(op)[-1]  # an older version may lack the input for `axes` or `split`
        attrs = {name: _plain_attribute(value) for name, value in attrs.items() if value is not None}
        node = Node(op, typed_inputs(self, op, inputs, input_schema), attrs, domain)
        if not domain:
            canonical_forms.normalize(node, count)
            check_opset(node, schema, self.opset)
        return self.add(node, count)

    def input(self, dtype: DType, shape: Sequence[Dim | str | None] | None, name: str = "") -> Value:
        """Add an input to the current graph. A dim may be a name, or None if it is unknown."""
        dims = None
        if shape is not None:
            dims = [symbol(dim) if isinstance(dim, str) else dim for dim in shape]
        value = self.value(dtype, dims, name)
        self.graph.add_input(value)
        return value

    def output(self, value: Value, name: str) -> None:
        """Make `value` an output of the model, under this name."""
        self.model.graph.add_output(value)
        self.model.output_names.append(name)

    def note(self, text: str) -> None:
        """Add a line to the summary that the user sees, unless it is there already."""
        if text not in self.model.notes:
            self.model.notes.append(text)

    def require(self, opset: int, what: str) -> None:
        """Raise `OpsetError` if the model's opset is below `opset`. `what` names the thing that needs it."""
        if self.opset < opset:
            raise OpsetError(what, opset)

    def reaches(self, opset: int, what: str) -> bool:
        """Tell whether the model has this opset, for a handler whose form for older opsets is much worse.

        `opset` is at most the default one. If the model's is lower only to suit an old release that nobody
        has asked for, this raises `OpsetError` instead, and the conversion starts again without that release.
        """
        if self.target.opset_gives_way:
            self.require(opset, what)
        return self.opset >= opset

    def schema(self, op: str, domain: str = "") -> Schema | None:
        """Return the schema of the form that `op` has in memory, or None if the opset lacks the op."""
        opset = self.model.opset_of(domain)
        if not domain:
            opset = max(opset, canonical_forms.FORM_OPSETS.get(op, 0))
        return schema_at(op, domain, opset)

    def supports(self, op: str, dtype: DType | None = None) -> bool:
        """Tell whether the opset has `op`, and the target runs it with a first input of `dtype`."""
        schema = self.schema(op)
        return schema is not None and self.target.supports(schema, dtype)

    @contextmanager
    def inside(self, graph: Graph) -> Iterator[Graph]:
        """Make `graph` the one where new nodes go, until the block ends.

        No node that `graph` held before is reused. If it is a subgraph of the current graph, the nodes of the
        graphs around it are reused, since a subgraph can read their values.
        """
        outer_graph, outer_reusable = self.graph, self._reusable
        visible = outer_reusable if graph.parent is outer_graph else []
        self.graph, self._reusable = graph, [*visible, {}]
        try:
            yield graph
        finally:
            self.graph, self._reusable = outer_graph, outer_reusable
            if graph is outer_graph:  # the block may have changed the nodes that the table lists
                outer_reusable[-1].clear()

    @contextmanager
    def as_written(self) -> Iterator[None]:
        """Add nodes until the block ends even if they could be folded, or change nothing.

        It is for a node that a runtime needs for its own sake, such as a Cast of a constant that it misreads.
        """
        before, self._simplifies = self._simplifies, False
        try:
            yield
        finally:
            self._simplifies = before

    def add(self, node: Node, count: int = 0) -> list[Value]:
        """Append `node` to the current graph and return its outputs, or return values that make it needless.

        A new node gets `count` outputs, unless it has outputs already. A node that belongs to a graph is
        being revisited, and keeps its outputs. If other values come back for such a node, the caller must
        redirect its consumers to them.
        """
        is_new = node.graph is None
        if not is_new and node.stale and not node.domain:
            canonical_forms.normalize(node, len(node.outputs))  # an input may have become a constant
        key = computation_key(node, count or len(node.outputs))
        if key is not None:
            if same := self._folded.get(key) or self._reusable_outputs(key):
                return same
        if is_new:
            if not node.origin.name:
                node.origin = self.origin
            if not node.outputs:
                node.outputs = [self.value(UNKNOWN, None) for _ in range(count)]
        if node.stale:
            self._infer(node)
            if self._simplifies and (simpler := self._simpler(node, key)):
                return simpler
        if is_new:
            self._attach(node)
        self.graph.nodes.append(node)
        for alias in (key, content_key(node)):
            if alias is not None:
                self._reusable[-1][alias] = node
        return node.outputs

    def _infer(self, node: Node) -> None:
        """Infer the outputs of a stale node. If that adds knowledge, their consumers become stale in turn."""
        node.stale = False  # first, so that a node whose inference fails can be added again without it
        if infer(self, node, self.schema(node.op, node.domain)):
            for output in node.outputs:
                for consumer in output.consumers:
                    consumer.stale = True

    def _simpler(self, node: Node, key: Hashable) -> list[Value] | None:
        """Return values that can stand for the outputs of an inferred node, or None if the node is needed.

        They are the input of a node that changes nothing, or folded constants, or the output of a node that
        computes the same dims in another way. `key` is the node's computation key.
        """
        if not node.domain and len(node.outputs) == 1 and (same := equal_value(node)):
            return [same]
        if self.folds and (folded := fold(self, node, self._evaluate)):
            if key is not None and node.operands and all(value.is_const for value in node.operands):
                self._folded[key] = folded
            return folded
        same_dims = self._reusable_outputs(content_key(node))
        if self.anchor is not None and same_dims is self.anchor.outputs:
            return None  # a rule is computing these dims anew, and must not get the node that it replaces
        return same_dims

    def _evaluate(self, node: Node) -> list[Array] | None:
        """Have the target compute a node whose inputs are constants. Return None if it cannot."""
        evaluate = self.target.evaluate
        return evaluate(node, self.opset) if evaluate else None

    def _reusable_outputs(self, key: Hashable) -> list[Value] | None:
        """Return the outputs of a node with this key that the current graph can read, if there is one."""
        for nodes in self._reusable:
            node = nodes.get(key)
            if node is not None and node.graph is not None:
                return node.outputs
        return None

    def stop_folding_weights(self) -> None:
        """Keep ops on weights as nodes from now on, also those that were folded before.

        This is for a caller that puts a folded op back into the graph, so that a weight is stored once.
        """
        self.folds_weights = False
        self._folded.clear()

    def _attach(self, node: Node) -> None:
        """Make a new node part of the current graph: a consumer of its inputs and producer of its outputs."""
        node.graph = self.graph
        for value in node.operands:
            value.consumers.append(node)
        for value in node.outputs:
            value.node = node
            value.graph = self.graph


def _plain_attribute(value: Any) -> Any:
    """Bring an attribute into the one form that nodes hold, so that equal attributes compare equal.

    A list becomes a tuple, a NumPy scalar a Python number, a scalar type a dtype, and a bool an int.
    """
    if isinstance(value, list | range) or type(value) is tuple:  # a RawAttribute is a tuple too, and stays
        return tuple(item.item() if isinstance(item, np.generic) else item for item in value)
    if isinstance(value, type):
        return np.dtype(value)
    if isinstance(value, np.generic):
        return value.item()
    return int(value) if isinstance(value, bool) else value
