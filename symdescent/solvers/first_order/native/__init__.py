"""The loops that Numba compiles for first-order methods."""
