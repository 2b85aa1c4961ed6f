"""GraphDefs: TensorFlow's protobuf schema, its nodes and tensors, and frozen graphs on disk."""
