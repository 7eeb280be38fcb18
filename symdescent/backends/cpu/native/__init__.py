"""Code that Numba compiles. Imported only when the cache lacks its machine code."""
