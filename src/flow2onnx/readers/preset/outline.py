"""The outline of a preset, for `flow2onnx inspect`. Its inputs and its ops show only once it is read."""

from flow2onnx.options import Source
from flow2onnx.readers.keras.outline import problems_in
from flow2onnx.readers.outline import Outline
from flow2onnx.readers.preset.download import DESCRIPTIONS, local_folder
from flow2onnx.readers.preset.folder import Preset


def outline(source: Source) -> Outline:
    """Name a preset's architecture, and what in its configs needs `--trust-code` or a plug-in."""
    preset = Preset.open(local_folder(source.path, DESCRIPTIONS))
    problems = problems_in(preset.task_config or preset.config, preset.folder) if preset.is_own else []
    return Outline(preset.files(), problems=problems, notes=[f"it was saved as {preset.architecture}"])
