"""The texts on which a lower precision is calibrated and measured, as ids of the shape [texts, length].

They are the user's, or else the model writes them itself. Ids that are drawn evenly would be no text, and
would give other activations than the model has in use.
"""

from pathlib import Path

import numpy as np

from flow2onnx.errors import UsageError
from flow2onnx.generation.decoding import Decoder
from flow2onnx.generation.interface import Inputs
from flow2onnx.options import Progress, SampleInputs
from flow2onnx.runtimes import Array, Run
from flow2onnx.source.language_model import INPUT_IDS, LanguageModel
from flow2onnx.source.tokenizer import Tokenizer
from flow2onnx.verify.samples.sample_files import list_files, opened

_TEXTS, _LENGTH = 32, 64
_FEWEST_TEXTS, _SHORTEST = 16, 8  # with fewer texts, none would be left to judge on
_CHARACTERS_PER_TEXT = 32 * _LENGTH  # of a long file, only so much is tokenized for each text
_MASKS = ("padding_mask", "attention_mask")
_ARRAY_SUFFIXES = (".npy", ".npz")


def users_texts(given: SampleInputs, model: LanguageModel, context_length: int | None) -> Array:
    """Cut the user's samples into texts. They are a text file, or arrays of ids."""
    length = min(_LENGTH, context_length or _LENGTH)
    if isinstance(given, Path) and not given.is_dir() and given.suffix.lower() not in _ARRAY_SUFFIXES:
        tokenizer = model.working_tokenizer
        if tokenizer is None:
            raise UsageError(
                f"the model has no tokenizer for {given}: pass its ids in an .npz file, as {INPUT_IDS}"
            )
        start = [] if tokenizer.start_token is None else [tokenizer.start_token]
        texts = _cut(_ids_of_file(given, tokenizer), length - len(start))
        return np.hstack([np.tile(np.array(start, np.int64), (len(texts), 1)), texts])
    ids = _ids_of_arrays(given)
    if ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or ids.max(initial=0) >= model.vocabulary_size:
        raise UsageError(f"the sample inputs must be ids of tokens, from 0 to {model.vocabulary_size - 1}")
    return _cut(ids.astype(np.int64), length)


def _ids_of_file(path: Path, tokenizer: Tokenizer) -> Array:
    """Return the ids of a text file, without a start token. Of a long one, take pieces from all over it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"the sample inputs {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"the sample inputs {path} are no UTF-8 text: save the file as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"the sample inputs {path} are no UTF-8 text: save the file as UTF-8")
    stride = max(len(text) // _TEXTS, _CHARACTERS_PER_TEXT)
    pieces = (text[start : start + _CHARACTERS_PER_TEXT] for start in range(0, len(text), stride))
    ids = tokenizer.encode("".join(pieces))
    return np.array(ids if tokenizer.start_token is None else ids[1:], np.int64)


def _ids_of_arrays(given: SampleInputs) -> Array:
    """Return the ids in all the sample files, one after another, and without any that a mask hides."""
    found = []
    for file in list_files(given):
        with opened(file) as arrays:
            names = [name for name in arrays if name in (INPUT_IDS, "token_ids") or len(arrays) == 1]
            if not names:
                raise UsageError(f"the sample inputs have {', '.join(arrays)}: call the ids {INPUT_IDS}")
            ids = arrays[names[0]].read()
            masks = [arrays[name].read() for name in _MASKS if name in arrays]
            if masks and masks[0].shape != ids.shape:
                raise UsageError("the mask of the sample inputs must have the shape of their ids")
            found.append(ids[masks[0] != 0] if masks else ids.ravel())
    return np.concatenate(found)


def _cut(ids: Array, length: int) -> Array:
    """Return evenly spaced pieces of `ids` that do not overlap. Few ids give shorter pieces."""
    length = min(length, len(ids) // _FEWEST_TEXTS)
    if length < _SHORTEST:
        fewest = _FEWEST_TEXTS * _SHORTEST
        raise UsageError(f"the sample inputs have {len(ids)} tokens: give at least {fewest}, or none")
    pieces = ids[: len(ids) // length * length].reshape(-1, length)
    return pieces.take(np.linspace(0, len(pieces) - 1, min(len(pieces), _TEXTS)).astype(int), axis=0)


def written_texts(
    run: Run, inputs: Inputs, model: LanguageModel, context_length: int | None, progress: Progress
) -> Array:
    """Have the float32 step write texts, by drawing each token with the probability that it gives it."""
    random = np.random.default_rng(0)
    length = min(_LENGTH, context_length or _LENGTH)
    texts = random.integers(model.vocabulary_size, size=(_TEXTS, length))
    if model.tokenizer and model.tokenizer.start_token is not None:
        texts[:, 0] = model.tokenizer.start_token
    decoder = Decoder(run, inputs, _TEXTS)
    for place in range(1, length):
        progress("writing sample texts", place / length)
        logits = decoder.append(texts[:, [place - 1]])
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        texts[:, place] = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return texts
