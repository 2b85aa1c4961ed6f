"""What `jax.export` serialized, as the original that verification runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flow2onnx.runtimes import Array, jax
from flow2onnx.source.original import Original, SourceRuntime, fingerprint_in_memory


@dataclass(frozen=True, kw_only=True)
class JaxOriginal(Original):
    """An exported function of JAX, with our names for the leaves of its arguments and results, in order."""

    format: str = "stablehlo"
    exported: Path | bytes  # the file, or its content for a function that was exported in this process
    inputs: Sequence[str]
    outputs: Sequence[str | None]  # None for a result that the user has left out
    # The saved value of each variable that the function takes last and gives last, by the name of its node.
    variables: Mapping[str, Array] = field(default_factory=dict)

    def runtime(self) -> SourceRuntime:
        arguments = (self.exported, self.inputs, self.outputs, self.variables)
        return SourceRuntime("JAX", jax.JaxRunner, arguments, jax.library, has_variables=bool(self.variables))

    def fingerprint(self) -> str:
        """A function in memory is hashed without its debug locations, which hold the path of the script."""
        if isinstance(self.exported, Path):
            return super().fingerprint()
        from jax import export

        from flow2onnx.readers.stablehlo.bytecode import without_locations

        module = export.deserialize(bytearray(self.exported)).mlir_module_serialized
        return fingerprint_in_memory(
            [without_locations(module), *(x.tobytes() for x in self.variables.values())]
        )
