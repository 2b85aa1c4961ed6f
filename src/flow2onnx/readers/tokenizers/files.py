"""The files of a tokenizer in a folder of KerasHub or of Hugging Face, which are written beside the model."""

from pathlib import Path

from flow2onnx.files import TOKENIZER_FILES, TOKENIZER_SETTINGS, files_matching, path_inside


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """Return the content of each file by its path in the folder, or nothing if it holds no tokenizer.

    The tokenizer's settings are included, so that the library that wrote the folder can load the copy.
    """
    files = files_matching(folder, TOKENIZER_FILES)
    if files:
        files += files_matching(folder, TOKENIZER_SETTINGS)
    names = [file.relative_to(folder).as_posix() for file in files]
    return {name: path_inside(folder / "config.json", name).read_bytes() for name in names}
