"""Sources that keep state, or whose inputs the file takes decoded.

`runtime` runs them in TensorFlow, with more nodes: those of `state` reset and read the variables, and those
of `encoding` turn a sample into what the original signature takes.
"""
