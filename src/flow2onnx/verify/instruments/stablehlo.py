"""Computing any tensors inside a StableHLO module, with JAX's compiler.

TensorFlow lets any tensor of a graph be fed and fetched, which the search for a faulty op relies on. This
runner offers the same for a module, by rewriting and compiling it anew for each request.
"""

from collections.abc import Sequence

import numpy as np

from flow2onnx.runtimes import Array, Arrays, jax


class ModuleRunner:
    """Evaluates the module with this bytecode. `arguments` has an array for each tensor that `main` takes."""

    def __init__(self, code: bytes, arguments: Sequence[Array]) -> None:
        self._jax = jax.library()
        self._code = code
        self._arguments = arguments
        if b"lapack_" in code:  # JAX loads LAPACK's routines only once it has lowered a call of one itself.
            self._jax.jit(self._jax.lax.linalg.cholesky).lower(np.eye(1))

    def evaluate(self, feed: Arrays, tensors: Sequence[str]) -> Arrays:
        """Compute the named tensors. A name that is no tensor of the module is left out of the result.

        Each array in `feed` takes the place of the tensor of its name.
        """
        from jax.extend import backend, mlir
        from jaxlib.xla_client import CompileOptions

        from flow2onnx.readers.stablehlo.bytecode import opened
        from flow2onnx.verify.instruments.flat_module import FlatMain

        with opened(self._code) as module:
            flat = FlatMain(module, feed, [*tensors, *feed])
            names = flat.finish(self._arguments, tensors)
            text = str(module).encode()
        # The compiler takes no dynamic dims. They now follow from the arguments, whose shapes are fixed.
        static = mlir.refine_polymorphic_shapes(
            text, enable_shape_assertions=False, validate_static_shapes=True, enable_shardy=True
        )
        client = backend.get_backend("cpu")
        program = client.compile_and_load(static, client.devices()[:1], CompileOptions())
        results = program.execute([self._jax.device_put(array) for array in flat.arguments])
        return dict(zip(names, map(np.asarray, results)))
