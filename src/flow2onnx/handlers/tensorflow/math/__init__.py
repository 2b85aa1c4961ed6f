"""Arithmetic, reductions, products, linear algebra, random numbers and complex numbers."""
