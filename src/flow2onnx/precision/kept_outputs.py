"""Keeping a model's outputs for the batches that it has run on, so that it need not run on them again."""

from flow2onnx.runtimes import Arrays

_MOST_BYTES = 2**25


class KeptOutputs:
    """The outputs of one model, by the number of the batch. Those past a limit of memory are not kept."""

    def __init__(self) -> None:
        self._outputs: dict[int, Arrays] = {}
        self._bytes = 0

    def keep(self, number: int, outputs: Arrays) -> None:
        size = sum(array.nbytes for array in outputs.values())
        if number not in self._outputs and self._bytes + size <= _MOST_BYTES:
            # An array from onnxruntime may hold on to all the memory of its session, and a copy does not.
            self._outputs[number] = {name: array.copy() for name, array in outputs.items()}
            self._bytes += size

    def get(self, number: int) -> Arrays | None:
        return self._outputs.get(number)
