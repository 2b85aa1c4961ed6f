"""The handlers of TensorFlow's ops, a package for each family."""
