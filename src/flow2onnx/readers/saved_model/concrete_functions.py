"""Calling a function of a SavedModel that has no signature, by way of its graph of Python objects."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from flow2onnx.errors import ModelError, UnsupportedError, UsageError
from flow2onnx.files import damaged
from flow2onnx.readers.checkpoint.saver import Saver
from flow2onnx.readers.graphdef.nodes import Graph
from flow2onnx.readers.graphdef.state import table_import
from flow2onnx.readers.protobuf.messages import parse_binary
from flow2onnx.readers.protobuf.schema import Message, entries
from flow2onnx.readers.protobuf.values import decode_dtype, decode_shape
from flow2onnx.readers.reachability import placeholder
from flow2onnx.readers.source import FunctionRef, Ref, SourceInput, SourceNode, variable_node


class SavedObjects:
    """Adds to `graph` the nodes that call a concrete function, and those for what it has captured."""

    def __init__(self, meta: Message, graph: Graph, saver: Saver, assets: Sequence[str], path: Path) -> None:
        objects = parse_binary("SavedObjectGraph", meta.object_graph_def, path)
        self._objects = dict(enumerate(objects.nodes))
        self._functions = entries(objects.concrete_functions)
        self._graph, self._saver, self._assets, self._path = graph, saver, dict(enumerate(assets)), path
        self._captured: dict[int, Ref | None] = {}
        self.initializers: list[str] = []

    def choices(self) -> str:
        """The end of a message that offers the concrete functions of `__call__`."""
        described = [
            f"{index} ({', '.join(f'{source.dtype} {source.shape}' for source in self._inputs(name))})"
            for index, name in enumerate(self._methods(0, "__call__"))
        ]
        return f", or pass --concrete_function with one of {', '.join(described)}" if described else ""

    def call(self, index: int) -> tuple[list[SourceInput], dict[str, Ref]]:
        names = self._methods(0, "__call__")
        if not 0 <= index < len(names):
            raise UsageError(f"the model has no concrete function {index}: use a signature{self.choices()}")
        inputs = self._inputs(names[index])
        for source in inputs:
            self._graph.nodes[source.ref.node] = placeholder(source)
        call = self._call("concrete_function/call", names[index], [source.ref for source in inputs])
        results = self._functions[names[index]].output_signature
        keys = [key for key, _ in _tensors(results)]
        if len(keys) != len(self._graph.functions[names[index]].results):
            raise _composite()
        if len(set(keys)) < len(keys) or not all(keys):
            keys = [f"output_{position}" for position in range(len(keys))]
        return inputs, {key: Ref(call, position) for position, key in enumerate(keys)}

    def _methods(self, owner: int, name: str) -> list[str]:
        children = self._objects[owner].children if owner in self._objects else ()
        methods = [self._objects.get(child.node_id) for child in children if child.local_name == name]
        names = [name for method in methods if method for name in method.function.concrete_functions]
        if not all(name in self._functions and name in self._graph.functions for name in names):
            raise damaged(self._path, "it lacks one of its functions")
        return names

    def _inputs(self, function: str) -> list[SourceInput]:
        specs = list(_tensors(self._functions[function].canonicalized_input_signature))
        names = [spec.name or key for key, spec in specs]
        if len(set(names)) < len(names) or not all(names):
            names = [parameter.node for parameter in self._graph.functions[function].parameters]
        return [
            SourceInput(
                name, Ref(f"concrete_function/input_{n}"), decode_dtype(s.dtype), decode_shape(s.shape)
            )
            for n, (name, (_, s)) in enumerate(zip(names, specs))
        ]

    def _call(self, name: str, function: str, arguments: Sequence[Ref] = ()) -> str:
        inputs = [*arguments, *map(self._capture, self._functions[function].bound_inputs)]
        body = self._graph.functions[function]
        if len(inputs) != len(body.parameters):
            raise _composite()
        attrs = {"f": FunctionRef(function), "Tin": [*body.parameter_dtypes], "Tout": [*body.result_dtypes]}
        self._graph.nodes[name] = SourceNode(name, "StatefulPartitionedCall", inputs, attrs)
        return name

    def _capture(self, number: int) -> Ref:
        if number not in self._captured:
            self._captured[number] = None
            self._captured[number] = self._make(number, f"concrete_function/object_{number}")
        ref = self._captured[number]
        if ref is None:
            raise damaged(self._path, "an object is made from itself")
        return ref

    def _make(self, number: int, name: str) -> Ref:
        saved = self._objects.get(number)
        kind = saved.WhichOneof("kind") if saved else None
        if saved and kind == "constant":
            return Ref(saved.constant.operation)
        if saved and kind == "asset" and saved.asset.asset_file_def_index in self._assets:
            return Ref(self._assets[saved.asset.asset_file_def_index])
        if kind == "variable" and (keys := self._checkpoint_keys.get(number)):
            self._graph.nodes[name] = variable_node(name, self._saver.checkpoint.read(keys[0]))
            return Ref(name)
        if kind == "resource" and (makers := self._methods(number, "_create_resource")):
            return self._make_table(number, name, makers[0])
        raise UnsupportedError("the function captures an object that is no tensor: export it as a signature")

    def _make_table(self, number: int, name: str, maker: str) -> Ref:
        tables = [node for node in self._graph.functions[maker].nodes.values() if "HashTable" in node.op]
        if len(tables) != 1 or tables[0].inputs:
            raise UnsupportedError("the function captures a resource that we cannot make: export a signature")
        self._graph.nodes[name] = SourceNode(
            name, tables[0].op, attrs={**tables[0].attrs, "shared_name": name}
        )
        self._captured[number] = Ref(name)  # its initializer captures it in turn
        if keys := self._checkpoint_keys.get(number):
            parts = keys if len(keys) == 2 else [f"{keys[0]}-keys", f"{keys[0]}-values"]
            for node in table_import(name, [self._saver.checkpoint.read(key) for key in sorted(parts)]):
                self._graph.nodes[node.name] = node
            self.initializers.append(node.name)
        for function in self._methods(number, "_initialize")[:1]:
            self.initializers.append(self._call(f"{name}/initialize", function))
        return Ref(name)

    @cached_property
    def _checkpoint_keys(self) -> dict[int, list[str]]:
        stored = self._saver.checkpoint.read("_CHECKPOINTABLE_OBJECT_GRAPH")
        if stored.shape != () or not stored.dtype.hasobject:
            raise ModelError("the checkpoint has no graph of objects: the model is damaged")
        objects = parse_binary(
            "TrackableObjectGraph", stored.item().encode(errors="surrogateescape"), self._path
        )
        return {n: [a.checkpoint_key for a in node.attributes] for n, node in enumerate(objects.nodes)}


def _tensors(value: Message, key: str = "") -> Iterator[tuple[str, Message]]:
    """The tensors of a nested structure as `tf.nest.flatten` orders them, each with its key in a dict."""
    kind = value.WhichOneof("kind")
    if kind == "tensor_spec_value":
        yield key, value.tensor_spec_value
    elif kind == "dict_value":
        for name, item in sorted(entries(value.dict_value.fields).items(), key=lambda pair: pair[0]):
            yield from _tensors(item, name)
    elif kind == "named_tuple_value":
        for pair in value.named_tuple_value.values:
            yield from _tensors(pair.value, pair.key)
    elif kind:
        for item in getattr(value, kind).values:
            yield from _tensors(item)


def _composite() -> UnsupportedError:
    return UnsupportedError("the function takes or gives more than plain tensors: export it as a signature")
