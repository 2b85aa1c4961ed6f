"""The table of the formats that flow2onnx reads.

All that differs by format outside its own package stands here: how it is recognized, which function reads
it, which flags it has, what messages call it, and which files belong to a model. So a new format is a package
in `readers/` and one entry in `_TABLE`.

The command line builds its flags from this table. For `--help` to answer at once, this module must not import
NumPy, and so it imports each reader on use.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from flow2onnx.files import HDF5_MAGIC, SAVED_MODEL_FILES, TOKENIZER_FILES, ZIP_MAGIC
from flow2onnx.options import Source
from flow2onnx.readers import sniffing

if TYPE_CHECKING:
    from flow2onnx.readers.outline import Outline
    from flow2onnx.source.graph import SourceModel


class ReaderOption(NamedTuple):
    """A setting that only some readers take."""

    field: str  # of `Source`. The reader's parameter has the same name.
    flag: str | None  # to name in a note if a format ignores the option. None if the flag has other uses.


class FlagHelp(NamedTuple):
    """How `--help` shows the flag that names a format, such as `--saved-model DIR`."""

    metavar: str
    text: str
    aliases: Sequence[str] = ()  # further spellings of the flag


class Format(NamedTuple):
    """One format of source models."""

    name: str  # of its package in readers/ and of its flag. Reports show it too.
    title: str  # what a message calls a file in this format
    reader: str  # the function in readers/NAME/reader.py that makes a `SourceModel`
    flag_help: FlagHelp | None = None  # None for a format that has no flag, and is always detected
    options: Sequence[ReaderOption] = ()  # what the reader takes, beside `inputs` and `outputs`
    runs_tensorflow: bool = False  # whether reading always imports TensorFlow
    # These tell the format: a pattern for a file's first bytes, or else a test from `sniffing.py`.
    magic: bytes | None = None
    test: Callable[[Path, bytes], bool] | None = None
    suffixes: Sequence[str] = ()  # count only if no format recognizes the content
    # The names that the main file has in every model, such as "model.json". They do not tell models apart, so
    # the ONNX file is then named after the folder.
    fixed_names: Sequence[str] = ()
    # Glob patterns, from the folder of the main file, for the model's files that a reader may leave unread.
    other_files: Sequence[str] = ()

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def has_magic(self, head: bytes) -> bool:
        """Tell whether a file that starts with `head` is certainly in this format."""
        return self.magic is not None and re.match(self.magic, head, re.DOTALL) is not None

    def recognizes(self, path: Path, head: bytes) -> bool:
        """Tell whether a file or a folder looks like this format. `head` is empty for a folder."""
        return self.has_magic(head) or (self.test is not None and self.test(path, head))

    def takes(self, field: str) -> bool:
        """Tell whether the reader takes this field of `Source` as an option."""
        return any(option.field == field for option in self.options)

    def read(self, source: Source) -> SourceModel:
        """Call the reader with the path, the chosen inputs and outputs, and the options that it takes."""
        reader = getattr(import_module(f"flow2onnx.readers.{self.name}.reader"), self.reader)
        options = {option.field: getattr(source, option.field) for option in self.options}
        model: SourceModel = reader(source.path, inputs=source.inputs, outputs=source.outputs, **options)
        return model

    def outline(self, source: Source) -> Outline:
        """Return what `flow2onnx inspect` can show of a model without reading it in full.

        readers/NAME/outline.py finds that out. For a format without that module, the outline is empty.
        """
        from flow2onnx.readers.outline import Outline

        module = f"flow2onnx.readers.{self.name}.outline"
        outline: Outline = import_module(module).outline(source) if find_spec(module) else Outline()
        return outline

    def ignored_flags(self, source: Source) -> list[str]:
        """Return the flags that the user has given, although only the readers of other formats take them.

        A flag counts as given if its field of `source` is not the default, which the class `Source` holds.
        """
        every_option = dict.fromkeys(option for format in FORMATS.values() for option in format.options)
        return [
            flag
            for field, flag in every_option
            if flag and not self.takes(field) and getattr(source, field) is not getattr(Source, field)
        ]


_TAGS = ReaderOption("tags", "--tag")
_SIGNATURE = ReaderOption("signature", "--signature_def")
_CONCRETE_FUNCTION = ReaderOption("concrete_function", "--concrete_function")
_DEQUANTIZE = ReaderOption("dequantize", "--dequantize")
_TRUST_CODE = ReaderOption("trust_code", "--trust-code")
_OUTPUT_KEYS = ReaderOption("output_keys", None)  # only Keras has a choice between dict keys and layer names
_IMAGE_CONVERTER = ReaderOption("image_converter", "--image-converter")
_TASK = ReaderOption("task", None)  # a format without it refuses the flag
_PLUGINS = ReaderOption("plugins", None)  # they may also bring handlers, which serve every format

# A model is in the first format that recognizes it.
_TABLE = (
    Format(
        "saved_model",
        "SavedModel",
        "read_saved_model",
        FlagHelp("DIR", "a SavedModel"),
        options=(_TAGS, _SIGNATURE, _CONCRETE_FUNCTION),
        magic=b"\x08\x01\x12",  # the schema version 1, and the tag of the first graph
        test=sniffing.is_saved_model,
        fixed_names=SAVED_MODEL_FILES,
        other_files=(
            *SAVED_MODEL_FILES,
            "fingerprint.pb",
            "keras_metadata.pb",
            "tfhub_module.pb",
            *(f"{folder}/**/*" for folder in ("variables", "assets", "assets.extra", "debug")),
        ),
    ),
    Format(
        "tflite",
        "TensorFlow Lite model",
        "read_tflite",
        FlagHelp("FILE", "a TensorFlow Lite model"),
        options=(_SIGNATURE, _DEQUANTIZE),
        magic=b"....TFL3",
        suffixes=(".tflite", ".lite"),
    ),
    Format(
        "tfjs",
        "TensorFlow.js model",
        "read_tfjs",
        FlagHelp("FILE", "the model.json of a TensorFlow.js model"),
        options=(_PLUGINS, _TRUST_CODE),
        test=sniffing.is_tfjs,
        suffixes=(".json",),
        fixed_names=("model.json",),
        other_files=("metadata.json",),
    ),
    Format(
        "preset",
        "KerasHub preset",
        "read_preset",
        FlagHelp("DIR", "a folder of KerasHub or Hugging Face, or hf://OWNER/NAME"),
        options=(_PLUGINS, _TRUST_CODE, _IMAGE_CONVERTER, _TASK),
        runs_tensorflow=True,
        test=sniffing.is_preset,
        other_files=("*.json", "*.h5", "*.safetensors", *TOKENIZER_FILES),
    ),
    Format(
        "keras",
        "Keras file",
        "read_keras_file",
        FlagHelp("FILE", "a .keras, .h5 or .hdf5 file"),
        options=(_PLUGINS, _TRUST_CODE, _OUTPUT_KEYS, _IMAGE_CONVERTER, _TASK),
        runs_tensorflow=True,
        magic=re.escape(HDF5_MAGIC) + b"|" + re.escape(ZIP_MAGIC),
        test=sniffing.is_keras_folder,
        suffixes=(".keras", ".h5", ".hdf5"),
    ),
    Format(
        "checkpoint",
        "checkpoint",
        "read_checkpoint",
        FlagHelp("FILE", "the .meta file of a TensorFlow 1 checkpoint"),
        test=sniffing.is_checkpoint,
        other_files=("checkpoint", "graph.pbtxt", "*.meta", "*.index", "*.data-?????-of-?????"),
    ),
    Format(
        "graphdef",
        "GraphDef",
        "read_graph_def",
        FlagHelp("FILE", "a frozen graph, binary or text", aliases=("--input",)),
        test=sniffing.is_graph_def,
        suffixes=(".pb", ".pbtxt", ".graphdef", ".prototxt"),
    ),
    Format("stablehlo", "JAX export", "read_exported", test=sniffing.is_jax_export),
)
FORMATS = {format.name: format for format in _TABLE}


def formats_with_flags() -> list[tuple[Format, FlagHelp]]:
    """Return each format that a flag can name, with the help on that flag."""
    return [(format, format.flag_help) for format in FORMATS.values() if format.flag_help]


def files_of_model(format: str, files_read: Sequence[Path]) -> list[Path]:
    """Return all the files of a model, read or not, none of which an output may replace.

    `files_read` starts with the main file. `format` may be missing from the table, as that of an ONNX file
    is.
    """
    patterns = FORMATS[format].other_files if format in FORMATS and files_read else ()
    unread = [file for pattern in patterns for file in files_read[0].parent.glob(pattern)]
    in_folders = [file for folder in files_read if folder.is_dir() for file in folder.rglob("*")]
    return [*files_read, *unread, *in_folders]
