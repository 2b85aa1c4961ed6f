"""A long list of inputs is folded by its patterns, and no input is left out."""

from flow2onnx.cli.tensor_lists import ListedTensor, tensor_lines


def lines(*tensors):
    return tensor_lines([ListedTensor(name, "float32", shape) for name, shape in tensors], verbose=False)


def test_a_cache_takes_one_line_for_its_keys_and_one_for_its_values():
    cache = [(f"v2.past.{n}.{kind}", ["batch", 2, f"past_{n}_length"]) for n in range(12) for kind in "kv"]
    assert lines(("ids", [2]), *cache) == [
        "ids: float32[2]",
        "v2.past.N.k: float32[batch, 2, past_N_length] for N = 0 to 11",
        "v2.past.N.v: float32[batch, 2, past_N_length] for N = 0 to 11",
    ]


def test_gaps_and_other_shapes_show():
    tensors = [(f"x{n}", [3 if n == 4 else 1]) for n in range(16) if n != 14]
    assert lines(*tensors) == ["xN: float32[1] for N = 0 to 3, 5 to 13, 15", "x4: float32[3]"]


def test_names_without_a_pattern_are_all_listed():
    names = [*"abcdefghijklm", "f01", "f02", "f03"]
    assert lines(*((name, None) for name in names)) == [f"{name}: float32[...]" for name in names]
