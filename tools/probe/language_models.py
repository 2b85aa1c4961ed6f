"""Build every CausalLM of KerasHub at a tiny size, and convert each with --task text-generation.

    python -m tools.probe.language_models [-k WORDS] [--opset N] [--target NAME]

A family that can have an encoder for images or sound is built without it. The exit code is 1 if a model is
neither verified nor refused with a reason. KerasHub must be installed.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from typing import Any

import keras
from keras_hub.models import CausalLM, Seq2SeqLM

import flow2onnx
from flow2onnx.readers.frameworks import reason_of
from tools.probe.keras_hub import catalog
from tools.probe.keras_hub.recipes import build
from tools.probe.keras_hub.results import FAILURES, Outcome, Result, result_of_error
from tools.probe.keras_hub.weights import stir

_WITHOUT_ENCODERS = {
    "Gemma3CausalLM": {"vision_encoder": None},
    "Gemma3nCausalLM": {"vision_encoder_config": None, "audio_encoder_config": None},
    "Gemma4CausalLM": {"vision_encoder": None, "audio_encoder": None},
    "Qwen3_5CausalLM": {"vision_encoder": None},
}


def tiny(model_class: type) -> Any:
    """Build a CausalLM for text alone, with random weights that behave like trained ones."""
    keras.utils.set_random_seed(0)
    changes = _WITHOUT_ENCODERS.get(model_class.__name__)
    model = build(
        model_class, **({"backbone": build(model_class.backbone_cls, **changes)} if changes else {})
    )
    stir(model)
    return model


def attempt(model_class: type, options: dict[str, Any]) -> Result:
    try:
        model = tiny(model_class)
    except Exception as error:
        return Result(Outcome.NO_RECIPE, reason_of(error))
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = flow2onnx.export(model, folder, task="text-generation", **options)
        except Exception as error:  # One model must not end the sweep.
            return result_of_error(error)
    if report.verification.status != Outcome.VERIFIED:
        return Result(Outcome.NOT_VERIFIED, report.verification.reason)
    fused = sum(report.result.ops.get(op, 0) for op in ("Attention", "GroupQueryAttention"))
    return Result(
        Outcome.VERIFIED, f"{report.result.nodes} nodes, {fused} of {report.generation.caches} fused"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", default=[""], metavar="WORDS", help="only names with one of these")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--target")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    outcomes: Counter[Outcome] = Counter()
    for entry in catalog.entries():
        model_class = catalog.class_named(entry.class_name)
        is_wanted = any(word.lower() in entry.class_name.lower() for word in arguments.k)
        if is_wanted and issubclass(model_class, CausalLM) and not issubclass(model_class, Seq2SeqLM):
            result = attempt(model_class, {"opset": arguments.opset, "target": arguments.target})
            outcomes[result.outcome] += 1
            print(f"{result.outcome:16}{entry.class_name:26}{result.reason}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int(any(outcome in FAILURES for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
