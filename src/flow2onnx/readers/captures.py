"""The variables, constants and lookup tables that a traced function has captured, as nodes of its graph.

A function does not hold the weights that it uses. It *captures* them: each is a further placeholder in its
graph, after those of its arguments, which TensorFlow feeds on every call. The source graph must be complete,
so each such placeholder is replaced by a node that holds the present value.
"""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.errors import UnsupportedError, UsageError
from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.graphdef.state import table_import
from flow2onnx.readers.protobuf.values import read_only, string_array
from flow2onnx.source.graph import SourceNode, constant_node, variable_node


class Captures(NamedTuple):
    """Nodes that stand for what a function has captured. Each capture has the name of its placeholder."""

    nodes: list[SourceNode]
    initializers: list[str]  # the nodes among them that fill tables


def captures_of(concrete: Any) -> Captures:
    """Read the present values of the variables, constants and tables that a concrete function captures."""
    placeholders = concrete.inputs[len(concrete.inputs) - len(concrete.captured_inputs) :]
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captures = Captures([], [])
    for tensor, captured in zip(placeholders, concrete.captured_inputs):
        name = tensor.op.name
        if id(captured) in variables:
            captures.nodes.append(_variable(name, variables[id(captured)]))
        elif not hasattr(captured, "numpy"):
            raise UsageError("the model belongs to a graph of TensorFlow 1: convert it with from_graph_def")
        elif captured.dtype.name == "resource":
            captures.nodes.extend(_captured_table(name, captured))
            captures.initializers.append(captures.nodes[-1].name)
        else:
            captures.nodes.append(constant_node(name, _to_array(captured)))
    return captures


def _variable(name: str, variable: Any) -> SourceNode:
    """Make the node of a variable.

    If the model writes the variable, it becomes an input of the file. So the node keeps its name and its
    declared shape.
    """
    node = variable_node(name, _to_array(import_framework("tensorflow").convert_to_tensor(variable)))
    shape = None if variable.shape.rank is None else tuple(variable.shape)
    return replace(node, attrs={**node.attrs, "shape": shape, "debug_name": variable.name.removesuffix(":0")})


def _to_array(tensor: Any) -> np.ndarray:
    """Return a tensor's values. Numbers share their memory with the tensor, which never changes."""
    if tensor.dtype.name == "variant":
        raise UnsupportedError("the model captures a variant tensor: make that inside the function")
    if tensor.dtype.name == "string":
        return read_only(string_array(np.array(tensor.numpy(), object).flat).reshape(tensor.shape))
    is_scalar = tensor.shape.rank == 0  # NumPy cannot view one of bfloat16
    return read_only(np.asarray(tensor.numpy() if is_scalar else tensor))


def _captured_table(name: str, handle: Any) -> list[SourceNode]:
    """Make the nodes of a lookup table with its present content. The last of them fills it.

    A handle does not tell the dtypes of the table's keys and values, so each pair is tried.
    """
    tf = import_framework("tensorflow")
    key_dtypes = (tf.string, tf.int64, tf.int32)
    value_dtypes = (*key_dtypes, tf.float32, tf.float64, tf.bool)
    for key_dtype, value_dtype in product(key_dtypes, value_dtypes):
        try:  # a look-up checks the dtypes, where an export with wrong ones ends the process
            no_keys, default = tf.zeros([0], key_dtype), tf.zeros([], value_dtype)
            tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=no_keys, default_value=default)
        except tf.errors.OpError:
            continue
        exported = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype)
        keys, values = map(_to_array, exported)
        if keys.ndim == values.ndim == 1:
            order = np.argsort(keys, kind="stable")  # a hash table's own order differs from run to run
            table = SourceNode(
                name, "HashTableV2", attrs={"key_dtype": keys.dtype, "value_dtype": values.dtype}
            )
            return [table, *table_import(name, [keys[order], values[order]])]
    raise UnsupportedError(
        f"the model captures the resource {name!r}, which is no variable or plain lookup table: "
        "export it as a SavedModel"
    )
