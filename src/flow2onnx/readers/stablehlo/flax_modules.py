"""Calling a module of Flax NNX as a pure function, which gives back the variables that the call writes.

Each call runs on a copy of the module, so the user's own is left as it is. For that we must be able to find
the module: it is the function itself, the object of a bound method, an argument of a `functools.partial`,
or an entry of the signature. One that a function closes over cannot be replaced, and Flax refuses to write to
it.

Flax is never imported here. If the user has not imported it, there is no module.
"""

import functools
import gc
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import numpy as np

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.stablehlo.variables import Write

_JIT_WRAPPERS = ("JitWrapped", "PjitFunction")  # the classes of what `nnx.jit` and `jax.jit` return


def is_flax_object(item: object) -> bool:
    """Tell whether this holds variables of Flax NNX: a module, random streams, or a single variable."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(item, nnx.Module | nnx.Rngs | nnx.RngStream | nnx.Variable)


def _objects_in(function: Any) -> list[tuple[str, Any]]:
    """Return the objects of Flax that a function is bound to, each with its keyword if it has one."""
    if is_flax_object(function):
        return [("", function)]
    if isinstance(function, MethodType):
        return _objects_in(function.__self__)
    if isinstance(function, functools.partial):  # A method with the decorator `nnx.jit` is one too.
        bound = [*(("", item) for item in function.args), *function.keywords.items()]
        return _objects_in(function.func) + [(key, item) for key, item in bound if is_flax_object(item)]
    return _objects_in(function.__wrapped__) if type(function).__name__ in _JIT_WRAPPERS else []


def _bound_to(copies: Mapping[int, Any], function: Any) -> Any:
    """Return the function bound to copies of its Flax objects. `copies` maps an object's id to its copy."""
    if not _objects_in(function):
        return function
    if is_flax_object(function):
        return copies[id(function)]
    if isinstance(function, MethodType):
        return MethodType(function.__func__, _bound_to(copies, function.__self__))
    if isinstance(function, functools.partial):
        arguments = [copies.get(id(item), item) for item in function.args]
        keywords = {key: copies.get(id(item), item) for key, item in function.keywords.items()}
        return functools.partial(_bound_to(copies, function.func), *arguments, **keywords)
    return _bound_to(copies, function.__wrapped__)  # Without its jit it computes the same, and may write.


class FlaxCall:
    """A `PureCall` of a function that uses objects of Flax.

    A variable's key is its position in the flattened state of all those objects.

    `signature` holds the function's arguments by the names of its parameters. Where one of them is an object
    of Flax, a call passes a copy of that in place of whatever it is given.
    """

    def __init__(self, function: Any, signature: Sequence[tuple[str, Any]]) -> None:
        self._function = function
        self._signature = [item for _, item in signature]
        named = [*_objects_in(function), *(pair for pair in signature if is_flax_object(pair[1]))]
        self.objects = [item for _, item in named]
        self._plain_objects = _with_plain_variables(self.objects) if self.objects else []
        # The paths in the first object need no prefix, since it is the model.
        self._prefixes = [name if place else "" for place, (name, _) in enumerate(named)]

    def __call__(
        self, values: Mapping[Hashable, Any], arguments: Sequence[Any]
    ) -> tuple[Any, dict[Hashable, Write]]:
        import jax

        nnx = sys.modules["flax.nnx"]
        structure, state = nnx.split(self._plain_objects)
        leaves, tree = jax.tree.flatten_with_path(state)
        # `+=` changes an array of NumPy in place, so the call gets a copy of each.
        own = [saved.copy() if isinstance(saved, np.ndarray) else saved for _, saved in leaves]
        before = [values.get(position, value) for position, value in enumerate(own)]
        objects = nnx.merge(structure, jax.tree.unflatten(tree, before), copy=True)
        _copy_containers(objects)
        copies = {id(item): copied for item, copied in zip(self.objects, objects)}
        given = [copies.get(id(item), argument) for item, argument in zip(self._signature, arguments)]

        results = _bound_to(copies, self._function)(*given)

        new_structure, after = _split_without_records(objects)
        old_structure, old_arrays = _split_without_records(nnx.clone(self._plain_objects))
        if new_structure != old_structure or list(after) != list(old_arrays):
            raise self._structure_error([path for path in after if path not in old_arrays])
        writes: dict[Hashable, Write] = {}
        for position, ((path, saved), old) in enumerate(zip(leaves, before)):
            new = after.get(path, old)
            is_changed_in_place = isinstance(new, np.ndarray) and new.tobytes() != np.asarray(saved).tobytes()
            if position in values or new is not old or is_changed_in_place:
                writes[position] = Write(self._name_of(path), saved, new)
        return results, writes

    def _name_of(self, path: Sequence[Any]) -> str:
        """Return the name for the path to a variable, such as `layers/0/attention/cached_key`."""
        # A path has dict keys and list indices, of which the first is the position of the object. It may end
        # in the attribute that holds the variable's value, which is left out of the name.
        place, *keys = (each.key if hasattr(each, "key") else getattr(each, "idx", "") for each in path)
        return "/".join(filter(None, map(str, [self._prefixes[int(place)], *keys]))) or "variable"

    def _structure_error(self, new_paths: Sequence[Sequence[Any]]) -> UnsupportedError:
        """Return the refusal of a call that leaves the module with other attributes than it had."""
        if new_paths:
            return UnsupportedError(
                f"a call creates the variable {self._name_of(new_paths[0])!r}, so the next call may compute"
                " something else: create it in __init__, with the value that it starts from"
            )
        return UnsupportedError(
            "a call changes an attribute of the module that is no variable, which the file could not"
            " remember: keep that value in an nnx.Variable"
        )


def _with_plain_variables(objects: list[Any]) -> list[Any]:
    """Return the objects, or copies with plain arrays if a variable is one of JAX's mutable references."""
    nnx = sys.modules["flax.nnx"]
    variables = (item for _, item in nnx.iter_graph(objects) if isinstance(item, nnx.Variable))
    if not any(getattr(each, "ref", False) or getattr(each, "hijax", False) for each in variables):
        return objects
    return list(nnx.with_vars(objects, hijax=False, ref=False, allow_duplicates=True))


def _copy_containers(objects: Sequence[Any]) -> None:
    """Give copied modules their own plain lists, dicts and sets, which Flax lets a copy share."""
    nnx = sys.modules["flax.nnx"]
    for module in [item for _, item in nnx.iter_graph(objects) if isinstance(item, nnx.Module)]:
        attributes = vars(module)
        attributes |= {key: _with_new_containers(x) for key, x in attributes.items()}


def _with_new_containers(value: Any) -> Any:
    """Copy plain lists, dicts and sets at any depth, but nothing that they hold besides."""
    if type(value) is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [_with_new_containers(item) for item in value]
    return set(value) if type(value) is set else value


def _split_without_records(objects: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
    """Return the structure of these objects and their arrays by path, after taking out what `sow` recorded.

    By default `sow` appends a value to a tuple on each call, for the caller to look at. That is no state.
    """
    import jax

    nnx = sys.modules["flax.nnx"]
    nnx.pop(objects, lambda _, item: isinstance(item, nnx.Intermediate) and type(item.get_value()) is tuple)
    structure, state = nnx.split(objects)
    return structure, dict(jax.tree.flatten_with_path(state)[0])


@contextmanager
def modules_restored_on_error() -> Iterator[None]:
    """Put back the attributes of each module that a failed trace has emptied.

    `nnx.jit` updates a module by removing all its attributes and setting them anew. For a module that the
    traced function closes over, Flax refuses only the second step. Nothing tells which modules a function can
    reach, so the garbage collector is asked for all of them.
    """
    nnx = sys.modules.get("flax.nnx")
    objects = gc.get_objects() if nnx else []
    kinds = {kind for kind in set(map(type, objects)) if nnx and nnx.Module in kind.__mro__}
    saved = [(vars(item), dict(vars(item))) for item in objects if type(item) in kinds]
    del objects
    try:
        yield
    except Exception:
        for attributes, before in saved:
            attributes |= {name: value for name, value in before.items() if name not in attributes}
        raise


def advice_for(error: Exception) -> str:
    """Return the way out of an error that Flax has raised during tracing, or "" if none is known."""
    if "different trace level" in str(error) or type(error).__name__ == "TraceContextError":
        return (
            "the function changes a Flax module that it closes over: pass the module itself or one of its"
            " methods, or make it an argument and pass functools.partial(function, module)"
        )
    if "cache shape error" in str(error):
        return "give input_signature the batch size of init_cache, and a length of 1"
    return ""
