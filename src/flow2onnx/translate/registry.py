"""`@tf_op`, and the table of handlers that it fills."""

import importlib
import inspect
import pkgutil
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from flow2onnx.errors import UsageError

_BUILT_IN = "flow2onnx.handlers"  # found like a plug-in: by name, and every module in it is imported
_USUAL_DIALECTS = ("tensorflow", "tflite")  # the others are imported once an op of theirs turns up
_OF_ANOTHER_DIALECT = re.compile(r"\w+\.|Xla")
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
_LOADING = threading.RLock()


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
        if not getattr(function, "func", function).__module__.startswith(f"{_BUILT_IN}."):
            load_built_in_handlers(every_dialect=any(map(_OF_ANOTHER_DIALECT.match, ops)))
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


def load_built_in_handlers(*, every_dialect: bool = False) -> None:
    with _LOADING:
        for dialect in _USUAL_DIALECTS:
            _import_families(f"{_BUILT_IN}.{dialect}")
        if every_dialect:
            _import_families(_BUILT_IN)


@cache
def _import_families(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def registered_ops() -> Mapping[str, Mapping[type | None, Handler]]:
    """Each op's handlers, by the kind of `Composite` that they are for."""
    load_built_in_handlers()
    return _HANDLERS


def handler_for(op: str, inputs: Sequence[object] = ()) -> Handler | None:
    if op not in _HANDLERS and _OF_ANOTHER_DIALECT.match(op):
        load_built_in_handlers(every_dialect=True)
    overloads = _HANDLERS.get(op, {})
    return next((overloads[type(item)] for item in inputs if type(item) in overloads), overloads.get(None))
