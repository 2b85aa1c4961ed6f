"""TensorFlow's protobuf messages, read without TensorFlow. Of `readers`, it imports only `source`."""
