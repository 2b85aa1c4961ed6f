"""GraphDefs: their nodes, inputs, outputs and state. The other formats of TensorFlow build on this."""
