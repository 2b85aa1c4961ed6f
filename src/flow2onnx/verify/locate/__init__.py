"""Finding the stage, the node and the handler that cause a mismatch."""
