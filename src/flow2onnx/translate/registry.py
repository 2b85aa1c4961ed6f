"""`@tf_op`, and the table of handlers that it fills."""

import importlib
import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from flow2onnx.errors import UsageError

_BUILT_IN = "flow2onnx.handlers"
# Which module registers each built-in handler, so that a conversion imports only those that it needs.
INDEX = Path(__file__).with_name("handler_modules.json")
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    op: str
    function: Callable[..., Any]
    since: int
    on: type | None
    refusal: str = ""  # why the op is never converted, if so

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return f"{function.__module__}.{function.__qualname__}"

    @cached_property
    def attributes(self) -> frozenset[str] | None:
        """The attributes that the handler takes. None if it takes them all."""
        parameters = inspect.signature(self.function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return frozenset(
            parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
        )


_HANDLERS: dict[str, dict[type | None, Handler]] = {}


def tf_op(
    *ops: str, since: int = 11, replace: bool = False, on: type | None = None
) -> Callable[[_Function], _Function]:
    """Register the decorated function as the handler of these TensorFlow ops.

    The handler gets the Builder, then one argument per input of the op (a list where the op takes a
    list), then as keyword arguments the attributes that it names. It returns the output, or a sequence
    of them. `since` is the lowest opset that it works at. `replace` lets it take over from another
    handler. With `on`, it serves only when an input is that kind of `Composite`.
    """

    def register(function: _Function) -> _Function:
        if not getattr(function, "func", function).__module__.startswith("flow2onnx."):
            for op in ops:
                _import_handlers(op)  # a built-in one must not come after a plug-in's
        for op in ops:
            overloads = _HANDLERS.setdefault(op, {})
            if on in overloads and not replace:
                raise UsageError(
                    f"{op} already has the handler {overloads[on].name}; to take over, use"
                    f' @tf_op("{op}", replace=True)'
                )
            overloads[on] = Handler(op, function, since, on)
        return function

    return register


def refuse(ops: str, reason: str) -> None:
    """Register ops, separated by spaces, that are always refused. `reason` also names the way out."""
    for op in ops.split():
        _HANDLERS.setdefault(op, {})[None] = Handler(op, refuse, 0, None, reason)


def handler_for(op: str, inputs: Sequence[object] = ()) -> Handler | None:
    kinds = [*dict.fromkeys(map(type, inputs)), None]
    for kind in kinds:
        _import_handler(op, kind)
    overloads = _HANDLERS.get(op) or handlers_of(op)
    return next((overloads[kind] for kind in kinds if kind in overloads), None)


def handlers_of(op: str) -> Mapping[type | None, Handler]:
    """The op's handlers, by the kind of `Composite` that they are for."""
    _import_handlers(op)
    return _HANDLERS.get(op) or registered_ops().get(op, {})  # a handler works before the index lists it


@cache
def registered_ops() -> Mapping[str, Mapping[type | None, Handler]]:
    """The handlers of every op."""
    for package in (f"{_BUILT_IN}.tensorflow", _BUILT_IN):  # the other dialects build on TensorFlow's
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    return _HANDLERS


def _import_handlers(op: str) -> None:
    for module in _index().get(op, {}).values():
        importlib.import_module(f"{_BUILT_IN}.{module}")


@cache
def _import_handler(op: str, kind: type | None) -> None:
    if module := _index().get(op, {}).get(kind.__name__ if kind else ""):
        importlib.import_module(f"{_BUILT_IN}.{module}")


@cache
def _index() -> dict[str, dict[str, str]]:
    index: dict[str, dict[str, str]] = {}
    for module, entries in json.loads(INDEX.read_bytes()).items():
        for op, _, kind in (entry.partition(":") for entry in entries.split()):
            index.setdefault(op, {})[kind] = module
    return index
