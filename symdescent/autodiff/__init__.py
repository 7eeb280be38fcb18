"""Differentiation of programs: forward and reverse sweeps, Jacobians and mini-batches."""
