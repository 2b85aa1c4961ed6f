"""What is told of a folder for text generation, as plain data. The fields are the report's keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Continuation:
    """What the file has written after a prompt, always taking the likeliest token."""

    prompt: str | None  # These two are None if there is no tokenizer.
    text: str | None
    tokens_per_second: float
    runtime: str


@dataclass(frozen=True)
class Quality:
    """How a file of lower precision predicts the next token, through its cache, beside the source."""

    decibels: float  # signal to error, once the mean logit of each position is subtracted
    top1: float  # the share of the tokens after which the same token is the likeliest
    perplexity: float
    source_perplexity: float
    tokens: int  # on how many this was measured
    texts_are_generated: bool


@dataclass(frozen=True)
class Generation:
    """The report's key `generation`."""

    family: str
    caches: int  # the number of layers that have keys and values of their own
    context_length: int
    updates_cache_in_place: bool | None  # None if a file was only checked
    continuation: Continuation | None = None  # None with --no-verify, and after a mismatch
    quality: Quality | None = None  # None in float32
