"""Finding the op at fault inside a StableHLO module.

A model from JAX is one XlaCallModule op, or has a few of them. TensorFlow can only run such a module as a
whole, and blaming all of it would tell the user nothing. So the search of `first_divergence.py` is repeated
on the module's own ops, with JAX's compiler in the place of TensorFlow.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flow2onnx.readers.stablehlo.module_calls import CALL_MODULE, code_of, read_module
from flow2onnx.readers.stablehlo.program import platform_index
from flow2onnx.runtimes import Array
from flow2onnx.runtimes.child_process import Child, ChildRunner
from flow2onnx.source.graph import Ref, SourceInput, SourceModel, SourceNode
from flow2onnx.source.inlining import inline
from flow2onnx.source.reachability import placeholder
from flow2onnx.translate.registry import handler_for
from flow2onnx.verify.instruments.stablehlo import ModuleRunner
from flow2onnx.verify.locate.first_divergence import DivergenceSearch
from flow2onnx.verify.locate.tensor_comparison import Finding
from flow2onnx.verify.verdict import Cause, CauseKind


class SearchIntoModules(DivergenceSearch):
    """The search for the first wrong op, which goes on inside that op if it holds a module."""

    def trace(self, outputs: Mapping[str, Ref], prefix: str = "") -> Finding:
        """Trace `outputs` as the base class does, and then inside the module that it blames, if any."""
        model = self.reference.graph.model
        if model.is_one_module:  # There is nothing around the module, so TensorFlow is not needed.
            return self._trace_only_module(model, outputs)

        finding = super().trace(outputs, prefix)
        blamed = model.nodes.get(finding.cause.node) if finding.cause else None
        if blamed is None or blamed.op != CALL_MODULE:
            return finding
        arguments = self.fetch(self.tensor_feed, list(dict.fromkeys(map(str, blamed.inputs))))
        if any(str(ref) not in arguments for ref in blamed.inputs):
            return finding
        upstream = self.reference.graph.upstream(outputs.values())
        module_results = {str(ref): ref for ref in upstream if ref.node == blamed.name}
        inner = self._trace_module(blamed, [arguments[str(ref)] for ref in blamed.inputs], module_results)

        # If the module met a tie, the model's outputs must be computed from its results as the file has them.
        tensors = self.fetch(self.tensor_feed | inner.outputs, [str(ref) for ref in outputs.values()])
        results = {name: tensors[str(ref)] for name, ref in outputs.items() if str(ref) in tensors}
        return inner._replace(outputs=results)

    def _trace_only_module(self, model: SourceModel, outputs: Mapping[str, Ref]) -> Finding:
        """Trace the first call of a model that is one module. Its variables then have their saved values."""
        call = next(node for node in model.nodes.values() if node.op == CALL_MODULE)
        reads = (node for node in model.nodes.values() if node.op == "ReadVariableOp")
        saved = {str(Ref(read.name)): model.nodes[read.inputs[0].node].attrs["value"] for read in reads}
        arrays = self.tensor_feed | saved
        return self._trace_module(call, [arrays[str(ref)] for ref in call.inputs], outputs)

    def _trace_module(self, call: SourceNode, arguments: list[Array], outputs: Mapping[str, Ref]) -> Finding:
        """Run the module of `call` on `arguments`, and find the op in it that makes `outputs` wrong."""
        model = _module_as_model(self.reference.graph.model, call, arguments, outputs)
        feed = {each.name: array for each, array in zip(model.inputs, arguments)}
        reference = replace(self.reference, graph=inline(model), encode=None)
        platforms = call.attrs.get("platforms", ())
        if len(platforms) > 1:  # A module for several platforms takes the index of one as its first argument.
            arguments = [np.array(platform_index(platforms), np.int32), *arguments]
        with Child() as jax_child:
            search = _SearchInModule(reference, self.opset, feed, self.onnx_child, jax_child)
            search.source_runner = jax_child.open(ModuleRunner, code_of(call), arguments)
            finding = search.trace(model.outputs)
        if finding.cause or finding.tie_note or self.reference.written_variables:
            return finding  # With state, the fault may lie in a later call, which the caller says.
        description = (
            f"every op of the module {call.name!r} agrees with JAX by itself, which leaves rounding, and"
            " how the reader joins those ops; if the difference is small, raise --rtol or --atol"
        )
        return finding._replace(cause=Cause(CauseKind.READER, description, node=call.name, op=call.op))


def _module_as_model(
    whole: SourceModel, call: SourceNode, arguments: list[Array], outputs: Mapping[str, Ref]
) -> SourceModel:
    """Make a model of a module's main function, whose inputs have the types and shapes of `arguments`.

    The module is read as it is written, so that each of its ops keeps a counterpart that JAX can compute.
    """
    module = read_module(call, handler_for, as_written=True)
    main = module.functions[module.main.name]
    inputs = [SourceInput(ref.node, ref, x.dtype, x.shape) for ref, x in zip(main.parameters, arguments)]
    results = {name: main.results[ref.output] for name, ref in outputs.items()}
    nodes = {**main.nodes, **{each.name: placeholder(each) for each in inputs}}
    return SourceModel(nodes, inputs, results, whole.original, {**whole.functions, **module.functions})


class _SearchInModule(DivergenceSearch):
    """The search among the ops of one module, whose `source_runner` is set beforehand."""

    def load_source(self, model: SourceModel, ours: Mapping[Ref, Array]) -> ChildRunner:
        """Keep the module's runner, which can give any tensor without being loaded again."""
        return self.source_runner
