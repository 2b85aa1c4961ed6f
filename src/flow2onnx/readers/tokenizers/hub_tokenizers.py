"""Loading a tokenizer of KerasHub, and making the files of Hugging Face's format from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.frameworks import import_framework, quiet, reason_of
from flow2onnx.readers.tokenizers.byte_pairs import byte_pair_steps, learned_pattern, words_of
from flow2onnx.readers.tokenizers.check import AWKWARD_TEXTS, PLAIN_TEXTS, checked
from flow2onnx.readers.tokenizers.original import SourceFolder
from flow2onnx.readers.tokenizers.sentence_pieces import sentence_piece_steps
from flow2onnx.readers.tokenizers.spec import WHOLE_TEXT, Spec, files_of, whole_spec
from flow2onnx.source.tokenizer import SPEC_FILE, Tokenizer, tokenizers_library

_END_NAMES = ("end_token", "end_token2")  # the attributes with the tokens at which KerasHub stops
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|im_end|>", "</s>")
# The `generate` of these families also stops at the end of a chat's turn, which no such attribute names.
_ENDS_OF_TURN = {
    "Gemma3Tokenizer": "<end_of_turn>",
    "Gemma3nTokenizer": "<end_of_turn>",
    "Gemma4Tokenizer": "<turn|>",
    "Phi3Tokenizer": "<|end|>",
}


def load_own(preset: SourceFolder) -> Tokenizer:
    """Return the tokenizer of a preset that KerasHub has saved.

    We look up the class and build it ourselves, in Keras's safe mode, and do not use `from_preset`. So a
    config can neither name a class that is no tokenizer, nor make it read a file outside the preset.
    """
    tokenizers_library()
    keras, hub = import_framework("keras"), import_framework("keras_hub")
    folder, config = preset.folder, preset.json(SPEC_FILE)
    name = config.get("registered_name")
    tokenizer_class: Any = keras.saving.get_registered_object(str(name))
    if hub.tokenizers.Tokenizer not in getattr(tokenizer_class, "__mro__", ()):
        raise ModelError(
            f"{folder / 'tokenizer.json'} names the tokenizer {name}, which KerasHub does not have: pass"
            " the file that registers it as --plugin"
        )
    safe_mode = import_framework("keras.src.saving.serialization_lib").SafeModeScope
    try:
        with quiet(), safe_mode(True):
            tokenizer = tokenizer_class.from_config(config["config"] | {"dtype": "int32"})
        with quiet(), safe_mode(False), preset.copied() as copy:  # In safe mode it would not open the files.
            tokenizer, notes = _with_assets(tokenizer, copy / "assets" / "tokenizer")
    except Exception as error:  # KerasHub reports a bad file with whatever exception it runs into
        raise _unloadable(folder, error) from error
    adds_start = preset.json("preprocessor.json").get("config", {}).get("add_start_token", True)
    made = from_hub_tokenizer(tokenizer, adds_start=adds_start)
    return replace(made, notes=(*notes, *made.notes))


def _with_assets(tokenizer: Any, assets: Path) -> tuple[Any, list[str]]:
    """Load the vocabulary from the folder `assets`. Return the tokenizer to use, and notes for the user.

    KerasHub reads a model such as SmolLM2 as Llama 3 with other special tokens. It does not save which those
    are, and then fails to load its own preset. In that case the result is a plain `BytePairTokenizer` with
    the same vocabulary, and its end tokens are guessed from their usual names.
    """
    plain_class = import_framework("keras_hub").tokenizers.BytePairTokenizer
    try:
        tokenizer.load_assets(str(assets))
        return tokenizer, []
    except ValueError:
        vocabulary = tokenizer.vocabulary if isinstance(tokenizer, plain_class) else None
        if not vocabulary or set(tokenizer.special_tokens) <= vocabulary.keys():
            raise
    special = [token for token in tokenizer.unsplittable_tokens if token in tokenizer.vocabulary]
    plain = plain_class(
        tokenizer.vocabulary,
        tokenizer.merges,
        add_prefix_space=tokenizer.add_prefix_space,
        unsplittable_tokens=special,
    )
    plain.start_token = tokenizer.start_token if tokenizer.start_token in special else None
    ends = [token for token in _USUAL_END_TOKENS if token in special][: len(_END_NAMES)]
    for name, token in zip(_END_NAMES, ends):
        setattr(plain, name, token)
    outcome = f"generation stops at {' and '.join(ends)}" if ends else "generation does not stop by itself"
    return plain, [f"the preset does not say which token ends a text, so {outcome}"]


def load_foreign(original: SourceFolder) -> Tokenizer:
    """Return the tokenizer of a Hugging Face folder that has no tokenizer.json, as KerasHub reads it."""
    tokenizers_library()
    safe_mode = import_framework("keras.src.saving.serialization_lib").SafeModeScope
    try:
        # Safe mode can be off, since KerasHub opens files by fixed names here, and by none from a config.
        with quiet(), safe_mode(False), original.copied() as copy:
            tokenizer = _class_for(str(copy)).from_preset(str(copy))
    except Exception as error:  # KerasHub has no class of its own for errors.
        raise _unloadable(original.folder, error) from error
    adds_start = original.settings().get("add_bos_token", True)
    return original.completing(from_hub_tokenizer(tokenizer, adds_start=adds_start))


def _class_for(location: str) -> Any:
    """Return the tokenizer's class for a Hugging Face folder.

    If a family has two, as Mistral has, KerasHub would take either at random. Its converter expects the plain
    one, whose name is the shorter.
    """
    loader = import_framework("keras_hub.src.utils.preset_utils").get_preset_loader(location)
    backbone_class = loader.check_backbone_class()
    classes = vars(import_framework("keras_hub").tokenizers).values()
    fitting = [each for each in classes if getattr(each, "backbone_cls", None) is backbone_class]
    return min(fitting, key=lambda each: len(each.__name__))


def _unloadable(folder: Path, error: Exception) -> ModelError:
    return ModelError(
        f"KerasHub cannot load the tokenizer in {folder} ({reason_of(error)}): save or download it again, or"
        " remove its files to convert the model alone"
    )


def from_hub_tokenizer(tokenizer: Any, *, adds_start: bool) -> Tokenizer:
    """Convert a tokenizer of KerasHub to Hugging Face's format, and check the result.

    With `adds_start`, a prompt begins with the start token, if there is one.
    """
    kinds = import_framework("keras_hub").tokenizers
    ends = [token for name in _END_NAMES if (token := getattr(tokenizer, name, None))]
    has_start = adds_start or getattr(tokenizer, "add_bos", False)
    start = getattr(tokenizer, "start_token", None) if has_start else None
    try:
        if isinstance(tokenizer, kinds.BytePairTokenizer) and tokenizer.vocabulary:
            steps, ids, notes = _of_byte_pairs(tokenizer)
        elif isinstance(tokenizer, kinds.SentencePieceTokenizer) and tokenizer.proto:
            steps, ids, notes = _of_sentence_pieces(tokenizer)
        else:
            raise UnsupportedError("it has neither byte-pair merges nor a SentencePiece model")
    except UnsupportedError as reason:
        name = type(tokenizer).__name__
        note = f"the folder has no tokenizer, since tokenizer.json cannot express this {name}: {reason}"
        end_ids = [getattr(tokenizer, f"{name}_id", None) for name in _END_NAMES]
        return Tokenizer({}, None, tuple(int(id) for id in end_ids if id is not None), (note,))
    end_of_turn = _ENDS_OF_TURN.get(type(tokenizer).__name__)
    if end_of_turn and end_of_turn in tokenizer.get_vocabulary():
        ends.append(end_of_turn)
    id_of = {token: int(tokenizer.token_to_id(token)) for token in (start, *ends) if token}
    spec = whole_spec(steps, (start, id_of[start]) if start else None)
    files = files_of(spec, start, next(iter(ends), None), {})
    first = [id_of[start]] if start else []
    made = Tokenizer(files, next(iter(first), None), tuple(id_of[end] for end in ends), tuple(notes))
    return checked(made, {text: first + each for text, each in ids.items()})


def _of_byte_pairs(tokenizer: Any) -> tuple[Spec, Mapping[str, list[int]], list[str]]:
    """Return the steps, the source's ids for each text, and notes.

    KerasHub does not split a text into words as the vocabulary was learned (see `byte_pairs.py`). So to
    get the right ids of an awkward text, we split it ourselves and give KerasHub one word at a time.
    """
    merges = [merge.split(" ") for merge in map(str, tokenizer.merges) if "#version:" not in merge]
    special = sorted(set(tokenizer.unsplittable_tokens or ()) & tokenizer.vocabulary.keys())
    # A tokenizer that puts a space before the text must not split it, or each word would get that space.
    # Only Mistral's tokenizer for tekken.json has a `split_pattern` of its own.
    adds_space = tokenizer.add_prefix_space
    pattern = (
        WHOLE_TEXT if adds_space else getattr(tokenizer, "split_pattern", None) or learned_pattern(merges)
    )
    steps = byte_pair_steps(tokenizer.vocabulary, merges, special, pattern, adds_space=adds_space)
    whole = _ids(tokenizer, [*PLAIN_TEXTS, *AWKWARD_TEXTS, *(f"one{each}two{each}" for each in special[:3])])
    words = {text: words_of(text, pattern) for text in AWKWARD_TEXTS}
    of_word = _ids(tokenizer, [word for each in words.values() for word in each])
    by_words = {text: [id for word in each for id in of_word[word]] for text, each in words.items()}
    notes = [
        f"the tokenizer splits words as its vocabulary suggests; KerasHub's splits none, and so it gives"
        f" other ids for {text!r}"
        for text in AWKWARD_TEXTS
        if by_words[text] != whole[text]
    ]
    return steps, whole | by_words, notes[:1]


def _of_sentence_pieces(tokenizer: Any) -> tuple[Spec, Mapping[str, list[int]], list[str]]:
    """Return the steps, the source's ids for each text, and notes.

    The two formats differ on a token such as "<eos>". SentencePiece does not look for it in a text. Hugging
    Face's format always does, and chat templates rely on that. It also treats what follows the token as a new
    text, which gets a dummy prefix. So we check such a token `alone`, against its own id. Only the tokens
    that both formats find in the same way are checked `within` a text.
    """
    steps = sentence_piece_steps(tokenizer.proto, tokenizer.special_tokens)
    within = [token["content"].replace("▁", " ") for token in steps["added_tokens"] if token["normalized"]]
    alone = [token for token in steps["added_tokens"] if not token["normalized"]]
    with patch.multiple(tokenizer, add_bos=False, add_eos=False):
        ids = _ids(
            tokenizer, [*PLAIN_TEXTS, *AWKWARD_TEXTS, *(f"one{each}two {each}" for each in within[:3])]
        )
    notes = [
        f"after a piece such as {token['content']!r}, the tokenizer adds a space that the source does not"
        for token in alone
        if not token["special"]
    ]
    return steps, ids | {token["content"]: [token["id"]] for token in alone[:3]}, notes[:1]


def _ids(tokenizer: Any, texts: Sequence[str]) -> dict[str, list[int]]:
    """Return the ids that KerasHub gives each text, neither padded nor cut to a length."""
    with quiet(), patch.object(tokenizer, "sequence_length", None):
        return {text: [int(id) for id in ids] for text, ids in zip(texts, tokenizer.tokenize(list(texts)))}
