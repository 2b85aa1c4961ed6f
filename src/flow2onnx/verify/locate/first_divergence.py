"""Finding the handler at fault, by comparing the unoptimized ONNX graph with TensorFlow tensor by tensor.

The source is translated once more, and we note which ONNX values each source node became. Those are computed
in onnxruntime ("ours"), and the nodes' own results in TensorFlow ("theirs"). TensorFlow runs the graph as we
read it, with its calls inlined, so that each tensor has a name that it can be fetched and fed by.
`tensor_comparison.py` then finds the op at which the two sides diverge.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from flow2onnx.builder import Builder
from flow2onnx.errors import Flow2OnnxError
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import DType, is_narrow, wide_array
from flow2onnx.ir.graph import Origin
from flow2onnx.readers.signatures import signature_of
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.child_process import Child, ChildRunner
from flow2onnx.runtimes.tensorflow import TensorFlowRunner
from flow2onnx.source.graph import Ref, SourceInput, SourceModel, SourceNode
from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.translate.registry import Handler
from flow2onnx.translate.translator import translate
from flow2onnx.verify.locate.inner_tensors import compute, fetch, is_computed
from flow2onnx.verify.locate.tensor_comparison import (
    PASS_THROUGH_OPS,
    Finding,
    TensorComparison,
    TranslatedNode,
)
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.models.tensorflow.programs import exported_program
from flow2onnx.verify.verdict import Cause, CauseKind

# The ops that give singular vectors or eigenvectors.
_FREE_SIGNS = re.compile(r"Svd|SelfAdjointEigV2|custom_call\.lapack_[sd](gesdd|syevd)_ffi")


@dataclass
class DivergenceSearch:
    """The search for the first op that is wrong on `feed`."""

    reference: Reference
    opset: int
    feed: Arrays
    onnx_child: Child
    source_child: Child
    unchecked: dict[Ref, Array] = field(default_factory=dict)  # Our results of the ops that TensorFlow lacks.
    source_runner: ChildRunner = field(init=False)  # The source as the latest `trace` has loaded it.
    _narrow_types: dict[str, DType] = field(default_factory=dict)  # Of the tensors that were fetched so far.

    @property
    def tensor_feed(self) -> Arrays:
        """The feed for `source_runner`, by the names of the tensors in the source graph."""
        feed = self.reference.source_feed(self.feed)
        if self.reference.encode:
            fed = self.reference.encode(feed)
        else:
            inputs = self.reference.graph.model.inputs
            fed = {each.ref: feed[each.name] for each in inputs if each.name in feed}
        return {str(ref): array for ref, array in (fed | self.unchecked).items()}

    def trace(self, outputs: Mapping[str, Ref], prefix: str = "") -> Finding:
        """Compare the tensors that `outputs` are computed from, and tell where they diverge.

        With a `prefix`, only the nodes of that branch or loop body are suspected.
        """
        model = replace(self.reference.graph.model, outputs=outputs)
        translated_nodes = self._translate(model)
        b = _builder_of(translated_nodes)
        values = self._comparable_values(b, translated_nodes, outputs)
        arrays, failing_origin = self._compute(b, list(values.values()))
        ours = {ref: arrays[value] for ref, value in values.items() if value in arrays}
        fetchable = {str(ref): ref for ref in [*values, *outputs.values()]}
        self.source_runner = self.load_source(replace(model, outputs=fetchable), ours)

        suspected = [each for each in translated_nodes if each.node.name.startswith(prefix)]
        comparison = TensorComparison(self.reference, self.fetch, self.blame, suspected, values, arrays, ours)
        # In a body, only a wrong op is of interest, so the body's results are not judged as outputs.
        judged_outputs = {} if prefix else outputs
        finding = comparison.run(self.tensor_feed, judged_outputs)
        if cause := finding.cause:
            finding = finding._replace(cause=replace(cause, layers=comparison.layers()))
            if cause.kind == CauseKind.HANDLER:
                return finding  # A wrong result comes before the node that fails, and may be why it fails.
        for translated in suspected:
            if failing_origin and translated.node.name == failing_origin.name:
                return self._finding_for_failed(translated)
        return finding

    def fetch(self, feed: Arrays, tensors: Sequence[str]) -> Arrays:
        """Compute these tensors in the source. `feed` may replace any tensor, not only an input.

        A tensor of a narrow type, such as bfloat16, is given and taken in the wide type that we have for it.
        """
        narrow = self._narrow_types
        feed = {name: x.astype(narrow[name]) if name in narrow else x for name, x in feed.items()}
        arrays = fetch(self.source_runner, feed, tensors)
        narrow |= {name: array.dtype for name, array in arrays.items() if is_narrow(array.dtype)}
        return {name: wide_array(array) for name, array in arrays.items()}

    def load_source(self, model: SourceModel, ours: Mapping[Ref, Array]) -> ChildRunner:
        """Load the graph in TensorFlow, with the decoders put back that the conversion has cut off."""
        if decoding := self.reference.decoding:
            model = decoding.undone(model)
        if model.has_non_tensorflow_ops:
            model = self._without_lacking_ops(model, ours)
        return self.source_child.open(TensorFlowRunner, exported_program(model), self.reference.op_libraries)

    def blame(self, translated: TranslatedNode, fault: str) -> Cause:
        """Blame the handler of a node that is wrong on right inputs. `fault` says how it is wrong.

        If the node is a loop or a conditional, a wrong op in one of its bodies is blamed instead.
        """
        node = translated.node
        bodies = self.reference.graph.bodies
        for body in bodies.get(node.name, ()):
            inner = self.trace({str(ref): ref for ref in body.results}, body.prefix).cause
            if inner and inner.kind == CauseKind.HANDLER:
                return inner
        description = (
            f"the first tensor to diverge is that of the {node.op} op {node.name!r}, which on the same inputs"
            f" {fault}; at fault is its handler, {translated.handler.name}"
        )
        # An input that is no plain tensor, such as a tensor list, could not be compared, and may be wrong.
        if node.name in bodies or not all(isinstance(item, Value) for item in translated.inputs):
            description += ", or one whose result cannot be looked into"
        if _FREE_SIGNS.fullmatch(node.op):
            description += (
                ", unless only the signs of its vectors differ, which are not unique: then let the model"
                " choose them, as by making the largest entry of each vector positive"
            )
        return Cause(CauseKind.HANDLER, description, translated.handler.name, node.name, node.op)

    def _translate(self, model: SourceModel) -> list[TranslatedNode]:
        """Translate the model, and return what became of each node of its main graph, in order."""
        by_path: dict[str, TranslatedNode] = {}

        def observe(
            path: str, node: SourceNode, handler: Handler, inputs: Sequence[object], outputs: Sequence[object]
        ) -> None:
            # A graph may be translated several times, and only the last time counts.
            by_path[path] = TranslatedNode(node, handler, inputs, outputs)

        with suppress(Flow2OnnxError):  # A loop's body may end in something that no model can return.
            translate(model, self.opset, ONNXRUNTIME, observe=observe)
        # A node inside a function has a longer path than its name.
        return [each for path, each in by_path.items() if path == each.node.name and path in model.nodes]

    def _comparable_values(
        self, b: Builder, translated_nodes: Sequence[TranslatedNode], outputs: Mapping[str, Ref]
    ) -> dict[Ref, Value]:
        """Return the ONNX value of each source tensor that leads to `outputs` and whose array we can get."""
        needed = self.reference.graph.upstream(outputs.values())
        values = {}
        for translated in translated_nodes:
            # A cast to bfloat16 does not round by itself. The op that shows its rounding does.
            if translated.node.op in PASS_THROUGH_OPS or str(translated.node.attrs.get("DstT")) == "bfloat16":
                continue
            for index, item in enumerate(translated.outputs):
                ref = Ref(translated.node.name, index)
                if ref not in needed or not isinstance(item, Value):
                    continue
                if item.is_const or is_computed(b, item) or item in b.model.graph.inputs:
                    values[ref] = item
        return values

    def _compute(self, b: Builder, values: list[Value]) -> tuple[dict[Value, Array], Origin | None]:
        """Do as `inner_tensors.compute` does, but also give the arrays of inputs and constants."""
        inputs = {value: self.feed[value.name] for value in b.model.graph.inputs if value.name in self.feed}
        constants = {value: value.array() for value in values if value.is_const}
        computed = [value for value in values if is_computed(b, value)]
        arrays, failing_origin = compute(b, computed, self.feed, self.onnx_child)
        return arrays | inputs | constants, failing_origin

    def _without_lacking_ops(self, model: SourceModel, ours: Mapping[Ref, Array]) -> SourceModel:
        """Replace each op that TensorFlow lacks by an input, which is fed our own result for it.

        Some ops of TensorFlow Lite are such. They stay unchecked, but the ops around them can be checked.
        """
        lacking = {ref: array for ref, array in ours.items() if not signature_of(model.nodes[ref.node].op)}
        self.unchecked |= lacking
        removed = {ref.node for ref in lacking}
        inputs = [SourceInput(str(ref), ref, array.dtype, None) for ref, array in lacking.items()]
        nodes = {name: node for name, node in model.nodes.items() if name not in removed}
        return replace(model, nodes=nodes, inputs=[*model.inputs, *inputs])

    def _finding_for_failed(self, translated: TranslatedNode) -> Finding:
        """Blame a node whose translation fails in onnxruntime, unless its input is smaller than its window.

        TensorFlow answers such an input with an empty tensor. That is a fault of our sample, and is excused.
        """
        node = translated.node
        theirs = self.fetch(self.tensor_feed, [f"{node.name}:0"])
        has_window = "padding" in node.attrs  # Convolutions and pools have this attribute.
        if has_window and not any(array.size for array in theirs.values()):
            return Finding(None, f"a sample was too small for the {node.op} op {node.name!r}", {})
        return Finding(self.blame(translated, "fails in onnxruntime"), "", {})


def _builder_of(translated_nodes: Sequence[TranslatedNode]) -> Builder:
    """Recover the Builder from the last value that it made, since a translation that fails returns none."""
    results = (item for each in reversed(translated_nodes) for item in each.outputs)
    b = next(item.builder for item in results if isinstance(item, Value))
    assert isinstance(b, Builder)
    return b
