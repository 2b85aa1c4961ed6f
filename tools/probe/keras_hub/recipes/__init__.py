"""Building each class of KerasHub at a tiny size.

Most families name their sizes alike, so each argument that a class requires is taken from `SIZES`. A class
that needs more, or has features that are off by default, has its own arguments in one of the modules here.
Those switch on what the family's presets use, such as sliding windows, soft caps and a vision encoder.
"""

import inspect
from typing import Any

from keras_hub.models import Task

from tools.probe.keras_hub.recipes import images, multimodal, text
from tools.probe.keras_hub.recipes.sizes import SIZES, ConfigOf, Tiny

_RECIPES = text.RECIPES | images.RECIPES | multimodal.RECIPES


class NoRecipe(Exception):
    """A class requires an argument for which there is no tiny value here."""


def build(cls: type, **given: Any) -> Any:
    """Build a class with the given arguments, those of its recipe, and `SIZES` for all others."""
    arguments = {"backbone": Tiny(cls.backbone_cls)} if issubclass(cls, Task) else {}
    arguments |= _RECIPES.get(cls.__name__, {}) | given
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in ("self", *arguments):
            if name not in SIZES:
                raise NoRecipe(f"{cls.__name__} needs a value for {name}")
            arguments[name] = SIZES[name]
    return cls(**{name: _resolved(argument) for name, argument in arguments.items()})


def _resolved(argument: Any) -> Any:
    if isinstance(argument, ConfigOf):
        return _resolved(argument.part).get_config()
    return build(argument.cls, **argument.arguments) if isinstance(argument, Tiny) else argument
