"""Kernels bound to data, and their evaluation on threads or Dask."""
