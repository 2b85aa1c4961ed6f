"""A Target: what a runtime or a device supports, and the rules that lower the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from flow2onnx.builder.runtime import Evaluator
from flow2onnx.builder.schemas import Schema
from flow2onnx.ir.dtypes import DType
from flow2onnx.rewrite import Rules


@dataclass(frozen=True)
class Target:
    name: str
    # Each tells whether a runtime has an op, for an element type if one is given.
    kernel_tables: tuple[Callable[[Schema, DType | None], bool], ...] = ()
    rules: Rules = field(default_factory=Rules)  # lower what it lacks to what it has
    # Rules for where its kernels fall short of ONNX's definition. A foreign file is spared them, since its
    # author saw and accepted those kernels' results.
    workarounds: Rules = field(default_factory=Rules)
    max_rank: int | None = None
    symmetric_int8: bool = False  # whether it quantizes only to int8 with a zero point of 0
    runners: tuple[str, ...] = ()  # the modules that run a file in it
    runner: str | None = None  # the module that runs a file in it
    evaluate: Evaluator | None = None

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        return all(table(schema, dtype) for table in self.kernel_tables)

    def combined(self, other: "Target") -> "Target":
        """The target that supports only what both do."""
        return replace(
            self,
            name=f"{self.name}, {other.name}",
            kernel_tables=self.kernel_tables + other.kernel_tables,
            rules=Rules(other.rules, self.rules),
            workarounds=Rules(other.workarounds, self.workarounds),
            max_rank=min(filter(None, [self.max_rank, other.max_rank]), default=None),
        )
