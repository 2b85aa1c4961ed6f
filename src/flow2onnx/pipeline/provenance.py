"""What a file says about itself, in the metadata of its model.

    flow2onnx.source_format        saved_model
    flow2onnx.source_signature     serving_default
    flow2onnx.source_fingerprint   sha256:9f86d0...
    flow2onnx.options              {"inputs_as_nchw": ["x"], "precision": "float16", "min_snr": 35.0}
    flow2onnx.budget_samples       generated

The options are those that changed the file, under their keywords, so they form a request by themselves. That
is how `flow2onnx verify` knows a file of ours without flags. No entry holds a path, a user or a time, so the
same model and options give the same bytes anywhere.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from flow2onnx.errors import ModelError
from flow2onnx.options import FLOAT32, OUR_METADATA, Options
from flow2onnx.options.building import Request
from flow2onnx.source.original import Original

FORMAT_KEY = f"{OUR_METADATA}source_format"
SIGNATURE_KEY = f"{OUR_METADATA}source_signature"
FINGERPRINT_KEY = f"{OUR_METADATA}source_fingerprint"
OPTIONS_KEY = f"{OUR_METADATA}options"
BUDGET_SAMPLES_KEY = f"{OUR_METADATA}budget_samples"  # on which a lower precision was measured
_GIVEN, _GENERATED = "given", "generated"

# The recorded options that `verify` applies again, with the JSON type of each. The file may come from anyone,
# so nothing that loads code or touches a path is among them.
_OF_NAMES = {  # those whose list items or dict values are all strings
    **dict.fromkeys(["tag", "inputs", "outputs", "ignore_default", "use_default"], list),
    **dict.fromkeys(["inputs_as_nchw", "outputs_as_nchw"], list),
    **dict.fromkeys(["rename_inputs", "rename_outputs", "input_types", "output_types", "custom_ops"], dict),
}
_REAPPLIED: dict[str, type | tuple[type, ...]] = {
    **_OF_NAMES,
    **dict.fromkeys(["dequantize", "output_keys", "image_converter"], bool),
    **dict.fromkeys(["decoded_inputs", "continue_on_error"], bool),
    **dict.fromkeys(["constants", "shape_override", "extra_opset"], dict),
    "concrete_function": int,
    "task": str,
    "precision": str,
    "min_snr": (int, float),
}
_EXTENDED = ("target", "fits_int32")  # further lists, to which `flow2onnx optimize` may add


def options_of_the_result(options: Options) -> dict[str, object]:
    """Return the options that shape any file, converted or optimized, by keyword. Defaults are left out.

    The opset and external data are left out too, since the file shows them by itself.
    """
    stated: dict[str, object] = {
        "target": list(options.targets),
        "max_rank": options.max_rank,
        "fits_int32": list(options.fits_int32),
        "custom_ops": dict(options.custom_ops),
        "extra_opset": dict(options.domains),
        "continue_on_error": options.keep_unsupported,
        "precision": FLOAT32 if options.allows_float32_for_float64 else None,
    }
    stated = without_defaults(stated)
    if not options.optimize:
        stated["optimize"] = False
    if options.precision:
        stated |= {"precision": options.precision.name, "min_snr": options.precision.budget}
    return stated


def budget_entries(options: Options) -> dict[str, str]:
    """Return the entry that says whether an error budget was met on the user's samples, if there is one."""
    if options.precision is None:
        return {}
    return {BUDGET_SAMPLES_KEY: _GENERATED if options.precision.sample_inputs is None else _GIVEN}


def without_defaults(options: Mapping[str, object]) -> dict[str, object]:
    """Leave out the options that are None, False or empty. A number stays, even 0."""
    return {key: value for key, value in options.items() if value or type(value) in (int, float)}


def encode_options(options: Mapping[str, object]) -> str:
    """Return the text of `OPTIONS_KEY`. The value of a constant may be an array, which becomes a list."""
    return json.dumps(options, sort_keys=True, default=lambda array: np.asarray(array).tolist())


def decode_options(metadata: Mapping[str, str], label: object) -> dict[str, Any]:
    """Return the options that a file's metadata records, or none. `label` names the file in an error."""
    try:
        options = json.loads(metadata.get(OPTIONS_KEY, "{}"))
        if isinstance(options, dict) and all(_is_well_formed(*entry) for entry in options.items()):
            return options
    except (ValueError, RecursionError):
        pass
    raise ModelError(f"the metadata {OPTIONS_KEY} of {label} is damaged: convert the model again")


def _is_well_formed(keyword: str, value: Any) -> bool:
    """Tell whether a recorded option has the type that we write. One of a later release may have any."""
    if keyword in _REAPPLIED and not issubclass(type(value), _REAPPLIED[keyword]):
        return False
    if keyword in _EXTENDED and not isinstance(value, list):
        return False
    if keyword in _OF_NAMES:
        names = value.values() if isinstance(value, dict) else value
        return all(isinstance(name, str) for name in names)
    if keyword == "shape_override":
        return all(isinstance(dims, list) for dims in value.values())
    return True


@dataclass(frozen=True)
class RecordedConversion:
    """What a file records of the run that made it. For a file of another converter, that is nothing."""

    options: Mapping[str, Any] = field(default_factory=dict)  # those to apply again
    fingerprint: str | None = None
    had_user_samples: bool = False  # whether its error budget was measured on the user's samples

    @classmethod
    def of_file(cls, file: Path) -> Self:
        from flow2onnx.onnx_file.header import read_header

        header = read_header(file)
        recorded = decode_options(header.metadata, file)
        options = {keyword: value for keyword, value in recorded.items() if keyword in _REAPPLIED}
        if SIGNATURE_KEY in header.metadata:
            options["signature_def"] = header.metadata[SIGNATURE_KEY]
        if "precision" in options:  # the error is measured against a float32 graph of the same opset
            options["opset"] = header.opset
        return cls(
            options, header.metadata.get(FINGERPRINT_KEY), header.metadata.get(BUDGET_SAMPLES_KEY) == _GIVEN
        )

    def completing(self, request: Request) -> Request:
        """Return the request with the recorded options, wherever it has none of its own.

        A tolerance in the request takes the place of a recorded error budget.
        """
        options = dict(self.options)
        if request.get("rtol") is not None or request.get("atol") is not None:
            options.pop("min_snr", None)
        return {**request, **options, **without_defaults({key: request.get(key) for key in options})}

    def notes_on(self, original: Original) -> list[str]:
        """Return a note if the file was made from other files than those of this source."""
        if self.fingerprint is None:
            return []
        own = original.fingerprint()
        # A model in memory is hashed in another way than one on disk, and its fingerprint has another prefix.
        is_same_kind = own.partition(":")[0] == self.fingerprint.partition(":")[0]
        if own == self.fingerprint or not is_same_kind:
            return []
        return ["the file was made from another model, or from another save of it: the fingerprints differ"]
