"""The reader of StableHLO, in which JAX, Flax and Keras on JAX export a model's computation.

StableHLO is a set of low-level tensor ops, stored as a *module* of the compiler framework MLIR. A module
holds functions, of which `main` is the entry point. An op reads operands and gives results, and may hold
*regions*: nested bodies, such as that of a loop. In a TensorFlow graph, a whole module is an attribute of one
XlaCallModule node, and `reader.py` wraps a file of `jax.export` in such a node too.

`with_stablehlo` replaces each such node by a call of ordinary source functions, whose nodes have ops such as
`stablehlo.add`. Their handlers are in `handlers/stablehlo/`. `module_calls.py` runs the steps in this order:

    bytecode                       opens the module with jaxlib
    limits, arguments, importer    check its size, find its symbolic dims, and copy it into a `program`
    assertions                     keeps JAX's checks of the shapes from being dropped
    idioms, scans, broadcasts      rewrite what StableHLO spells out into forms that suit ONNX
    functions                      writes the program as source functions
    surroundings                   applies what the module tells about the graph around it

`flax_modules`, `variables` and `forwarding` serve `reader.py`, for a model in memory that writes variables.

jaxlib is imported only once a model turns out to hold a module.
"""

from flow2onnx.readers.stablehlo.module_calls import with_stablehlo

__all__ = ["with_stablehlo"]
