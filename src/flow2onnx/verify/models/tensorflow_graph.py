"""What TensorFlow runs as the reference: the graph in the model's own files, or else the graph as read."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.readers.calls import Scope
from flow2onnx.readers.graphdef.export import to_graph_def
from flow2onnx.readers.graphdef.nodes import Graph
from flow2onnx.readers.protobuf import schema
from flow2onnx.readers.protobuf.messages import parse_binary, read_message
from flow2onnx.readers.protobuf.schema import Message
from flow2onnx.readers.protobuf.values import dtype_number
from flow2onnx.readers.saved_model.reader import choose_meta_graph, initializers_of, place_assets
from flow2onnx.readers.source import SourceModel, SourceNode, parse_ref
from flow2onnx.verify.models.safety import all_nodes, refuse_unsafe
from flow2onnx.verify.runners.tensorflow import Program
from flow2onnx.verify.samples.hints import ROUNDINGS, is_cast_to_integer

_RESTORES = ("RestoreV2", "Restore", "RestoreSlice")
_READERS = (*_RESTORES, "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


def reference_program(source: SourceModel, notes: list[str]) -> Program:
    """The graph in the files. If it has to be the graph as read, a sentence in `notes` says so."""
    # A model in memory runs as a copy, so that its own variables stay as they are.
    if "run" not in source.provenance.options and (program := original_program(source)):
        return program
    notes.append(
        "TensorFlow ran the graph and the weights as flow2onnx read them, and not the model itself,"
        " so the check does not cover that reading"
    )
    return exported_program(source)


def exported_program(source: SourceModel) -> Program:
    return Program(to_graph_def(source), _config(source), *_tensors(source))


def original_program(source: SourceModel) -> Program | None:
    """The file's own nodes, with TensorFlow's restore and initialization. None where that cannot be done.

    Raises `Unsafe` if anything that would run reaches outside the model.
    """
    provenance = source.provenance
    main_file: Any = provenance.files[0] if provenance.files else provenance.options.get("graph_def")
    if main_file is None or provenance.options.get("as_read"):
        return None
    if provenance.format == "saved_model":
        meta = choose_meta_graph(read_message("SavedModel", main_file), provenance.options["tags"], main_file)
    else:
        meta = read_message("MetaGraphDef", main_file) if provenance.format == "checkpoint" else None
    graph_def = read_message("GraphDef", main_file) if meta is None else meta.graph_def
    graph = Graph(graph_def)
    ends = [*source.outputs.values(), *(i.ref for i in source.inputs)]
    if any(ref.node not in graph.nodes for ref in ends):
        return None

    paths: dict[str, str] = {}
    initializers = [name for name in source.initializers if name in graph.nodes]
    if provenance.format == "saved_model":
        assets = place_assets(meta, graph, main_file)
        paths = {name: graph.nodes[name].attrs["value"].item() for name in assets}
        initializers = initializers_of(meta)
    checkpoint = _checkpoint_prefix(provenance.files) if meta and meta.saver_def.restore_op_name else None
    restore = [parse_ref(meta.saver_def.restore_op_name).node] if meta and checkpoint else []

    folder = None
    if checkpoint and glob.escape(checkpoint) != checkpoint:  # which TensorFlow would take for a pattern
        folder, checkpoint = os.path.split(os.path.abspath(checkpoint))
        if glob.escape(checkpoint) != checkpoint:
            return None

    roots = [*restore, *initializers, *(ref.node for ref in source.outputs.values())]
    kept, nodes = _runnable_part(graph_def, roots, source)
    set_up = _set_up_readers(graph, restore, initializers, paths, checkpoint)
    refuse_unsafe(node for node in nodes if node.op not in _READERS)
    if set_up is None or {node.name for node in nodes if node.op in _READERS} - set_up:
        return None  # some file name is not ours to choose, but the graph as read has only checked ones
    present = {node.name for node in kept.node}
    fed = {f"{name}:0": path for name, path in paths.items() if name in present}
    steps = [step for step in (restore, initializers) if step]
    return Program(kept.SerializeToString(), _config(source), *_tensors(source), steps, fed, folder)


def _tensors(source: SourceModel) -> tuple[dict[str, str], dict[str, str]]:
    outputs = {name: str(ref) for name, ref in source.outputs.items()}
    return {i.name: str(i.ref) for i in source.inputs}, outputs


def _config(source: SourceModel) -> bytes:
    """TensorFlow's defaults, if the graph rounds to whole numbers, where the last bit of a float can count.

    In any other graph, the optimizer's rewrites stay far within the tolerance, and take longer than our runs.
    """
    config = schema.new("ConfigProto")
    config.allow_soft_placement = True
    if not any(node.op in ROUNDINGS or is_cast_to_integer(node) for node in all_nodes(source)):
        config.graph_options.optimizer_options.opt_level = -1  # L0
        config.graph_options.optimizer_options.do_function_inlining = True
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    return bytes(config.SerializeToString())


def _checkpoint_prefix(files: Sequence[Path]) -> str | None:
    """None if the model needs no variables. A checkpoint of the first format has no index."""
    prefix = str(files[0]).removesuffix(".meta")
    found = (str(file) for file in files[1:] if file.name.endswith(".index") or str(file) == prefix)
    return next((name.removesuffix(".index") for name in found), None)


def _set_up_readers(
    graph: Graph,
    restore: Sequence[str],
    initializers: Sequence[str],
    paths: dict[str, str],
    checkpoint: str | None,
) -> set[str] | None:
    """The nodes that read the checkpoint or an asset, unless there are others. Adds to `paths`."""
    main, readers = Scope(graph.nodes, graph.functions), set()
    try:
        for scope, node in main.executed([*restore, *initializers]):
            if node.op in _READERS:
                origin = scope.origin(node, 0 if node.op in _RESTORES else 1)
                if origin.scope is main and node.op in _RESTORES and checkpoint:
                    paths.setdefault(origin.node.name, checkpoint)
                if origin.scope is not main or origin.output or origin.node.name not in paths:
                    return None
                readers.add(node.name)
    except Flow2OnnxError:
        return None
    return readers


def _runnable_part(
    graph_def: Message, roots: list[str], source: SourceModel
) -> tuple[Message, list[SourceNode]]:
    """The nodes and functions that `roots` need, without devices and notes, and a list of all their ops."""
    kept = schema.new("GraphDef")
    kept.versions.producer = graph_def.versions.producer
    by_name = {node.name: node for node in graph_def.node}
    fed = {i.ref for i in source.inputs}
    pending, seen = [*roots, *(ref.node for ref in fed if ref.output)], set()
    cut = {i.ref.node: i for i in source.inputs if not i.ref.output}
    while pending:
        name = pending.pop()
        if name not in seen and name in by_name:
            seen.add(name)
            refs = [parse_ref(tensor.removeprefix("^")) for tensor in by_name[name].input]
            pending += [ref.node for ref in refs if ref.output or ref.node not in cut]
    for node in graph_def.node:
        if node.name in cut and (node.name not in seen or node.op.startswith("Placeholder")):
            placeholder = kept.node.add(name=node.name, op="Placeholder")
            placeholder.attr.add(key="dtype").value.type = dtype_number(cut[node.name].dtype)
        elif node.name in seen:
            _copy_node(node, kept.node)

    functions = {function.signature.name: function for function in graph_def.library.function}
    everything = list(kept.node)
    for node in everything:  # which grows by the bodies of the functions that it names
        for name in _callees(node):
            if function := functions.pop(name, None):
                copy = kept.library.function.add()
                copy.signature.MergeFromString(function.signature.SerializeToString())
                for field in ("ret", "control_ret"):
                    for entry in getattr(function, field):
                        getattr(copy, field).add(key=entry.key, value=entry.value)
                for inner in function.node_def:
                    parsed = parse_binary("NodeDef", inner, name) if isinstance(inner, bytes) else inner
                    _copy_node(parsed, copy.node_def)
                everything += copy.node_def

    def checked_attributes(node: Message) -> dict[str, bytes]:
        return {e.key: e.value.s for e in node.attr if e.key in ("module", "output_stream")}

    return kept, [SourceNode(node.name, node.op, attrs=checked_attributes(node)) for node in everything]


def _copy_node(node: Message, nodes: Message) -> None:
    copy = nodes.add(name=node.name, op=node.op, input=node.input)
    for entry in node.attr:
        if not entry.key.startswith("_"):
            copy.attr.add().MergeFromString(entry.SerializeToString())


def _callees(node: Message) -> Iterable[str]:
    yield node.op
    for entry in node.attr:
        yield entry.value.func.name
        yield from (function.name for function in entry.value.list.func)
