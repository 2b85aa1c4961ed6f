"""Finding the stage and the op that cause a mismatch. Imports those stages, and `compare`."""
