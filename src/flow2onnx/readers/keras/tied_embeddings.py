"""Loading a backbone whose config fails to say that its output layer is its embedding.

KerasHub 0.32 leaves `tie_word_embeddings` out of the config of some families, such as Llama. A tied model,
such as SmolLM2, is then saved whole, but KerasHub builds it untied and misses the weights of the output
layer. The weights themselves tell which it is, since Keras loads them only if every variable has exactly one.
"""

import gc
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from flow2onnx.readers.keras.hub_classes import is_hub_item

_SETTING = "tie_word_embeddings"
Load = Callable[[dict[str, object]], object]  # builds a model, given the custom objects by name


def tying_if_needed(keras: ModuleType, items: Iterable[Mapping[str, Any]], load: Load) -> Load:
    """Return a `load` that tries again with tied embeddings, if a config among `items` may have lost that."""
    configs = [(str(item.get("registered_name")), item.get("config")) for item in filter(is_hub_item, items)]
    classes = [(keras.saving.get_registered_object(name), config) for name, config in configs]
    suspects = {kind for kind, config in classes if _may_have_lost_setting(kind, config)}

    def load_either_way(custom_objects: dict[str, object]) -> object:
        try:
            return load(custom_objects)
        except ValueError as error:
            if "reverse_embeddings" not in str(error):
                raise
        from unittest.mock import patch  # only now, since it is slow to import

        gc.collect()  # frees the weights of the first attempt, whose layers refer to each other
        with ExitStack() as patches:
            for kind in suspects:
                patches.enter_context(patch.object(kind, "from_config", partial(_tied, kind.from_config)))
            return load(custom_objects)

    return load_either_way if suspects else load


def _may_have_lost_setting(kind: object, config: object) -> bool:
    """Tell whether a class takes the setting, and its config does not have it."""
    takes_it = isinstance(kind, type) and _SETTING in inspect.signature(kind).parameters
    return takes_it and isinstance(config, dict) and _SETTING not in config


def _tied(from_config: Callable[[dict[str, Any]], object], config: dict[str, Any]) -> object:
    return from_config({**config, _SETTING: True})
