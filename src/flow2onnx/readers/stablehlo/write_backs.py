"""Keras on JAX passes each of its non-trainable variables through the module, and assigns it the result.

At inference most come back as they went in, as the statistics of a batch norm do. Such a write is no state.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.readers.source import Ref, SourceModel, SourceNode
from flow2onnx.readers.stablehlo.module_calls import CALL_MODULE, holds_module, opened_module

_HANDING_ON = ("Identity", "IdentityN", "PreventGradient", "StopGradient")


def without_write_backs(source: SourceModel) -> SourceModel:
    """The same model, without the writes that give a variable the value that it has."""
    if not holds_module(source):
        return source
    functions = {name: replace(f, nodes=_without(f.nodes)) for name, f in source.functions.items()}
    return replace(source, nodes=_without(source.nodes), functions=functions)


def _without(nodes: Mapping[str, SourceNode]) -> Mapping[str, SourceNode]:
    writes = [node for node in nodes.values() if node.op == "AssignVariableOp"]
    if not writes:
        return nodes
    users: dict[Ref, list[SourceNode]] = defaultdict(list)
    for node in nodes.values():
        for ref in node.inputs if node.op != "ReadVariableOp" else ():
            users[ref].append(node)
    passed_through = cache(lambda name: _passed_through(nodes[name]))

    def is_read_from(value: Ref, variable: Ref) -> bool:
        for _ in nodes:
            node = nodes.get(value.node)
            if node and node.op in _HANDING_ON:
                value = node.inputs[value.output]
            elif node and node.op == CALL_MODULE and value.output in passed_through(node.name):
                value = node.inputs[passed_through(node.name)[value.output]]
            else:
                return node is not None and node.op == "ReadVariableOp" and node.inputs[0] == variable
        return False

    # With another user, the variable might change between the read and the write.
    idle = [w for w in writes if len(users[w.inputs[0]]) == 1 and is_read_from(w.inputs[1], w.inputs[0])]
    return {**nodes, **{w.name: SourceNode(w.name, "NoOp", controls=w.controls) for w in idle}}


def _passed_through(node: SourceNode) -> dict[int, int]:
    """For each output that is one of the node's inputs, which."""
    try:
        with opened_module(node) as module:
            from flow2onnx.readers.stablehlo.bytecode import unchanged_arguments

            found = unchanged_arguments(module, len(node.inputs))
    except Flow2OnnxError:
        return {}  # translation says why
    return found
