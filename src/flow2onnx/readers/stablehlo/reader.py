"""Reading a file that `jax.export` has serialized, or a JAX function in memory.

Either gives a StableHLO module, and the source graph is one XlaCallModule node that holds it.
`with_stablehlo` later unpacks that node, just as it does in a SavedModel.

JAX's arguments and results may be *trees*: nested tuples, lists and dicts, whose *leaves* are the arrays. An
ONNX model has a flat list of named inputs and outputs, so most of this module is about naming the leaves.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.errors import Flow2OnnxError, ModelError, UnsupportedError, UsageError
from flow2onnx.files import map_file
from flow2onnx.readers.frameworks import reason_of
from flow2onnx.readers.stablehlo.flax_modules import (
    FlaxCall,
    advice_for,
    is_flax_object,
    modules_restored_on_error,
)
from flow2onnx.readers.stablehlo.module_calls import CALL_MODULE
from flow2onnx.readers.stablehlo.original import JaxOriginal
from flow2onnx.readers.stablehlo.variables import (
    PureCall,
    WrittenVariable,
    call_with_arrays,
    specs_of,
    variable_nodes,
    written_variables,
)
from flow2onnx.source.graph import Ref, SourceInput, SourceModel, SourceNode
from flow2onnx.source.interface import narrowed
from flow2onnx.source.reachability import placeholder


def read_exported(
    path: Path, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> SourceModel:
    """Read a file that `jax.export` has serialized. Each leaf of its arguments and results gets a name."""
    jax = _import_jax()
    data = bytearray(map_file(path))
    try:
        exported = jax.export.deserialize(data)
    except Exception as error:  # a flatbuffer has no checksum, so damage shows as any error
        raise ModelError(
            f"JAX cannot read {path} ({reason_of(error)}): export it again, from a function whose arguments"
            " and results are arrays in plain tuples, lists and dicts"
        ) from error
    input_names = _argument_names(exported)
    output_names = _leaf_names(jax, exported.out_tree, "output")
    whole = exported_model(exported, input_names, output_names, path)
    whole = replace(whole, original=replace(whole.original, files=[path]))
    return with_chosen_interface(whole, inputs, outputs)


def with_chosen_interface(
    whole: SourceModel, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> SourceModel:
    """Give a module's inputs the user's shapes, and keep only the chosen outputs.

    The user can name only the module's own inputs and outputs, and no tensor inside it.
    """
    assert isinstance(whole.original, JaxOriginal)
    model = narrowed(whole, inputs, outputs)
    chosen = [name if name in model.outputs else None for name in whole.outputs]
    return replace(model, original=replace(whole.original, outputs=chosen))


def read_jax_function(function: Any, input_signature: Any) -> SourceModel:
    """Export a JAX function or a module of Flax NNX for this signature, and read the result.

    Inputs are named after the function's parameters, unless a spec has a name of its own, as TensorFlow's
    can. A module that stands in the signature is passed to the function, and is no input.
    """
    import inspect

    _import_jax()
    if not callable(function) or input_signature is None:
        raise UsageError(
            "from_jax takes a function or a Flax module, and a list with a jax.ShapeDtypeStruct for each"
            " argument"
        )
    arguments = tuple(input_signature) if isinstance(input_signature, list | tuple) else (input_signature,)
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [p.name for p in inspect.signature(function).parameters.values() if p.kind in kinds]
    parameters += [f"input_{place}" for place in range(len(parameters), len(arguments))]
    flax_call = FlaxCall(function, list(zip(parameters, arguments)))
    with modules_restored_on_error():
        if flax_call.objects:
            specs = [None if is_flax_object(argument) else argument for argument in arguments]
            return read_pure_call(flax_call, specs, parameters)
        return read_pure_call(lambda _, given: (function(*given), {}), arguments, parameters, may_write=False)


def read_pure_call(
    call: PureCall, arguments: Sequence[Any], parameters: Sequence[str], *, may_write: bool = True
) -> SourceModel:
    """Export a model with the variables that it writes, and read the result.

    `arguments` has a tree of specs for each of the model's `parameters`. Finding the variables takes a trace
    of its own, which is skipped if `may_write` is false.
    """
    jax = _import_jax()
    leaves, tree = jax.tree.flatten_with_path(tuple(arguments))
    input_names = _distinct(
        getattr(leaf, "name", None) or _name_of(parameters[path[0].idx] + jax.tree_util.keystr(path[1:]))
        for path, leaf in leaves
    )
    result_trees: list[Any] = []

    def flat(*arrays: Any) -> Any:
        """Call the model on flat arguments and flatten its results, but keep their tree for the names.

        The values of the variables follow the arguments, and their new values follow the results.
        """
        given, values = jax.tree.unflatten(tree, arrays[: len(leaves)]), arrays[len(leaves) :]
        nested, new_values = call_with_arrays(call, variables, values, given)
        results, result_tree = jax.tree.flatten(nested)
        result_trees.append(result_tree)
        return [*results, *new_values]

    try:
        scope = _scope_of(jax, [leaf for _, leaf in leaves])
        specs = _specs(jax, [leaf for _, leaf in leaves], input_names, scope)
        variables = written_variables(call, jax.tree.unflatten(tree, specs), scope) if may_write else []
        exported = jax.export.export(jax.jit(flat), platforms=["cpu"])(*specs, *specs_of(variables))
        serialized = bytes(exported.serialize())
    except Flow2OnnxError:
        raise
    except Exception as error:
        reason = "; ".join(filter(None, [reason_of(error), advice_for(error)]))
        raise ModelError(f"JAX cannot export the function for this input_signature: {reason}") from error
    output_names = _leaf_names(jax, result_trees[-1], "output")
    return exported_model(exported, input_names, output_names, serialized, variables)


def _import_jax() -> Any:
    """Import JAX, which is an optional dependency, or say how to install it."""
    try:
        import jax.export
    except ImportError as error:
        raise UsageError(f"this model needs JAX ({error}): pip install 'flow2onnx[jax]'") from error
    return jax


def _scope_of(jax: Any, leaves: Sequence[Any]) -> Any:
    """Return the scope of the user's symbolic dims, or else a new one. An export can have only one scope."""
    scopes = [dim.scope for leaf in leaves for dim in leaf.shape if jax.export.is_symbolic_dim(dim)]
    return scopes[0] if scopes else jax.export.SymbolicScope()


def _specs(jax: Any, leaves: Sequence[Any], names: Sequence[str], scope: Any) -> list[Any]:
    """Return a `jax.ShapeDtypeStruct` for each leaf of the signature, with a symbol for each dim of None.

    A first dim of None is `batch`, which all inputs share. Any other None is a size of its own.
    """
    specs = []
    stems = _distinct(re.sub(r"\W|^(?=\d)", "_", name) for name in names)
    for leaf, stem in zip(leaves, stems):
        shape = list(leaf.shape)
        for axis, dim in enumerate(shape):
            if dim is None:
                symbol = f"{stem}_dim{axis}" if axis else "batch"
                shape[axis] = jax.export.symbolic_shape(symbol, scope=scope)[0]
        dtype = getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)  # TensorFlow's types have that attribute.
        specs.append(jax.ShapeDtypeStruct(shape, dtype))
    return specs


def _name_of(path: str) -> str:
    """Return a name for the path to a leaf: `batch['image'][0]` becomes `batch_image_0`."""
    return "_".join(re.findall(r"\w+", path))


def _distinct(names: Iterable[str]) -> list[str]:
    """Return the names, with underscores appended to each that repeats an earlier one."""
    found: list[str] = []
    for name in names:
        while name in found:
            name += "_"
        found.append(name)
    return found


def _leaf_names(jax: Any, tree: Any, stem: str) -> list[str]:
    """Return a name for each leaf of a tree, from the keys that lead to it.

    `{"scores": a}` gives `scores`. Where there is no key, or the path begins with a position, `stem` goes
    first: `(a, b)` gives `output_0` and `output_1`.
    """
    leaves, _ = jax.tree.flatten_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))
    names = [_name_of(jax.tree_util.keystr(path)) for path, _ in leaves]
    return _distinct(name if name and not name[0].isdigit() else f"{stem}_{name or 0}" for name in names)


def _argument_names(exported: Any) -> list[str]:
    """Return the name that the module notes for each argument of an exported function, or `input_N`.

    The module takes only the arguments that the function reads, and may take symbolic dims before them. So
    its names are matched to the arguments from the end.
    """
    from flow2onnx.readers.stablehlo.bytecode import argument_names, opened

    with opened(exported.mlir_module_serialized) as module:
        noted = dict(zip(reversed(exported.module_kept_var_idx), reversed(argument_names(module))))
    return _distinct(
        _name_of(noted.get(place, "")) or f"input_{place}" for place in range(len(exported.in_avals))
    )


def _static_dims(aval: Any) -> tuple[int | None, ...]:
    """Return the shape of one of JAX's abstract values, with None for each symbolic dim."""
    return tuple(dim if isinstance(dim, int) else None for dim in aval.shape)


def exported_model(
    exported: Any,
    input_names: list[str],
    output_names: list[str],
    serialized: Path | bytes,
    variables: Sequence[WrittenVariable] = (),
) -> SourceModel:
    """Make the source graph of an exported function: one XlaCallModule node, which holds its module.

    `serialized` is the same function as a file or as bytes, for verification to run in another process. The
    function's last arguments are the values of `variables`, and its last results their new values.
    """
    avals = [*zip(input_names, exported.in_avals), *zip(output_names, exported.out_avals)]
    key = next((name for name, aval in avals if not isinstance(aval.dtype, np.dtype)), None)
    if key:
        raise UnsupportedError(
            f"{key!r} is a random key, which is no plain array: pass jax.random.key_data(key), and call"
            " jax.random.wrap_key_data in the function"
        )
    if not output_names:
        raise ModelError("the function returns no array: let it return what the ONNX model should give")
    inputs = [
        SourceInput(name, Ref(f"argument_{place}"), aval.dtype, _static_dims(aval))
        for place, (name, aval) in enumerate(zip(input_names, exported.in_avals))
    ]
    attrs = {
        "module": exported.mlir_module_serialized,
        "version": exported.calling_convention_version,
        "platforms": [platform.upper() for platform in exported.platforms],
        "disabled_checks": [str(check) for check in exported.disabled_safety_checks],
        "Tout": [aval.dtype for aval in exported.out_avals],
        "Sout": [_static_dims(aval) for aval in exported.out_avals],
    }
    results = [Ref("module", place) for place in range(len(exported.out_avals))]
    results, new_values = results[: len(output_names)], results[len(output_names) :]
    handles, reads, writes = variable_nodes(variables, new_values)
    arguments = [*(given.ref for given in inputs), *(Ref(read.name) for read in reads)]
    call = SourceNode("module", CALL_MODULE, [arguments[i] for i in exported.module_kept_var_idx], attrs)
    nodes = [*map(placeholder, inputs), *handles, *reads, call, *writes]
    if writes:  # A write runs only if an output waits for it.
        types = {"T": attrs["Tout"][: len(results)]}
        nodes.append(SourceNode("results", "IdentityN", results, types, [write.name for write in writes]))
    outputs = {name: Ref(nodes[-1].name, place) for place, name in enumerate(output_names)}
    saved = {handle.name: handle.attrs["value"] for handle in handles}
    original = JaxOriginal(exported=serialized, inputs=input_names, outputs=output_names, variables=saved)
    return SourceModel({node.name: node for node in nodes}, inputs, outputs, original, is_one_module=True)
