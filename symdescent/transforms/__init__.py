"""Rewrites of the index form: numerical stability and loop rerolling."""
