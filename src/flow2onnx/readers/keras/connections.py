"""Checking that the layers in a Keras config connect. Keras waits forever for an input that never comes."""

from collections.abc import Iterator
from typing import Any


def unconnected_layer(layers: Any) -> str | None:
    """The name of a layer of a functional model that can never be called, if there is one."""
    wired = [
        layer for layer in layers if isinstance(layer, dict) and isinstance(layer.get("inbound_nodes"), list)
    ]
    waiting = {
        str(layer.get("name")): [list(_sources(call)) for call in layer["inbound_nodes"]] for layer in wired
    }
    # A nested model may count the call that built it, so its numbers may be one ahead.
    ahead = {
        str(layer.get("name"))
        for layer in wired
        if isinstance(c := layer.get("config"), dict) and "layers" in c
    }
    calls = {name: 0 if pending else 1 for name, pending in waiting.items()}  # an input needs no call

    def is_ready(name: str, number: int) -> bool:
        return calls.get(name, 0) > max(number - (name in ahead), 0)

    progressed = True
    while progressed:
        progressed = False
        for name, pending in waiting.items():
            while pending and all(is_ready(*source) for source in pending[0]):
                del pending[0]
                calls[name] += 1
                progressed = True
    return next((name for name, pending in waiting.items() if pending), None)


def _sources(call: Any) -> Iterator[tuple[str, int]]:
    """The layer, and the number of its call, that each tensor among the arguments comes from."""
    pending = [call]
    while pending:
        match pending.pop():
            case [str(name), int(number), int(), *rest] if number >= 0:
                yield name, number
                pending += rest
            case list(items):
                pending += items
            case dict(items):
                pending += items.values()
