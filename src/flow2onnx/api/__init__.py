"""The functions for Python programs. They import `pipeline` only when they are called."""
