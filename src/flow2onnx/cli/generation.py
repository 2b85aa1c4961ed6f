"""The rows of the summary that tell of a folder for text generation."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flow2onnx.generation.figures import Generation


def generation_rows(generation: Generation) -> dict[str, list[str]]:
    """Return the rows as texts by label."""
    cache = (
        f"{generation.caches} layer{'s' * (generation.caches > 1)}, up to {generation.context_length} tokens"
    )
    rows = {"cache": [cache + (", updated in place" if generation.updates_cache_in_place else "")]}
    if quality := generation.quality:
        change = quality.perplexity / quality.source_perplexity - 1
        texts = "text that the model wrote" if quality.texts_are_generated else "your text"
        rows["quality"] = [
            f"{quality.decibels:.1f} dB, top-1 agrees in {quality.top1:.1%}, perplexity"
            f" {quality.source_perplexity:.4g} -> {quality.perplexity:.4g} ({change:+.1%})",
            f"against Keras, through the cache, on {quality.tokens} tokens of {texts}",
        ]
    if written := generation.continuation:
        shown = [] if written.text is None else [f"{written.prompt} |{written.text}"]
        rows["generates"] = [*shown, f"{written.tokens_per_second:.0f} tokens a second in {written.runtime}"]
    return rows
