"""The variables that a model writes while JAX traces it, such as a decode cache or batch statistics.

An exported function of JAX remembers nothing. So each such variable becomes one more argument of the
function, and its new value one more result. The source graph then has TensorFlow's own ops around the module:

    ReadVariableOp(v) -> XlaCallModule -> AssignVariableOp(v)

From there on it is state like that of a SavedModel (see `source/state/`). All other variables stay constants
inside the module.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flow2onnx.errors import Flow2OnnxError, UnsupportedError
from flow2onnx.readers.stablehlo.forwarding import forwarded_arguments
from flow2onnx.source.graph import Ref, SourceNode, variable_node


class Write(NamedTuple):
    """What one call has done to a variable."""

    name: str  # as the user knows the variable
    saved: Any  # the value that the user's model holds
    new: Any


# A model as a pure function. It takes values for some variables, by keys of its own choice, and then the
# model's arguments. The other variables have their saved values. It returns the model's results, and a write
# for at least each variable that it was given or may have changed. The user's model stays as it is.
PureCall: TypeAlias = Callable[[Mapping[Hashable, Any], Sequence[Any]], tuple[Any, Mapping[Hashable, Write]]]


@dataclass(frozen=True)
class WrittenVariable:
    """A variable that a call changes. A random key is held as the integers that it consists of."""

    key: Hashable
    name: str
    saved: np.ndarray
    shape: tuple[Any, ...]  # with a symbolic dim where a call changes the size
    key_kind: Any = None  # JAX's implementation of the random key, if it is one


def call_with_arrays(
    call: PureCall, variables: Sequence[WrittenVariable], values: Sequence[Any], arguments: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Call the model with a plain array for each variable. Return its results, and the new arrays."""
    import jax

    given = {
        each.key: value if each.key_kind is None else jax.random.wrap_key_data(value, impl=each.key_kind)
        for each, value in zip(variables, values)
    }
    results, writes = call(given, arguments)
    return results, [_as_array(writes[each.key].new) for each in variables]


def _is_random_key(value: Any) -> bool:
    import jax

    return isinstance(value, jax.Array) and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _as_array(value: Any) -> Any:
    """Return a variable's value as an array of numbers. It may be a Python number or a random key."""
    import jax

    return jax.random.key_data(value) if _is_random_key(value) else jax.numpy.asarray(value)


def written_variables(call: PureCall, arguments: Sequence[Any], scope: Any) -> list[WrittenVariable]:
    """Trace the model on the specs `arguments`, and return the variables that it changes.

    `scope` is that of the symbolic dims in the specs.
    """
    import jax

    writes = _changes(call, arguments)
    variables = []
    for key, write in writes.items():
        saved = np.asarray(_as_array(write.saved))
        key_kind = jax.random.key_impl(write.saved) if _is_random_key(write.saved) else None
        variables.append(WrittenVariable(key, write.name, saved, saved.shape, key_kind))
    new_types = _new_types(call, variables, arguments)
    for variable, new in zip(variables, new_types):
        if (new.dtype, new.ndim) != (variable.saved.dtype, variable.saved.ndim):
            raise UnsupportedError(
                f"{_change_of(variable, new)}: give it a first value of the type and rank that it will have"
            )
    if all(variable.shape == new.shape for variable, new in zip(variables, new_types)):
        return variables
    return _with_open_dims(call, variables, new_types, arguments, scope)


def _changes(call: PureCall, arguments: Sequence[Any]) -> dict[Hashable, Write]:
    """Return the writes of one call, without those that give a variable the value that it had.

    The first trace finds the variables that are assigned. It runs on the saved values, so that a model may
    use a variable that it only reads as a Python number. The second trace takes the assigned variables as
    arguments, to see which of them come back unchanged.
    """
    import jax

    writes: dict[Hashable, Write] = {}
    jax.eval_shape(lambda given: writes.update(call({}, given)[1]), arguments)
    if not writes:
        return {}

    def new_values(values: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        after = call(dict(zip(writes, values)), given)[1]
        return [after[key].new for key in writes]

    jaxpr = jax.make_jaxpr(new_values)([write.saved for write in writes.values()], arguments)
    origins = enumerate(forwarded_arguments(jaxpr))
    return {key: writes[key] for key, (position, origin) in zip(writes, origins) if origin != position}


def specs_of(variables: Sequence[WrittenVariable]) -> list[Any]:
    """Return a `jax.ShapeDtypeStruct` for each variable."""
    import jax

    return [jax.ShapeDtypeStruct(variable.shape, variable.saved.dtype) for variable in variables]


def _new_types(call: PureCall, variables: Sequence[WrittenVariable], arguments: Sequence[Any]) -> list[Any]:
    """Return the shape and the element type that each variable has after a call."""
    import jax

    def new_values(values: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        return call_with_arrays(call, variables, values, given)[1]

    return list(jax.eval_shape(new_values, specs_of(variables), arguments)) if variables else []


def _with_open_dims(
    call: PureCall,
    variables: Sequence[WrittenVariable],
    new_types: Sequence[Any],
    arguments: Sequence[Any],
    scope: Any,
) -> list[WrittenVariable]:
    """Make each dim that a call changes symbolic, such as the length of a cache, or refuse the model.

    Two dims share a symbol if they have the same old size and the same new size, since a model may need them
    to be equal, as with keys and values. A symbol of JAX is at least 1 and a cache may be empty, so each dim
    is its symbol minus 1.
    """
    import jax

    symbols: dict[tuple[Any, Any], Any] = {}

    def open_dim(old: Any, new: Any) -> Any:
        if old != new and (old, new) not in symbols:
            symbols[old, new] = jax.export.symbolic_shape(f"state_size{len(symbols)} - 1", scope=scope)[0]
        return symbols.get((old, new), old)

    pairs = list(zip(variables, new_types))
    opened = [replace(each, shape=tuple(map(open_dim, each.shape, new.shape))) for each, new in pairs]
    change = next(_change_of(each, new) for each, new in pairs if each.shape != new.shape)
    refusal = UnsupportedError(
        f"{change}, and the model cannot be traced for any size of it: give it a first value of the shape"
        " that it will have, and fix that size in input_signature"
    )
    try:
        later_types = _new_types(call, opened, arguments)
    except Flow2OnnxError:
        raise
    except Exception as error:
        raise refusal from error
    # The next call must take what this one gives: a fixed dim stays, and those of one symbol stay equal.
    next_sizes: dict[Any, Any] = {}
    for variable, later in zip(opened, later_types):
        for old, new in zip(variable.shape, later.shape):
            if new != (old if isinstance(old, int) else next_sizes.setdefault(old, new)):
                raise refusal
    return opened


def _change_of(variable: WrittenVariable, new: Any) -> str:
    """Describe how a call changes the type or the shape of a variable."""
    old, now = (f"{each.dtype}[{', '.join(map(str, each.shape))}]" for each in (variable.saved, new))
    return f"a call changes the variable {variable.name!r} from {old} to {now}"


def variable_nodes(
    variables: Sequence[WrittenVariable], new_values: Sequence[Ref]
) -> tuple[list[SourceNode], list[SourceNode], list[SourceNode]]:
    """Return the nodes for these variables: their handles, their reads, and the writes of `new_values`."""
    handles, reads, writes = [], [], []
    for position, (variable, new) in enumerate(zip(variables, new_values)):
        handle = variable_node(f"variable_{position}", variable.saved)
        shape = tuple(dim if isinstance(dim, int) else None for dim in variable.shape)
        handles.append(replace(handle, attrs={**handle.attrs, "shape": shape, "debug_name": variable.name}))
        attrs = {"dtype": variable.saved.dtype}
        reads.append(SourceNode(f"{handle.name}/read", "ReadVariableOp", [Ref(handle.name)], attrs))
        writes.append(SourceNode(f"{handle.name}/write", "AssignVariableOp", [Ref(handle.name), new], attrs))
    return handles, reads, writes
