"""All that keeps a model from converting, gathered into one error."""

from collections import defaultdict

from flow2onnx.errors import Flow2OnnxError, ModelError, OpsetError, UnsupportedError

NO_HANDLER = "no handler; write one as a plug-in (--plugin), or keep it as a custom op (--custom-ops)"


class Blocked(Flow2OnnxError):
    """Stands in for a value that could not be made. The cause is already among the `Problems`."""


class Problems:
    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._errors: list[Flow2OnnxError] = []

    def add(self, op: str, node: str, error: Flow2OnnxError) -> None:
        self._nodes[op, str(error)][node] = None
        self._errors.append(error)

    def error(self) -> Flow2OnnxError:
        lines = []
        for (op, why), nodes in sorted(self._nodes.items()):
            count = "1 node:" if len(nodes) == 1 else f"{len(nodes)} nodes, such as"
            lines.append(f"  {op} ({count} {next(iter(nodes))}): {why}")
        opsets = {error.needed for error in self._errors if isinstance(error, OpsetError)}
        if len(opsets) > 1:
            lines.append(f"--opset {max(opsets)} covers every need of an opset above.")
        is_broken = all(isinstance(error, ModelError) for error in self._errors)
        return (ModelError if is_broken else UnsupportedError)(
            "\n".join(["cannot convert these ops:", *lines])
        )
