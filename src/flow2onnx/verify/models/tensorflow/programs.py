"""Making the program that a TensorFlow session runs for a source: a GraphDef, and the steps that set it up.

There are two kinds:

- `original_program` is the graph that TensorFlow itself wrote, which also restores its own variables. It
  owes nothing to our reader, so a check against it covers the reading too. It is the reference if possible.
- `exported_program` is the source graph, written as a GraphDef again. It serves where the other cannot run,
  and wherever the verifier needs a graph that it has changed, such as one that gives inner tensors.
"""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.files import release_pages
from flow2onnx.readers.graphdef.export import encode_frozen, encode_node
from flow2onnx.readers.graphdef.nodes import TensorFlowGraph
from flow2onnx.readers.graphdef.original import StoredGraph, TensorFlowOriginal
from flow2onnx.readers.protobuf import schema
from flow2onnx.readers.protobuf.schema import Message
from flow2onnx.readers.protobuf.values import dtype_number
from flow2onnx.runtimes import Array
from flow2onnx.runtimes.tensorflow import TensorFlowProgram
from flow2onnx.source.calls import Frame
from flow2onnx.source.frozen_variables import frozen
from flow2onnx.source.graph import SourceModel, SourceNode
from flow2onnx.source.reachability import executed, pruned
from flow2onnx.verify.models.safety import all_nodes, refuse_unsafe
from flow2onnx.verify.models.tensorflow.many_calls import MOST_COPIES, configure_calls, copies_by_inlining
from flow2onnx.verify.models.tensorflow.runnable_part import runnable_part
from flow2onnx.verify.models.tensorflow.variables import Variables, is_large_weight
from flow2onnx.verify.samples.hints.op_groups import rounds_to_integer

_RESTORES = ("RestoreV2", "Restore", "RestoreSlice")
_TABLE_LOADERS = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
# These ops open files, but may run as long as we choose the file: the checkpoint, or one of the assets.
_FILE_READERS = (*_RESTORES, *_TABLE_LOADERS)


def exported_program(
    source: SourceModel, is_weight: Callable[[Array], bool] = is_large_weight
) -> TensorFlowProgram:
    """Return the graph as flow2onnx read it. The constants that `is_weight` picks become its `weights`."""
    model = pruned(frozen(source))
    variables = Variables()
    for node in model.nodes.values():
        if node.op == "Const" and not node.controls and is_weight(node.attrs["value"]):
            variables.add_constant(node.name, node.attrs["value"])
    nodes = {**model.nodes, **{node.name: node for node in variables.nodes}}
    graph_def = encode_frozen(replace(model, nodes=nodes))
    return TensorFlowProgram(graph_def, _config(source), *_tensors(source), weights=variables.weights)


def original_program(source: SourceModel) -> TensorFlowProgram | None:
    """Return the nodes that TensorFlow itself wrote, with its own steps to restore and initialize them.

    The result is None if those nodes cannot compute this model, or if they open files by names that we
    cannot choose. Raises `Unsafe` if anything else that would run reaches outside the model.
    """
    if not isinstance(source.original, TensorFlowOriginal) or source.runs_only_as_read:
        return None
    stored = source.original.stored_graph()
    release_pages()  # parsing has copied the file
    variables = _move_values_to_variables(stored, source)
    graph = TensorFlowGraph(stored.graph_def)
    ends = [*source.outputs.values(), *(given.ref for given in source.inputs)]
    if any(ref.node not in graph.nodes for ref in ends):
        return None

    restore: list[str] = []
    folder = checkpoint = None
    if stored.restore:
        restore = [stored.restore.node]
        folder, checkpoint = _without_wildcards(stored.restore.checkpoint)
        if checkpoint is None:
            return None
    initializers = stored.initializers
    if initializers is None:
        initializers = [name for name in source.initializers if name in graph.nodes]

    assignments = [*variables.assignments, *(weight.assignment for weight in variables.weights)]
    roots = [*assignments, *restore, *initializers, *(ref.node for ref in source.outputs.values())]
    part, nodes = runnable_part(stored.graph_def, roots, source.inputs)
    files = _files_for_set_up(graph, [*restore, *initializers], stored.assets, checkpoint)
    refuse_unsafe(node for node in nodes if node.op not in _FILE_READERS)
    readers = {node.name for node in nodes if node.op in _FILE_READERS}
    if files is None or not readers <= files.readers:
        return None  # the graph as read can run in its place, since our reader has checked its file names

    present = {node.name for node in part.node}
    paths = {f"{name}:0": path for name, path in files.paths.items() if name in present}
    steps = [step for step in (variables.assignments, restore, initializers) if step]
    inlines = copies_by_inlining(part) <= MOST_COPIES
    config = _config(source, inlines=inlines)
    if not inlines:
        configure_calls(part, config)
    return TensorFlowProgram(
        part.SerializeToString(), config, *_tensors(source), steps, paths, folder, variables.weights
    )


def put_nodes(graph_def: Message, nodes: Iterable[SourceNode]) -> None:
    """Add nodes to a GraphDef. Each takes the place of the node of its name, if there is one."""
    present = {node.name: node for node in graph_def.node}
    for node in nodes:
        message = present[node.name] if node.name in present else graph_def.node.add()
        message.Clear()
        encode_node(node, message)


def _move_values_to_variables(stored: StoredGraph, source: SourceModel) -> Variables:
    """Give the stored graph its captures, and turn its large constants into variables. Return those."""
    variables = Variables()
    for capture in stored.captures:
        variables.add_capture(capture)
    for message in stored.graph_def.node:
        node = source.nodes.get(message.name)
        if node is not None and _is_same_large_constant(node, message):
            variables.add_constant(node.name, node.attrs["value"])
    put_nodes(stored.graph_def, variables.nodes)
    return variables


def _is_same_large_constant(node: SourceNode, message: Message) -> bool:
    """Tell whether a node as read is a large constant that holds, byte for byte, what its NodeDef does.

    The reader's array can then be sent in the place of the stored bytes, which saves a copy. A constant that
    was misread must not become part of the reference.
    """
    if node.op != "Const" or message.op != "Const" or message.input:
        return False
    array = node.attrs["value"]
    if not is_large_weight(array):
        return False
    tensor = schema.entries(message.attr)["value"].tensor
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    has_same_form = tensor.dtype == dtype_number(array.dtype) and shape == array.shape
    return bool(has_same_form and tensor.tensor_content == array.tobytes())


def _without_wildcards(checkpoint: str) -> tuple[str | None, str | None]:
    """Return the folder in which to restore a checkpoint, if not the current one, and its path from there.

    TensorFlow takes the path for a glob pattern, and so would not find `runs[1]/model`. In the folder
    `runs[1]` it finds `model`. The path is None if the checkpoint's own name has such a character.
    """
    if glob.escape(checkpoint) == checkpoint:
        return None, checkpoint
    folder, name = os.path.split(os.path.abspath(checkpoint))
    return folder, name if glob.escape(name) == name else None


def _tensors(source: SourceModel) -> tuple[dict[str, str], dict[str, str]]:
    """Map the names of the inputs, and those of the outputs, to TensorFlow's tensors."""
    outputs = {name: str(ref) for name, ref in source.outputs.items()}
    return {given.name: str(given.ref) for given in source.inputs}, outputs


def _config(source: SourceModel, *, inlines: bool = True) -> bytes:
    """Make the session's ConfigProto, which decides whether TensorFlow's graph optimizer runs.

    It runs if the graph rounds floats to whole numbers, since the last bit of a float can count there. In
    any other graph its rewrites stay far within the tolerance, and take longer than all our runs.
    """
    config = schema.new("ConfigProto")
    config.allow_soft_placement = True
    if not any(rounds_to_integer(node) for node in all_nodes(source)):
        config.graph_options.optimizer_options.opt_level = -1  # L0
        config.graph_options.optimizer_options.do_function_inlining = inlines
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    return bytes(config.SerializeToString())


class _SetUpFiles(NamedTuple):
    """The files that a graph opens while it is set up."""

    paths: dict[str, str]  # for each node that holds a file's name, the path that it is fed
    readers: set[str]  # the nodes that open those files


def _files_for_set_up(
    graph: TensorFlowGraph, steps: Sequence[str], assets: Sequence[SourceNode], checkpoint: str | None
) -> _SetUpFiles | None:
    """Find where each op that opens a file during the set-up `steps` gets the file's name from.

    The name must come straight from a node of the main graph that we feed: the path of an asset for a
    table, or that of the checkpoint for a restore op. Return None if any name has another source, since the
    model could then have TensorFlow open a file of its own choice.
    """
    for asset in assets:
        graph.nodes[asset.name] = asset
    files = _SetUpFiles({asset.name: asset.attrs["value"].item() for asset in assets}, set())
    main = Frame(graph.nodes, graph.functions)
    try:
        for frame, node in executed(main, steps):
            if node.op not in _FILE_READERS:
                continue
            is_restore = node.op in _RESTORES
            producer = frame.producer(
                node, 0 if is_restore else 1
            )  # a table loader's first input is its table
            if producer.frame is not main or producer.output > 0:
                return None
            if is_restore and checkpoint:
                files.paths.setdefault(producer.node.name, checkpoint)
            if producer.node.name not in files.paths:
                return None
            files.readers.add(node.name)
    except Flow2OnnxError:
        return None
    return files
