"""Numba code generation, and the cache of its object files."""
