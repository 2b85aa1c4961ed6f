"""The two configs by which onnxruntime-genai and transformers.js run a folder with a language model."""

import json
from dataclasses import dataclass
from typing import Any

from flow2onnx.source.tokenizer import Tokenizer
from flow2onnx.writer.model_folder import CONFIG_FILES, MODEL_FILE

# A cache that is updated in place is allocated for `max_length` tokens at once, so we cap that default. A
# program can raise it up to the context length.
_USUAL_MAX_LENGTH = 4096


@dataclass(frozen=True)
class DecoderDescription:
    """What a runtime must know of the graph to make its inputs."""

    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    vocabulary_size: int
    context_length: int
    takes_positions: bool  # whether the graph has the input `position_ids`
    shares_cache_buffer: bool  # whether it updates the cache in place, as only GroupQueryAttention does
    family: str  # the name of KerasHub's class without "CausalLM", such as "Llama"


def config_files(description: DecoderDescription, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """Return genai_config.json and config.json."""
    start = tokenizer.start_token if tokenizer else None
    ends = [id for id in tokenizer.end_tokens if id < description.vocabulary_size] if tokenizer else []
    configs = (_genai_config(description, start, ends), _transformers_config(description, start, ends))
    return {name: json.dumps(each, indent=2).encode() + b"\n" for name, each in zip(CONFIG_FILES, configs)}


def _genai_config(description: DecoderDescription, start: int | None, ends: list[int]) -> dict[str, Any]:
    """Return the config of onnxruntime-genai, whose type "decoder" serves every family.

    It requires an end token within the vocabulary. If the model has none, we name the last id, which is
    usually unused or rare.
    """
    ends = ends or [description.vocabulary_size - 1]
    inputs = ["input_ids", "attention_mask", *(["position_ids"] if description.takes_positions else [])]
    past = {f"past_{each}_names": f"past_key_values.%d.{each}" for each in ("key", "value")}
    present = {f"present_{each}_names": f"present.%d.{each}" for each in ("key", "value")}
    decoder = {
        "filename": MODEL_FILE,
        "session_options": {"provider_options": []},
        "num_hidden_layers": description.layers,
        "num_attention_heads": description.query_heads,
        "num_key_value_heads": description.kv_heads,
        "head_size": description.head_size,
        "hidden_size": description.hidden_size,
        "inputs": {name: name for name in inputs} | past,
        "outputs": {"logits": "logits"} | present,
    }
    model = {
        "type": "decoder",
        "vocab_size": description.vocabulary_size,
        "context_length": description.context_length,
        **({} if start is None else {"bos_token_id": start}),
        "eos_token_id": ends,
        "pad_token_id": ends[0],
        "decoder": decoder,
    }
    search = {
        "max_length": min(description.context_length, _USUAL_MAX_LENGTH),
        "do_sample": False,
        "past_present_share_buffer": description.shares_cache_buffer,
    }
    return {"model": model, "search": search}


def _transformers_config(
    description: DecoderDescription, start: int | None, ends: list[int]
) -> dict[str, Any]:
    """Return the config of transformers.js.

    The graph holds the architecture, so the `model_type` only chooses how the inputs are made. We always
    write "llama", whose inputs are ours. For Gemma 3's own type, the library would count positions from 1.
    """
    return {
        "model_type": "llama",
        "source_family": description.family,
        "num_hidden_layers": description.layers,
        "num_attention_heads": description.query_heads,
        "num_key_value_heads": description.kv_heads,
        "head_dim": description.head_size,
        "hidden_size": description.hidden_size,
        "vocab_size": description.vocabulary_size,
        "max_position_embeddings": description.context_length,
        "bos_token_id": start,
        "eos_token_id": ends or None,
        "pad_token_id": ends[0] if ends else None,
        # To that library "fp32" means the file without a suffix, whatever the types in it.
        "transformers.js_config": {"dtype": "fp32", "use_external_data_format": True},
    }
