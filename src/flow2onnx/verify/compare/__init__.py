"""Comparing the outputs of the source and the file. Imports the models and all below them."""
