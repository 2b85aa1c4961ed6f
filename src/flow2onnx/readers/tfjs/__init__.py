"""TensorFlow.js models: a JSON file with a graph or with Keras layers, and shards of weights beside it."""
