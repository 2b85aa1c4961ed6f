"""Branches, loops, tensor lists, and the recurrent ops."""
