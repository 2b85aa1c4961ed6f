"""Checkpoints: the variables of a model, which SavedModels store in the same way."""
