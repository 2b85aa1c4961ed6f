"""Reading a Keras file: we check it, Keras builds the model, and TensorFlow traces that to a graph.

From there on it is treated as a model in memory, so the traced graph is also what verification runs.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flow2onnx.files import HDF5_MAGIC, read_head
from flow2onnx.readers.frameworks import keras_of_version
from flow2onnx.readers.in_memory import read_keras_model
from flow2onnx.readers.keras.config import build_model, objects_in
from flow2onnx.readers.keras.containers import check_weights, read_config
from flow2onnx.readers.keras.hub_classes import is_hub_item
from flow2onnx.readers.keras.hub_models import read_hub_model
from flow2onnx.readers.keras.language_models import read_language_model
from flow2onnx.readers.keras.user_code import UserCode
from flow2onnx.source.graph import SourceModel


def read_keras_file(
    path: Path,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    plugins: Sequence[str] = (),
    trust_code: bool = False,
    output_keys: bool = False,
    image_converter: bool = False,
    task: str | None = None,
) -> SourceModel:
    """Read a `.keras` file or folder, or an HDF5 file, with the Keras whose major version wrote it.

    `plugins` may define custom layers, and `trust_code` lets code in the file itself run. A file that
    names classes of KerasHub is read as `hub_models.py` says, or with `task` as a language model.
    """
    version, config = read_config(path)
    check_weights(path)
    keras = keras_of_version(version)
    code = UserCode(plugins, trust_code)

    def load(custom_objects: dict[str, object]) -> object:
        """Let Keras load the model, from a copy if the file's suffix does not fit its format.

        Keras tells the format by the suffix, but its older versions wrote HDF5 under any name.
        """
        is_hdf5 = path.is_file() and read_head(path).startswith(HDF5_MAGIC)
        suffixes = (".h5", ".hdf5") if is_hdf5 else (".keras",)
        with tempfile.TemporaryDirectory() as scratch:
            named = path
            if path.is_file() and path.suffix not in suffixes:
                named = shutil.copyfile(path, Path(scratch, f"model{suffixes[0]}"))
            location = os.path.abspath(named)
            if path.is_dir():
                location += os.sep  # or else Keras takes a folder named x.keras for an archive
            return keras.models.load_model(location, custom_objects, compile=False, safe_mode=not trust_code)

    with code.names_for_lambdas(keras):
        built = build_model(keras, config, path, code, load)
        if task:
            model = read_language_model(built)
        elif image_converter or any(map(is_hub_item, objects_in(config))):
            model = read_hub_model(built, None, inputs, outputs, image_converter)
        else:
            model = read_keras_model(built, None, inputs, outputs, output_keys)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return replace(model, original=replace(model.original, files=files))
