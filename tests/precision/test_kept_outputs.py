import numpy as np

from flow2onnx.precision.kept_outputs import KeptOutputs


def test_outputs_are_kept_as_copies_until_the_memory_for_them_is_used_up():
    kept, array = KeptOutputs(), np.zeros(2**22, np.float32)
    for number in range(3):
        array[0] = number
        kept.keep(number, {"y": array})
    assert [kept.get(number)["y"][0] for number in range(2)] == [0, 1] and kept.get(2) is None
