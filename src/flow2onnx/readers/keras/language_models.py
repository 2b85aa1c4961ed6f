"""Reading a `CausalLM` of KerasHub for `--task text-generation`.

Such a model has two calls. The *whole call* takes a whole text, and is the one that is trained. The *cached
call* takes one token and the keys and values of those before it, and is the one that `generate` uses. We
trace the whole call, since each family lays its cache out in its own way, and most cached calls take neither
a mask nor positions. The cached call must agree with it, or else it is unclear which of the two is the model.

Nothing here depends on the family. It uses only what all of them have: the keys of the inputs, and
`generate_step` with its sampler.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flow2onnx.errors import UnsupportedError, UsageError
from flow2onnx.options import TEXT_GENERATION
from flow2onnx.readers import keras_interface
from flow2onnx.readers.frameworks import import_framework, quiet, reason_of
from flow2onnx.readers.graphdef.state import load_state
from flow2onnx.readers.tokenizers import tokenizer_of_model
from flow2onnx.readers.tracing import read_concrete_function, trace
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.language_model import DIMS_OF_IDS, INPUT_IDS, LOGITS, WITHOUT_THE_TASK, LanguageModel
from flow2onnx.source.tokenizer import Tokenizer

_TEXT_INPUTS = {"token_ids", "padding_mask", "position_ids"}
_CONTEXT_KEYS = ("max_position_embeddings", "max_sequence_length", "n_positions")
_PROMPT_LENGTH, _STEPS = 10, 2  # the numbers of tokens on which the two calls are compared
# The two calls disagree if a logit differs by more than this share of the logits' standard deviation. The
# second is for a model that computes in 16 bits or quantizes its activations.
_MOST_ROUNDING, _MOST_COARSE_ROUNDING = 1e-3, 0.25


def is_causal_lm(model: object) -> bool:
    """Tell whether this is a KerasHub model that continues a text. One with an encoder does not count."""
    kinds = [kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("keras_hub.")]
    return "CausalLM" in kinds and "Seq2SeqLM" not in kinds


def as_causal_lm(model: Any) -> Any:
    """Return the `CausalLM` of a backbone's family around it, if that has no weights of its own.

    KerasHub's presets of language models hold only the backbone. Any other model is returned as it is.
    """
    models = import_framework("keras_hub").models
    for kind in vars(models).values():
        if getattr(kind, "backbone_cls", None) is type(model) and issubclass(kind, models.CausalLM):
            task = kind(model, preprocessor=None, compile=False)
            if len(task.weights) == len(model.weights):
                return task
    return model


def read_language_model(
    model: Any,
    read_tokenizer: Callable[[], Tokenizer | None] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> SourceModel:
    """Trace the whole call of a `CausalLM`, and refuse the model unless its cached call agrees with that.

    A preset is loaded without its preprocessor, so its reader passes a function that gives the tokenizer, and
    its `settings`, which may state the context length.
    """
    _refuse_other_models(model)
    settings = {**model.backbone.get_config(), **(settings or {})}
    lengths = [settings[key] for key in _CONTEXT_KEYS if isinstance(settings.get(key), int)]
    tf = import_framework("tensorflow")
    spec = tf.TensorSpec([None, None], tf.int64, INPUT_IDS)
    concrete = trace(lambda input_ids: _whole_call(model, input_ids), [spec])
    whole, _ = read_concrete_function(concrete, [INPUT_IDS], [LOGITS], format="keras", runtime_name="Keras")
    vocabulary_size = int(model.output.shape[-1])
    _refuse_disagreeing_calls(model, vocabulary_size)
    language_model = LanguageModel(
        family=type(model).__name__.removesuffix("CausalLM"),
        vocabulary_size=vocabulary_size,
        last_logits=partial(_last_logits, model),
        tokenizer=read_tokenizer() if read_tokenizer else tokenizer_of_model(model),
        trained_length=max(lengths, default=None),
    )
    (ids,) = whole.inputs
    inputs = [replace(ids, shape=DIMS_OF_IDS)]
    return replace(load_state(whole), inputs=inputs, language_model=language_model)


def _refuse_other_models(model: Any) -> None:
    """Refuse all but a `CausalLM` that takes nothing but text, on the backend that we can trace."""
    name = type(model).__name__
    if not is_causal_lm(model):
        raise UsageError(
            f"--task {TEXT_GENERATION} needs a CausalLM of KerasHub, and this is a {name}: leave out --task,"
            " or save the whole CausalLM and not only its backbone"
        )
    if (backend := import_framework("keras").backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras runs on {backend} here, and --task {TEXT_GENERATION} traces with TensorFlow: save the"
            " model with save_to_preset, and convert that folder with the command"
        )
    inputs = keras_interface.nested_inputs(model) if getattr(model, "inputs", None) else None
    if not isinstance(inputs, Mapping) or "token_ids" not in inputs:
        raise UnsupportedError(f"{name} does not take token ids, as a model that continues a text does")
    if others := sorted(inputs.keys() - _TEXT_INPUTS):
        raise UnsupportedError(
            f"{name} also takes {', '.join(others)}, and --task {TEXT_GENERATION} is for text alone:"
            f" {WITHOUT_THE_TASK}"
        )


def _rounds_coarsely(layer: Any) -> bool:
    """Tell whether a layer computes in 16 bits, or is quantized, which in Keras rounds its input too."""
    is_quantized = getattr(layer, "quantization_mode", None) is not None
    return is_quantized or layer.compute_dtype in ("float16", "bfloat16")


def _whole_call(model: Any, input_ids: Any) -> Any:
    """Return the float32 logits for texts that have no padding."""
    tf = import_framework("tensorflow")
    ones = tf.ones_like(input_ids)
    makers = {
        "token_ids": lambda: input_ids,
        "padding_mask": lambda: ones,
        "position_ids": lambda: ones * tf.range(tf.shape(input_ids, tf.int64)[1]),
    }
    declared = keras_interface.nested_inputs(model)
    inputs = {key: tf.cast(makers[key](), tensor.dtype) for key, tensor in declared.items()}
    return tf.cast(model(inputs, training=False), tf.float32)


def _last_logits(model: Any, ids: np.ndarray, count: int) -> np.ndarray:
    """Run the whole call eagerly, which needs no copy of the weights. Return the last `count` logits."""
    tf = import_framework("tensorflow")
    with quiet():
        return np.array(_whole_call(model, tf.constant(ids, tf.int64))[:, -count:])


def _refuse_disagreeing_calls(model: Any, vocabulary_size: int) -> None:
    """Refuse a model whose two calls give logits that differ by more than rounding."""
    is_coarse = any(map(_rounds_coarsely, model._flatten_layers()))
    ids = np.random.default_rng(0).integers(vocabulary_size, size=(1, _PROMPT_LENGTH + _STEPS))
    name = type(model).__name__
    try:
        whole, cached = _last_logits(model, ids, _STEPS), _cached_logits(model, ids)
    except Exception as error:  # this runs the model's own code, which may raise anything
        raise UnsupportedError(
            f"{name} cannot generate text in Keras either ({reason_of(error)}): {WITHOUT_THE_TASK}"
        ) from error
    difference = float(np.abs(cached - whole).max())
    if not difference <= float(whole.std()) * (_MOST_COARSE_ROUNDING if is_coarse else _MOST_ROUNDING):
        raise UnsupportedError(
            f"{name} gives other logits through its cache than for the whole text, by up to {difference:.2g},"
            f" so Keras's generate does not compute what was trained: {WITHOUT_THE_TASK}"
        )


def _cached_logits(model: Any, ids: np.ndarray) -> np.ndarray:
    """Return the logits of the last tokens as `generate` computes them: one at a time, through the cache.

    `generate_step` fills the cache, and hands its sampler a function that takes one step. So a sampler of
    our own gets at that function, whatever arguments the family's cached call has.
    """
    tf = import_framework("tensorflow")
    steps = []

    def record_steps(*, next: Any, prompt: Any, cache: Any, **_: Any) -> Any:
        for end in range(_PROMPT_LENGTH + 1, _PROMPT_LENGTH + _STEPS + 1):
            logits, _hidden_states, cache = next(prompt, cache, tf.constant(end))
            steps.append(np.asarray(logits, np.float32))
        return prompt

    is_prompt = np.arange(ids.shape[1])[None] < _PROMPT_LENGTH
    with _sampling_with(model, record_steps), quiet():
        model.generate_step({"token_ids": tf.constant(ids, tf.int32), "padding_mask": is_prompt}, None)
    return np.stack(steps, axis=1)


@contextmanager
def _sampling_with(model: Any, sampler: object) -> Iterator[None]:
    """Give the model another sampler until the block ends. One that was never compiled has none."""
    own = getattr(model, "sampler", None)
    model.sampler = sampler
    try:
        yield
    finally:
        if own is None:
            del model.sampler
        else:
            model.sampler = own
