"""Solver loops that Numba compiles. Imported only when the cache lacks their machine code."""
