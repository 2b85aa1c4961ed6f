from flow2onnx.ir.dims import broadcast, symbol
from flow2onnx.ir.names import dim_name


def test_a_dim_with_a_long_formula_is_named_after_its_tensor():
    dim = broadcast(symbol("a" * 70), symbol("b" * 70))
    assert [dim_name(each, "y", 1) for each in (dim, dim * 2)] == ["y_dim1", "y_dim1"]
    assert dim_name(symbol("height") * 2, "y", 1) == "2*height"
