"""The outline of a preset, for `flow2onnx inspect`. It comes from the configs, without KerasHub."""

from flow2onnx.options import Source
from flow2onnx.readers.keras.outline import problems_in
from flow2onnx.readers.outline import Outline
from flow2onnx.readers.preset.download import DESCRIPTIONS, local_folder
from flow2onnx.readers.preset.folder import Preset


def outline(source: Source) -> Outline:
    """Describe a preset. Of one on Hugging Face, the weights are not fetched."""
    preset = Preset.open(local_folder(source.path, DESCRIPTIONS))
    problems = problems_in(preset.task_config or preset.config, preset.folder) if preset.is_own else []
    return Outline(
        preset.files(), ops={preset.architecture: 1}, has_own_ops=True, needs_keras=True, problems=problems
    )
