"""Compiled by Numba, and loaded by name."""
