"""Random JAX programs. `tools/fuzz_jax.py` runs them."""
