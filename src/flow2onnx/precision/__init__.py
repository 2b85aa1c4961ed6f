"""Lower precision within an error budget: float16, int8, and int8 weights. See docs/precision.md.

A `Scheme` says what the layers of one precision are, and makes variants of the model. `search` finds the
fewest layers to keep in float32, `meter` measures each variant, and `stage` puts these together.
Only `stage`, `plot` and the plain data of `evidence` are used from outside.
It imports `verify`, for samples and runtimes, and all that is below it.
"""
