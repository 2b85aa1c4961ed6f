"""Random ops. With a seed that the model states they give TensorFlow's very numbers, and else new ones."""
