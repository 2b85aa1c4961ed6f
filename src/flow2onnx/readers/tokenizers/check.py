"""Comparing a tokenizer's ids with the source's, in the `tokenizers` library and in onnxruntime-genai.

A difference in `tokenizers` means that the files are wrong. onnxruntime-genai has a simpler implementation,
which for example skips normalizers. If it fails on plain text, the folder is of no use there, and that is a
difference too. If it fails only on awkward text, the user just gets a note, since the files are right.
"""

import importlib.util
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from flow2onnx.runtimes import genai, genai_tokenizer
from flow2onnx.runtimes.child_process import Child, Limits
from flow2onnx.runtimes.errors import Missing, RunError
from flow2onnx.source.tokenizer import Tokenizer

PLAIN_TEXTS = ("The three primary colours are", "this is a plain sentence, and here is the rest of it.")
AWKWARD_TEXTS = (
    "It's five o'clock, WE'LL see camelCase.",
    "Zoë paid 12,50 € for a naïve café",
    "e\u0301 \ufb01 \u2460 \uff21",  # which normalizers change
    "🙂👩\u200d👩\u200d👧 ok",
    "日本語のテキスト、中文 한국어",
    "Привет мир, مرحبا हिन्दी",
    "1234567 3.14159 x2 a  12",
    "one\n\ntwo\n\n\nthree.\n\n",
    "one\r\ntwo\r\n",
    "one  two   three        four ",
    "\tone\t\ttwo",
    " one",
    "  one",
    "one\u00a0two\u3000three",
    'def mean(values):\n    return sum(values) / len(values)  # "a"\n',
    " ",
    "\n",
    "",
)
_SHOWN_IDS = 6
_LIMITS = Limits(seconds=60, is_cpu_time=True)


def checked(tokenizer: Tokenizer, source_ids: Mapping[str, Sequence[int]]) -> Tokenizer:
    """Compare a tokenizer with the source, and return it with its `difference` and its `notes` filled in.

    `source_ids` maps each text to the ids that the source gives it, including the start token.
    """
    tokenizer = replace(tokenizer, checked_texts=len(source_ids))
    if tokenizer.start_token is not None:
        note = (
            "a prompt needs the start token: in onnxruntime-genai, call"
            ' tokenizer.update_options(add_special_tokens="true")'
        )
        tokenizer = replace(tokenizer, notes=(*tokenizer.notes, note))
    for text, expected in source_ids.items():
        if fault := other_ids("the tokenizer", text, tokenizer.encode(text), expected):
            return replace(tokenizer, difference=fault)
    try:
        faults = _faults_in_genai(tokenizer, source_ids)
    except Missing:
        return tokenizer
    except RunError as error:
        return replace(tokenizer, difference=f"{genai.NAME} cannot run the tokenizer: {error}")
    for text in PLAIN_TEXTS:
        if text in faults:
            return replace(tokenizer, difference=faults[text])
    if not faults:
        return tokenizer
    note = f"{next(iter(faults.values()))}; the tokenizers library reads the same files right"
    return replace(tokenizer, notes=(*tokenizer.notes, note))


def other_ids(who: str, text: str, actual: Sequence[int], expected: Sequence[int]) -> str | None:
    """Return a sentence that shows the ids from the first that differs, or None if all are equal."""
    if list(actual) == list(expected):
        return None
    first = next(i for i in count() if list(actual[i : i + 1]) != list(expected[i : i + 1]))
    got, right = (list(ids[first : first + _SHOWN_IDS]) for ids in (actual, expected))
    return f"{who} encodes {text!r} with {got} from token {first}, where {right} is right"


def _faults_in_genai(tokenizer: Tokenizer, source_ids: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Return a sentence for each text that onnxruntime-genai encodes or decodes wrongly."""
    name = genai.NAME
    if importlib.util.find_spec("onnxruntime_genai") is None:  # which saves starting a child
        raise Missing(name)
    faults = {}
    with tempfile.TemporaryDirectory(prefix="flow2onnx-") as scratch, Child() as child:
        for file, content in {**tokenizer.files, **genai_tokenizer.LEAST_CONFIG}.items():
            Path(scratch, file).write_bytes(content)
        runner = child.open(genai_tokenizer.__name__, Path(scratch), limits=_LIMITS, load_limits=_LIMITS)
        for (text, expected), actual in zip(source_ids.items(), runner.call("encode", list(source_ids))):
            if fault := other_ids(name, text, actual, expected):
                faults[text] = fault
            elif text and tokenizer.decode(expected) == text:
                decoded = runner.call("decode", expected)
                if decoded not in (text, f" {text}"):  # It may keep the space that SentencePiece puts first.
                    faults[text] = f"{name} decodes the ids of {text!r} as {decoded!r}"
    return faults
