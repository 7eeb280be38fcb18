"""Standalone source for a cost and its derivatives: NumPy, JAX, PyTorch and C."""
