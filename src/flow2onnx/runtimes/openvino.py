"""Running an ONNX file in OpenVINO, to check a file that was made with `--target openvino`.

It runs on the CPU and in full precision, so that a difference from the source shows a fault, and not
rounding. `DefaultsRunner` shows what a user gets without those settings. `file_runtime.py` describes what the
module of each runtime must define.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.runtimes import Arrays
from flow2onnx.runtimes.declared import Declared
from flow2onnx.runtimes.errors import import_runtime

NAME = "OpenVINO"
TAKES_DECLARED = True  # `Runner` accepts the file's declared inputs and outputs as a second argument
# By default, OpenVINO computes in bfloat16 or int8 wherever the CPU is faster that way.
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_FLOAT_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def library() -> Any:
    """Import OpenVINO without its telemetry, or raise `Missing`."""
    # OpenVINO's own converters send telemetry as they are imported. None in `sys.modules` makes that import
    # fail, and OpenVINO then works without them.
    for converter in ("openvino.tools.ovc", "openvino.tools.mo"):
        sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    return import_runtime("openvino", NAME, "'flow2onnx[openvino]'")


def version() -> str:
    """Return the release, such as "2026.5.1", without the build number that follows it."""
    return str(library().__version__).partition("-")[0]


def takes(feed: Arrays) -> bool:
    """Tell whether all integers of a sample fit the 32 bits that OpenVINO holds them in.

    The check leaves out a generated sample that does not fit. That hides no fault, because the target
    refuses a model with wider integer inputs unless they are indices or masks, or the user declares that
    they fit.
    """
    integers = (array for array in feed.values() if array.dtype.kind in "iu")
    return all((array == array.astype(np.int32)).all() for array in integers)


class Runner:
    """An ONNX file that OpenVINO has compiled for the CPU."""

    settings: Mapping[str, str] = _FULL_PRECISION

    def __init__(self, model: Path, declared: Declared | None = None) -> None:
        self._model = library().Core().compile_model(model, "CPU", dict(self.settings))
        self._declared = declared or Declared(model)

    def run(self, feed: Arrays) -> Arrays:
        """Return the outputs in the types that the file declares."""
        # OpenVINO refuses a scalar that is read-only, as the saved value of a state may be.
        results = self._model({name: x if x.ndim else x.copy() for name, x in feed.items()})
        return self._declared.results([results[name] for name in self._declared.outputs])


class DefaultsRunner(Runner):
    """An ONNX file that OpenVINO has compiled with the settings that it chooses for this machine."""

    settings: Mapping[str, str] = {}

    def describe(self) -> tuple[str, str]:
        """Return the type that OpenVINO computes in, and how a user asks for full precision."""
        chosen = self._model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        return _FLOAT_NAMES.get(chosen, chosen), f"pass config={json.dumps(_FULL_PRECISION)} to compile_model"
