"""onnxruntime's CPU provider, the default target: its kernels, and rules for the gaps in them."""
