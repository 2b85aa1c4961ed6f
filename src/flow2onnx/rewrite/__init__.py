"""Rewrite rules, the walk that applies them, and helpers for matching patterns. It imports `builder`.

The optimizer's passes and the targets' lowerings are both made of these. docs/rules.md shows how to add one.
"""

from flow2onnx.rewrite.rules import ANY_OP, NoMatch, Rewritten, Rules

__all__ = ["ANY_OP", "NoMatch", "Rewritten", "Rules"]
