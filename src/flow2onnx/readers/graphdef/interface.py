"""The inputs and outputs of a graph: as the user names them, or inferred where that is unambiguous."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.readers.graphdef.nodes import Graph
from flow2onnx.readers.interface import known_spelling, listing, split_shape
from flow2onnx.readers.protobuf.schema import Message
from flow2onnx.readers.protobuf.values import decode_shape
from flow2onnx.readers.reachability import reachable
from flow2onnx.readers.source import DType, Ref, SourceInput, parse_ref

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
# Ops whose unused results are by-products of loops, branches, statistics and logging.
_NEVER_OUTPUTS = re.compile(r"(Ref)?(Switch|Exit|Merge|NextIteration)$|Placeholder|Assign|.*Summary(V2)?$")
_GRADIENT_OPS = re.compile("Grad(?!ient$)|Backprop")
_TRAINING_OPS = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")


def choose_interface(
    graph: Graph,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    named_inputs: Sequence[SourceInput] = (),
    named_outputs: Mapping[str, Ref] | None = None,
) -> tuple[list[SourceInput], dict[str, Ref]]:
    """The inputs and outputs that the user asks for, by a tensor's name or by one of a signature."""
    known = {source.name: source.ref for source in named_inputs}
    if outputs:
        keys = named_outputs or {}
        results = {known_spelling(name, keys): _find(graph, name, keys, "output") for name in outputs}
    else:
        results = dict(named_outputs or {str(ref): ref for ref in _infer_outputs(graph)})

    by_ref = {source.ref: source for source in named_inputs}
    chosen: dict[Ref, SourceInput] = {}
    for text in inputs or ():
        name, shape = split_shape(text)
        ref = _find(graph, name, known, "input")
        if ref in chosen:
            raise UsageError(f"the input {name} is named twice: name it once")
        source = by_ref.get(ref) or describe_input(graph, ref)
        shape = source.shape if shape is None else shape
        chosen[ref] = replace(source, name=known_spelling(name, known), shape=shape)
    if chosen.keys() <= by_ref.keys() and not outputs:
        chosen = by_ref | chosen  # an unused input of a signature stays an input

    needed = reachable(graph.nodes, [ref.node for ref in results.values() if ref not in chosen], chosen)
    open_refs = [Ref(name) for name in graph.with_op(*PLACEHOLDERS) if name in needed]
    open_refs = [ref for ref in open_refs if needed[ref.node].op in PLACEHOLDERS]
    chosen |= {ref: source for ref, source in by_ref.items() if ref not in chosen and ref.node in needed}
    missing = [ref for ref in open_refs if ref not in chosen]
    if missing and inputs:
        raise UsageError(f"the outputs also depend on {listing(missing)}: add that to --inputs")
    return [*chosen.values(), *(describe_input(graph, ref) for ref in missing)], results


def _find(graph: Graph, name: str, known: Mapping[str, Ref], role: str) -> Ref:
    if known_spelling(name, known) in known:
        return known[known_spelling(name, known)]
    ref = parse_ref(name)
    if ref.node not in graph.nodes:
        likely = (
            graph.with_op(*PLACEHOLDERS) if role == "input" else [ref.node for ref in _unused_tensors(graph)]
        )
        similar = difflib.get_close_matches(ref.node, list(graph.nodes), cutoff=0.8)
        choices = known or dict.fromkeys(f"{node}:0" for node in [*similar, *likely])
        raise UsageError(f"the model has no {role} {name!r}: choose from {listing(choices)}")
    dtypes = _output_dtypes(graph, ref.node)
    if dtypes is not None and ref.output >= len(dtypes):
        tensors = listing(Ref(ref.node, index) for index in range(len(dtypes)))
        raise UsageError(f"the model has no {role} {name!r}: the tensors of that node are {tensors}")
    return ref


def _output_dtypes(graph: Graph, name: str) -> list[DType] | None:
    node = graph.nodes[name]
    signature = graph.signature(node.op)
    return signature.output_dtypes(node.attrs) if signature else None


def describe_input(graph: Graph, ref: Ref) -> SourceInput:
    node = graph.nodes[ref.node]
    dtypes = _output_dtypes(graph, ref.node)
    if dtypes is not None and ref.output >= len(dtypes):
        raise ModelError(f"the model takes {ref} as an input, but has no such tensor: it is damaged")
    if dtypes is None:
        raise UsageError(
            f"the dtype of {ref} is unknown, as {node.op} is a custom op: cut after its consumer"
        )
    shape = node.attrs.get("shape") if node.op.startswith("Placeholder") else None
    if not isinstance(shape, tuple):
        shape = graph.noted_shape(ref)
    return SourceInput(str(ref), ref, dtypes[ref.output], shape)


def signature_input(graph: Graph, name: str, info: Message) -> SourceInput:
    """The input that a signature's TensorInfo stands for. The shape in the graph has priority."""
    source = replace(describe_input(graph, parse_ref(info.name)), name=name)
    if source.shape is None and info.HasField("tensor_shape"):
        return replace(source, shape=decode_shape(info.tensor_shape) or None)
    return source


def _unused_tensors(graph: Graph) -> list[Ref]:
    """The tensors that depend on a placeholder, of nodes that nothing uses."""
    users: defaultdict[str, list[str]] = defaultdict(list)
    awaited: set[str] = set()
    for node in graph.nodes.values():
        awaited.update(node.controls)
        for ref in node.inputs:
            users[ref.node].append(node.name)
    pending = graph.with_op(*PLACEHOLDERS) or graph.with_op("PlaceholderWithDefault")
    variable = set(pending)
    while pending:
        fresh = {user for user in users.get(pending.pop(), ()) if user not in variable}
        variable |= fresh
        pending += fresh

    ends, unused = [], variable - users.keys() - awaited
    for name, node in graph.nodes.items():
        if name in unused and not _NEVER_OUTPUTS.match(node.op):
            dtypes = _output_dtypes(graph, name)
            if dtypes is None or node.op.startswith("FusedBatchNorm"):
                ends.append(Ref(name))
            else:
                ends += [Ref(name, index) for index, dtype in enumerate(dtypes) if not dtype.names]
    return ends


def _forward_first(graph: Graph, ends: Sequence[Ref]) -> list[Ref]:
    """The likeliest predictions first: plain tensors that were made shortly before the gradients."""
    forward = set(takewhile(lambda name: not _GRADIENT_OPS.search(graph.nodes[name].op), graph.nodes))
    position = {ref: index for index, ref in enumerate(ends)}

    def unlikeliness(ref: Ref) -> tuple[bool, bool, int]:
        node = graph.nodes[ref.node]
        is_plumbing = node.controls or node.op.startswith("Shape") or np.dtype(bool) == node.attrs.get("T")
        return bool(is_plumbing or _GRADIENT_OPS.search(node.op)), ref.node not in forward, -position[ref]

    return sorted(ends, key=unlikeliness)


def _infer_outputs(graph: Graph) -> list[Ref]:
    reachable(graph.nodes, graph.nodes)  # behind a missing node, the real outputs would go unseen
    ends = _unused_tensors(graph)
    if not ends:
        raise UsageError(
            f"no output can be inferred: pass --outputs, from {listing(reversed([*graph.nodes]))}"
        )
    if any(_TRAINING_OPS.match(node.op) for node in graph.nodes.values()):
        likely = _forward_first(graph, ends)
        raise UsageError(
            "this is a training graph, so its outputs are ambiguous: pass --outputs. "
            f"Tensors that nothing uses: {listing(likely)}. "
            f"Placeholders: {listing(map(Ref, graph.with_op(*PLACEHOLDERS)))}"
        )
    return ends
