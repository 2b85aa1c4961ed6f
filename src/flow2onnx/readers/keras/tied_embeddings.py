"""Loading a backbone whose config fails to say that its output layer is its embedding.

KerasHub 0.32 leaves `tie_word_embeddings` out of the config of some families, such as Llama. A tied model,
such as SmolLM2, is then saved whole, but KerasHub builds it untied and misses the weights of the output
layer. The saved weights tell which it is, so we tie the layer as they are loaded.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from flow2onnx.readers.keras.hub_classes import is_hub_item

_SETTING = "tie_word_embeddings"


@contextmanager
def tying_as_saved(keras: ModuleType, items: Iterable[Mapping[str, Any]]) -> Iterator[None]:
    """While the block runs, tie each embedding that was saved tied, if a config may have lost that."""
    if not any(_may_have_lost_setting(keras, item) for item in items if is_hub_item(item)):
        yield
        return
    from unittest.mock import patch  # only now, since it is slow to import

    embedding_class = keras.layers.ReversibleEmbedding
    load = embedding_class.load_own_variables

    def tie_and_load(layer: Any, store: Any) -> None:
        of_output_layer = [weight for weight in layer.weights if weight.name.startswith("reverse_")]
        if of_output_layer and len(store.keys()) == len(layer.weights) - len(of_output_layer):
            layer.tie_weights = True
            for weight in of_output_layer:
                delattr(layer, weight.name)
        load(layer, store)

    with patch.object(embedding_class, "load_own_variables", tie_and_load):
        yield


def _may_have_lost_setting(keras: ModuleType, item: Mapping[str, Any]) -> bool:
    """Tell whether a serialized object's class takes the setting, and its config does not have it."""
    kind = keras.saving.get_registered_object(str(item.get("registered_name")))
    takes_it = isinstance(kind, type) and _SETTING in inspect.signature(kind).parameters
    return takes_it and _SETTING not in item["config"]
