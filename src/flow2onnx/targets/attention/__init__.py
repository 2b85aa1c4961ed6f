"""Spelling the optimizer's `FusedAttention` nodes in the ops that the opset and the target have.

There are three spellings, and each node gets the first that fits it:

1. ONNX's Attention, from opset 23, in `single_op.py`. `masking.py` decides how it is masked, with the help
   of `causal.py` and `score_bounds.py`, and `added_mask.py` builds the mask. `key_value_cache.py` finds the
   past keys and values.
2. A form that the runtime fuses by itself, such as that of `onnxruntime/fusable_attention.py`.
3. Plain ops, in `plain.py`, which can spell any node.

This happens in the optimizer's last pass, so that the search for a precision sees standard ops.
"""
