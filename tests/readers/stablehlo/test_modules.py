"""Calling conventions, plug-ins, limits and refusals."""

import sys
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax
from jaxlib.mlir.dialects import stablehlo

from commands import scratch  # noqa: F401
from converting import converted
from flow2onnx import ModelError, UnsupportedError, tf_op
from flow2onnx.readers.stablehlo.reader import exported_model, read_jax_function
from flow2onnx.source.graph import FunctionRef, Ref, SourceFunction, SourceNode
from flow2onnx.verify.models.module_safety import module_hazard
from graphs import assert_same, checked_session, op_counts
from jax_oracle import main, module_source
from oracle import noise

X = noise(2, 3)
TYPE = "tensor<2x3xf32>"


def computed(source, *arrays):
    return checked_session(converted(source)).run(None, {i.name: x for i, x in zip(source.inputs, arrays)})


def calling(target, attributes=""):
    line = f"%r0 = stablehlo.custom_call @{target}(%a) {{{attributes}}} : ({TYPE}) -> {TYPE}"
    return main(["2x3xf32"], line, ["2x3xf32"])


@pytest.mark.parametrize("version", [9, 10])
@pytest.mark.parametrize("platforms", [["tpu", "cpu"], ["cuda", "tpu"]])
def test_the_cpu_or_else_the_first_platform_is_chosen(platforms, version):
    choose = lambda x: lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.cos, tpu=jnp.tanh)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    before = jax.config.jax_export_calling_convention_version
    jax.config.update("jax_export_calling_convention_version", version)
    try:
        exported = jax.export.export(jax.jit(choose), platforms=platforms)(spec)
    finally:
        jax.config.update("jax_export_calling_convention_version", before)
    source = exported_model(exported, ["x"], ["y"], b"")
    assert op_counts(converted(source)) == {"Sin" if "cpu" in platforms else "Cos": 1}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_module_with_the_ops_of_a_device_must_be_exported_for_the_cpu_too(platform):
    matrix = noise(3, 3)
    export = lambda *platforms: jax.export.export(jax.jit(jnp.linalg.inv), platforms=platforms)(matrix)
    with pytest.raises(
        UnsupportedError, match=f"only for {platform.upper()}; export for the CPU too"
    ) as raised:
        converted(exported_model(export(platform), ["x"], ["y"], b""))
    assert "plug-in" not in str(raised.value)
    found = computed(exported_model(export(platform, "cpu"), ["x"], ["y"], b""), matrix)
    assert_same(found, [np.linalg.inv(matrix)], 1e-4)


def test_a_plug_in_takes_a_custom_call_of_a_device():
    tf_op("custom_call.on_the_gpu")(lambda b, x: -x)
    assert_same(computed(module_source(calling("on_the_gpu"), [X], platforms=["CUDA"]), X), [-X])


@pytest.mark.parametrize("producer", [b"MLIR17.0.0-trunk", b"MLIRxxx-trunk"])
def test_a_module_from_spring_2023_names_mlir_as_its_producer(producer):
    text = main(["2x3xf32"], f"%r0 = stablehlo.abs %a : {TYPE}", ["2x3xf32"])
    code = stablehlo.serialize_portable_artifact_str(text, "0.9.0").replace(b"StableHLO_v0.9.0", producer)
    assert producer in code
    assert_same(computed(module_source(code, [X], version=4), X), [abs(X)])


def test_tokens_and_side_effects_vanish():
    text = f"""func.func public @main(%t: !stablehlo.token, %a: {TYPE}) -> (!stablehlo.token, {TYPE}) {{
        %u = stablehlo.after_all %t, %t : !stablehlo.token
        %r = stablehlo.abs %a : {TYPE}
        return %u, %r : !stablehlo.token, {TYPE} }}"""
    assert_same(computed(module_source(text, [X], has_token_input_output=True), X), [abs(X)])


def test_a_dynamic_dim_of_another_producer_may_broadcast():
    text = main(
        ["?x3xf32", "2xi32"],
        """%w = stablehlo.dynamic_broadcast_in_dim %a, %b, dims = [0, 1]
            : (tensor<?x3xf32>, tensor<2xi32>) -> tensor<?x3xf32>
        %r0 = stablehlo.negate %w : tensor<?x3xf32>""",
        ["?x3xf32"],
    )
    arrays = X[:1], np.int32([4, 3])
    assert_same(computed(module_source(text, arrays), *arrays), [-X[[0] * 4]])


def test_a_tensorflow_function_is_called():
    text = calling("tf.call_tf_function", "tf.backend_config = {called_index = 0 : i64}")
    source = module_source(text, [X], function_list=[FunctionRef("f")])
    function = SourceFunction({"y": SourceNode("y", "Relu", [Ref("x")])}, [Ref("x")], [Ref("y")])
    assert_same(computed(replace(source, functions={"f": function}), X), [np.maximum(X, 0)])


def test_sharding_is_dropped():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:1]), ("all",)), jax.P("all"))
    source = read_jax_function(lambda x: -lax.with_sharding_constraint(x, sharding), [X])
    assert_same(computed(source, X), [-X])
    assert_same(computed(module_source(calling("Sharding", 'mhlo.sharding = "{replicated}"'), [X]), X), [X])


def test_dims_have_the_names_of_jax_and_are_shared():
    n, m = jax.export.symbolic_shape("rows, columns")
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, m), (m, n))]
    source = read_jax_function(lambda x, y: x + y.T, specs)
    shapes = lambda source: [
        [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in onnx.load_from_string(converted(source)).graph.input
    ]
    assert shapes(source) == [["rows", "columns"], ["columns", "rows"]]
    assert op_counts(converted(source))["Expand"] == 0
    renamed = replace(source, inputs=[replace(source.inputs[0], shape=("mine", None)), source.inputs[1]])
    assert shapes(renamed) == [["mine", "columns"], ["columns", "mine"]]


def test_a_plug_in_takes_a_composite_and_a_custom_call():
    scaled = lax.composite(lambda x, *, factor: x * factor, "example.scaled")
    source = read_jax_function(lambda x: scaled(x, factor=2.0), [X])
    assert_same(computed(source, X), [X * 2])
    custom = module_source(calling("mine", "mhlo.backend_config = {factor = 3.0 : f32}"), [X])
    with pytest.raises(UnsupportedError, match=r"custom_call.mine \(1 node: custom_call_0\): no handler"):
        converted(custom)
    tf_op("composite.example.scaled", "custom_call.mine")(lambda b, x, *, factor: x + factor)
    assert_same(computed(source, X) + computed(custom, X), [X + 2, X + 3])


def nested(depth, calls):
    lines = "".join(f"%r{i + 1} = call @NEXT(%r{i}) : ({TYPE}) -> {TYPE}\n" for i in range(calls))
    header = f"func.func @NAME(%r0: {TYPE}) -> {TYPE} {{\n"
    names = ["main", *(f"f{level}" for level in range(depth))]
    body = f"{header}{lines}return %r{calls} : {TYPE} }}\n"
    callers = "".join(body.replace("NAME", name).replace("NEXT", callee) for name, callee in pairwise(names))
    return f"{callers}{header.replace('NAME', names[-1])}return %r0 : {TYPE} }}"


REFUSED = {
    "damaged": (b"ML\xefR\x0dStableHLO_v1.0.0\x00" + bytes(40), {}, "jaxlib cannot read"),
    "no text": ("module {", {}, "jaxlib cannot read"),
    "no main": ("module {}", {}, "no main function"),
    "too new": (calling("Sharding"), {"version": 11}, "version 11"),
    "dim_args_spec": (calling("Sharding"), {"dim_args_spec": ["0.0"]}, "dim_args_spec"),
    "arguments": (main([], "%r0 = stablehlo.constant dense<1> : tensor<i32>", ["i32"]), {}, "takes 0"),
    "shape": (
        main(["3xf32"], "%r0 = stablehlo.abs %a : tensor<3xf32>", ["3xf32"]),
        {},
        r"takes the shape \[3\]",
    ),
    "type": (
        main(["2x3xf4E2M1FN"], "%r0 = stablehlo.abs %a : tensor<2x3xf4E2M1FN>", ["2x3xf4E2M1FN"]),
        {},
        "tensor<2x3xf4E2M1FN>",
    ),
    "deep": (nested(70, 1), {}, "over 64 deep"),
    "large": (nested(40, 2), {}, "1,000,000 ops"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_module_is_refused_with_its_reason(case):
    code, attrs, reason = REFUSED[case]
    with pytest.raises((ModelError, UnsupportedError), match=reason):
        converted(module_source(code, [X], **attrs))


def test_ops_are_refused_by_name_and_only_if_an_output_needs_them():
    drawn = lambda x: lax.rng_uniform(x.min(), x.max(), (2,))
    source = read_jax_function(lambda x: (x + 1, drawn(x), jnp.linalg.eigvals(x @ x.T).real), [X])
    with pytest.raises(UnsupportedError, match=r"(?s)lapack_sgeev_ffi.*stablehlo.rng.*other numbers"):
        converted(source)
    assert_same(computed(replace(source, outputs={"y": source.outputs["output_0"]}), X), [X + 1])


def test_without_jaxlib_the_refusal_names_the_extra():
    missing = mock.patch.dict(sys.modules, {"flow2onnx.readers.stablehlo.bytecode": None})
    with missing, pytest.raises(UnsupportedError, match=r"pip install 'flow2onnx\[jax\]'"):
        converted(module_source(calling("Sharding"), [X]))


def test_only_a_module_that_just_computes_may_be_run():
    hazard = lambda code: module_hazard(module_source(code, [X]).nodes["call"])
    assert hazard(calling("Sharding")) is None
    assert "xla_python_cpu_callback" in hazard(calling("xla_python_cpu_callback"))
    assert "cannot be checked" in hazard("module {")
    assert "no module" in hazard("")
    sends = f"""%t = stablehlo.create_token : !stablehlo.token
        %u = "stablehlo.outfeed"(%a, %t) : ({TYPE}, !stablehlo.token) -> !stablehlo.token
        %r0 = stablehlo.abs %a : {TYPE}"""
    assert "stablehlo.outfeed" in hazard(main(["2x3xf32"], sends, ["2x3xf32"]))
