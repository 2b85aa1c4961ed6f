"""Spelling the optimizer's `FusedAttention` nodes in the ops that the opset and the target have.

There are three spellings:

1. ONNX's Attention, from opset 23, in `single_op.py`. `masking.py` decides how it is masked, with the help
   of `causal.py` and `score_bounds.py`, and `added_mask.py` builds the mask. `key_value_cache.py` finds the
   past keys and values.
2. A form that the runtime fuses by itself, such as that of `onnxruntime/fusable_attention.py`. That one is
   tried only if the opset or the target has no Attention.
3. Plain ops, in `plain.py`. They spell every node that is left, and a target may ask for them from the start
   with `plain_ops_where`.

This happens in the optimizer's last pass, since the other passes would rewrite the exact form that a runtime
needs. It is still before the search for a precision, which therefore sees only standard ops.
"""
