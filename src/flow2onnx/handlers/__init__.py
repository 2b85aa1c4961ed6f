"""Handlers and nothing else, by dialect and then by op family. docs/handlers.md shows how to add one.

A handler maps values to values: it looks at no other node, and names no runtime. Handlers import `builder`
and `translate`.
"""
