"""Keras files. Keras itself builds the model, which is then traced."""
