"""Compiled parts of the optimality check."""
