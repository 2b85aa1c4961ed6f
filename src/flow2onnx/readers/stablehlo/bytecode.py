"""Opening a StableHLO module with jaxlib, and decoding its types, constants and attributes to plain data.

jaxlib has Python bindings for MLIR, the compiler framework in which StableHLO is a *dialect*, or set of ops.
A module may use two more: CHLO has higher-level ops such as `erf`, and Shardy (`sdy`) says how tensors are
split across devices. MLIR's objects are used only while their module is open, so the importer copies all that
it needs.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.stablehlo.program import TensorType

# The type of a tensor, or a list of types for a tuple. A token only orders side effects, which a conversion
# leaves out, so it counts as an empty tuple.
ValueType: TypeAlias = "TensorType | list[ValueType]"

_MAGIC = b"ML\xefR"  # the first bytes of MLIR's bytecode
_DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "i1": "bool",
    "index": "int64",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
# The types that the package ml_dtypes adds to NumPy.
_ADDED_DTYPES = {
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (2, 4)},
    **{f"ui{bits}": f"uint{bits}" for bits in (2, 4)},
    **{
        f"f8{layout}": f"float8_{layout.lower()}"
        for layout in ("E3M4", "E4M3", "E4M3B11FNUZ", "E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")
    },
}
_ENUMS = (
    chlo.ComparisonDirectionAttr,
    chlo.ComparisonTypeAttr,
    stablehlo.ComparisonDirectionAttr,
    stablehlo.ComparisonTypeAttr,
    stablehlo.FftTypeAttr,
    stablehlo.RngDistributionAttr,
    stablehlo.TransposeAttr,
)
# These attributes are records that give each axis its role, such as the axes that a product contracts.
_DIMENSION_NUMBERS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)
# The specification's name for a field that the bindings call otherwise.
_RENAMED_FIELDS = {"scattered_dims_to_operand_dims": "scatter_dims_to_operand_dims"}
# These attributes only guide a compiler, and are dropped. Most permit less precision than the types have, or
# say how tensors lie in memory.
_HINTS = frozenset(
    "algorithm api_version has_side_effect operand_layouts output_operand_aliases precision_config "
    "result_accuracy result_layouts".split()
)
# These attributes hold the settings of a custom call or a composite, usually as a dictionary.
_DICTIONARIES = ("backend_config", "composite_attributes", "mhlo.backend_config", "mhlo.attributes")


@contextmanager
def opened(code: bytes) -> Iterator[Any]:
    """Parse a module, and give its `ir.Module` to the block that this manages.

    `code` is portable bytecode, in which modules are exported, or else plain MLIR bytecode or text.
    """
    is_portable = _is_portable(code)
    with _context(is_portable) as context, ir.Location.unknown():
        reasons: list[str] = []

        def record(diagnostic: Any) -> bool:
            reasons.append(diagnostic.message)
            return True  # so that MLIR does not print it

        with context.attach_diagnostic_handler(record):
            try:
                if is_portable:
                    module = stablehlo.deserialize_portable_artifact(context, code)
                else:
                    module = ir.Module.parse(code)
            except (ValueError, ir.MLIRError) as error:
                reason = " ".join(reasons[:1] or str(error).split())
                raise ModelError(
                    f"jaxlib cannot read its StableHLO module ({reason[:300]});"
                    " if a newer JAX wrote it, run pip install --upgrade jaxlib, and else export it again"
                ) from error
        yield module


def _is_portable(code: bytes) -> bool:
    """Tell whether `code` is bytecode in VHLO, the versioned dialect in which StableHLO is stored.

    Its header names StableHLO as the producer. Files from spring 2023 name MLIR itself, as in
    "MLIR17.0.0-trunk", and only the dialect's name in their table of strings tells them from plain bytecode.
    """
    return code.startswith(_MAGIC) and (b"StableHLO_v" in code[:32] or b"vhlo\0" in code)


def _context(is_portable: bool) -> Any:
    """Return an MLIR context that knows the dialects of a module.

    Portable bytecode loads most of what it needs by itself. Any other form gets JAX's own context, for which
    all of JAX must be imported.
    """
    if not is_portable:
        from jax.interpreters.mlir import make_ir_context

        return make_ir_context()
    context = ir.Context()
    context.enable_multithreading(False)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context


def functions_of(module: Any) -> dict[str, Any]:
    """Return the functions of a module by their names."""
    ops = (op.operation for op in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func"}


def block_of(function: Any) -> Any:
    """Return the body of a function: the MLIR block that holds its arguments and its ops."""
    if not len(function.regions[0].blocks):
        raise ModelError("its StableHLO module calls a function that has no body; export it again")
    return function.regions[0].blocks[0]


def all_ops(parent: Any) -> Iterator[Any]:
    """Yield every op inside a function or another op, however deep its regions nest."""
    for region in parent.regions:
        for block in region.blocks:
            for op in block.operations:
                yield op.operation
                yield from all_ops(op.operation)


def decode_type(given: Any) -> ValueType:
    """Return our form of an MLIR type. Refuse an unranked tensor, and an element type that we lack."""
    if isinstance(given, ir.TupleType):
        return [decode_type(given.get_type(i)) for i in range(given.num_types)]
    if stablehlo.TokenType.isinstance(given):
        return []
    element = str(given.element_type) if isinstance(given, ir.RankedTensorType) else ""
    if element not in _DTYPES and element not in _ADDED_DTYPES:
        raise UnsupportedError(
            f"its StableHLO module has a value of the type {given}; export it with plain floats and integers"
        )
    if element in _ADDED_DTYPES:
        import ml_dtypes  # noqa: F401 (it teaches NumPy the type, and takes a second to load)
    shape = tuple(None if dim < 0 else dim for dim in given.shape)
    return TensorType(np.dtype(_DTYPES.get(element) or _ADDED_DTYPES[element]), shape)


def decode_constant(op: Any, of: TensorType) -> np.ndarray:
    """Return the values of a constant op, whose type is `of`.

    If MLIR stores one value for all elements, which it calls a *splat*, the result is that scalar. So a large
    tensor of zeros takes no memory.
    """
    if of.dtype.kind in "biuf" and of.dtype.name not in _ADDED_DTYPES.values():
        attribute = op.attributes["value"]
        if not isinstance(attribute, ir.DenseElementsAttr):
            raise UnsupportedError("a constant of its StableHLO module is not stored in it; export it again")
        array = np.asarray(memoryview(attribute))
        return np.array(array.flat[0] if attribute.is_splat and array.size else array, of.dtype)
    # The bindings give no buffer of narrow or complex values. But MLIR prints them exactly: a large
    # constant as a string of hexadecimal bytes, and a small one as a list of numbers.
    text = op.get_asm(use_local_scope=True).partition("dense<")[2].partition(">")[0]
    if text.startswith('"0x'):
        elements = np.frombuffer(bytes.fromhex(text[3:-1]), of.dtype)
    else:
        part = np.zeros((), of.dtype).real.dtype  # A complex number is printed as its two parts.
        numbers = [_printed_float(word, part) for word in re.findall(r"[-+.\w]+", text)]
        elements = np.array(numbers).astype(part).view(of.dtype)
    return elements.reshape(() if elements.size == 1 else of.shape)  # type: ignore[arg-type]


def _printed_float(word: str, dtype: np.dtype[Any]) -> float:
    """Parse a float as MLIR prints it. NaN and the infinities appear as their bits, in hexadecimal."""
    if word.startswith("0x"):
        return float(np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype))
    return float(word)


def decode_attributes(op: Any) -> dict[str, Any]:
    """Return the attributes of an op as plain data, which its handler gets as keywords.

    Records are flattened: each field of the dimension numbers, and each entry of a custom call's settings, is
    an attribute of its own. A name with a dot is a note that another dialect has left, and is dropped unless
    it holds a call's settings.
    """
    attrs: dict[str, Any] = {}
    # Iterating gives names in some releases of jaxlib and pairs in others, but an index gives a pair in all.
    for name in (op.attributes[index].name for index in range(len(op.attributes))):
        if name in _DICTIONARIES:
            value = _decode(op.attributes[name])
            if isinstance(value, dict):
                attrs |= value
            elif value:
                attrs[name] = value
        elif name.endswith("dimension_numbers"):
            attrs |= _decode(op.attributes[name])
        elif name not in _HINTS and ("." not in name or name == "tf.backend_config"):
            attrs[name] = _decode(op.attributes[name])
    return attrs


def _decode(attribute: Any) -> Any:
    """Return one attribute as numbers, strings, lists and dicts. One of an unknown kind becomes its text."""
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="surrogateescape")
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseElementsAttr) and str(attribute.type.element_type) in _DTYPES:
        return np.asarray(memoryview(attribute)).tolist()
    if isinstance(attribute, ir.ArrayAttr):
        return [_decode(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _decode(entry.attr) for entry in attribute}
    for kind in _ENUMS:
        if kind.isinstance(attribute):
            return kind(attribute).value
    for kind in _DIMENSION_NUMBERS:
        if kind.isinstance(attribute):
            fields = [name for name, member in vars(kind).items() if isinstance(member, property)]
            return {_RENAMED_FIELDS.get(name, name): getattr(kind(attribute), name) for name in fields}
    return str(attribute)


def argument_names(module: Any) -> list[str]:
    """Return the Python name of each argument of an exported function, or "" where the module has none.

    JAX notes the name as the argument's source location. If the module has symbolic dims, the names are in
    the function that `main` calls, and the list then begins with that function's arguments for the dims.
    """
    functions = functions_of(module)
    function = functions.get("_wrapped_jax_export_main", functions.get("main"))
    if not function:
        return []
    names = []
    for argument in block_of(function).arguments:
        found = re.fullmatch(r'loc\("([^"]*)"\)', str(argument.location))
        names.append(found[1] if found else "")
    return names


def without_locations(code: bytes) -> bytes:
    """Return a module's bytecode without the files and lines of the Python code that it was traced from."""
    import io

    from jaxlib.mlir.passmanager import PassManager

    with opened(code) as module, io.BytesIO() as stripped:
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        module.operation.write_bytecode(stripped)
        return stripped.getvalue()
