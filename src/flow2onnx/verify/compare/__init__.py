"""Comparing the outputs of the source and the file."""
