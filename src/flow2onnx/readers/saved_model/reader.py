"""SavedModels of TensorFlow 1 and 2."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from flow2onnx.errors import ModelError, UnsupportedError, UsageError
from flow2onnx.files import SAVED_MODEL_FILES, damaged, path_inside
from flow2onnx.readers.calls import CALLS, Scope
from flow2onnx.readers.checkpoint.bundle import Bundle
from flow2onnx.readers.checkpoint.saver import Saver
from flow2onnx.readers.graphdef.interface import choose_interface, signature_input
from flow2onnx.readers.graphdef.nodes import Graph
from flow2onnx.readers.graphdef.state import load_state
from flow2onnx.readers.graphdef.vocabularies import path_tensor
from flow2onnx.readers.interface import listing
from flow2onnx.readers.protobuf.messages import parse_binary, read_message
from flow2onnx.readers.protobuf.schema import Message, entries
from flow2onnx.readers.saved_model.concrete_functions import SavedObjects
from flow2onnx.readers.source import Provenance, Ref, SourceInput, SourceModel, constant_node, parse_ref

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


def read_saved_model(
    path: Path,
    tags: Sequence[str] | None = None,
    signature: str | None = None,
    concrete_function: int | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> SourceModel:
    """Read one signature of a SavedModel, or one of the concrete functions of its `__call__`."""
    main_file = _find_main_file(path)
    meta = choose_meta_graph(read_message("SavedModel", main_file), tags, main_file)
    graph = Graph(meta.graph_def, meta.meta_info_def.stripped_op_list.op)
    saver = Saver(graph, meta.saver_def.restore_op_name, lambda: Bundle(main_file, "variables/variables"))
    assets = place_assets(meta, graph, main_file)
    signatures, initializers = entries(meta.signature_def), initializers_of(meta)
    for internal in (_INIT_SIGNATURE, "__saved_model_train_op"):
        signatures.pop(internal, None)

    named_inputs: list[SourceInput] = []
    named_outputs: dict[str, Ref] = {}
    if concrete_function is not None:
        signature = None
        objects = SavedObjects(meta, graph, saver, assets, main_file)
        named_inputs, named_outputs = objects.call(concrete_function)
        initializers = objects.initializers
    elif signatures or signature:
        signature = _choose_signature(sorted(signatures), signature)
        named_inputs, named_outputs = _interface_of(signatures[signature], graph, signature)
    elif meta.object_graph_def and not outputs:
        choices = SavedObjects(meta, graph, saver, assets, main_file).choices()
        raise UsageError(f"{main_file.parent} has no signature: export it with one{choices}")

    fed, results = choose_interface(graph, inputs, outputs, named_inputs, named_outputs)
    same_inputs = {(s.name, s.ref) for s in fed} == {(s.name, s.ref) for s in named_inputs}
    is_whole = same_inputs and results.items() <= named_outputs.items()
    options = {
        "tags": list(meta.meta_info_def.tags),
        "signature": signature if is_whole else None,
        "concrete_function": concrete_function if is_whole else None,
        "graph_version": graph.version,
    }
    provenance = Provenance("saved_model", main_file.parent, options, [main_file])
    return load_state(
        SourceModel(graph.nodes, fed, results, provenance, graph.functions, initializers), saver
    )


def _find_main_file(path: Path) -> Path:
    if os.path.isfile(path) and path.name in SAVED_MODEL_FILES:
        return path
    if not os.path.isdir(path):
        state = "is a file" if os.path.exists(path) else "does not exist"
        raise ModelError(f"{path} {state}: a SavedModel is a folder that holds saved_model.pb")
    for name in SAVED_MODEL_FILES:
        if os.path.lexists(path / name):
            return path / name
    nested = [file.parent for depth in ("*", "*/*") for file in sorted(path.glob(f"{depth}/saved_model.pb"))]
    way_out = f"choose from {listing(nested)}" if nested else "name the folder of a SavedModel"
    raise ModelError(f"{path} holds no saved_model.pb: {way_out}")


def choose_meta_graph(saved_model: Message, tags: Sequence[str] | None, main_file: Path) -> Message:
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in saved_model.meta_graphs}
    if not by_tags:
        raise damaged(main_file, "it holds no graph")
    if tags is None and len(by_tags) == 1:
        return saved_model.meta_graphs[0]
    wanted = frozenset(["serve"] if tags is None else filter(None, tags))
    if wanted not in by_tags:
        choices = listing(repr(",".join(sorted(choice))) for choice in by_tags)
        raise UsageError(
            f"no graph has the tags {','.join(sorted(wanted))!r}: pass --tag with one of {choices}"
        )
    return by_tags[wanted]


def _choose_signature(names: Sequence[str], wanted: str | None) -> str:
    if wanted is None and len(names) == 1:
        return names[0]
    name = wanted or "serving_default"
    if name not in names:
        raise UsageError(
            f"the model has no signature {name!r}: pass --signature_def with one of {listing(names)}"
        )
    return name


def place_assets(meta: Message, graph: Graph, main_file: Path) -> list[str]:
    """Make the tensor that stands for each asset a constant of its path, and return the names of those."""
    assets = list(meta.asset_file_def)
    if not assets and (collection := entries(meta.collection_def).get("saved_model_assets")):
        assets = [parse_binary("AssetFileDef", item.value, main_file) for item in collection.any_list.value]
    names = [parse_ref(asset.tensor_info.name).node for asset in assets]
    for name, asset in zip(names, assets):
        path = path_inside(main_file, os.path.join("assets", asset.filename))
        graph.nodes[name] = constant_node(name, path_tensor(path))
    return names


def initializers_of(meta: Message) -> list[str]:
    if (signature := entries(meta.signature_def).get(_INIT_SIGNATURE)) is not None:
        names = [output.value.name for output in signature.outputs]
    else:
        collections = entries(meta.collection_def)
        found = [collections[key].node_list.value for key in _INIT_COLLECTIONS if key in collections]
        names = found[0] if found else []
    return [parse_ref(name).node for name in names]


def _interface_of(signature: Message, graph: Graph, name: str) -> tuple[list[SourceInput], dict[str, Ref]]:
    def refs(infos: dict[str, Message]) -> dict[str, Ref]:
        found = {key: parse_ref(infos[key].name) for key in _in_natural_order(infos)}
        for key, ref in found.items():
            if infos[key].WhichOneof("kind") in ("coo_sparse", "composite_tensor"):
                raise UnsupportedError(
                    f"{key!r} of the signature {name!r} is a sparse or ragged tensor, which ONNX lacks: "
                    "export a signature with its parts as plain tensors"
                )
            if ref.node not in graph.nodes:
                raise ModelError(
                    f"the signature {name!r} names {str(ref)!r}, which the graph lacks: it is damaged"
                )
        return found

    outputs = refs(entries(signature.outputs))
    if not outputs:
        raise UsageError(f"the signature {name!r} has no outputs: choose another with --signature_def")
    infos = entries(signature.inputs)
    inputs = [signature_input(graph, key, infos[key]) for key in refs(infos)]
    order = _argument_order(graph, next(iter(outputs.values())))
    return sorted(inputs, key=lambda source: order.get(source.ref, len(order))), outputs


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted so that output_2 comes before output_10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(20), name), name))


def _argument_order(graph: Graph, output: Ref) -> dict[Ref, int]:
    """A signature sorts its arguments by name, but hands them on in the order of the function it wraps."""
    call = graph.nodes[output.node]
    if call.op not in CALLS:
        return {}
    scope, wrapper = Scope(graph.nodes, graph.functions).enter(call)
    inner_calls = [node for node in wrapper.nodes.values() if node.op in CALLS]
    if len(inner_calls) != 1:
        return {}
    return {scope.arguments[ref]: n for n, ref in enumerate(inner_calls[0].inputs) if ref in scope.arguments}
