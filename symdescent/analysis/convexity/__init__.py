"""Proofs of convexity, valid for all data that satisfy stated conditions.

A function is convex if its domain is a convex set and no chord lies below its graph. `composition` applies
the rules of disciplined convex programming top-down, and calls `second_derivatives` where none applies.
"""

from symdescent.analysis.convexity.composition import prove_convexity
from symdescent.analysis.convexity.proof import DataCondition, Proof

__all__ = ["DataCondition", "Proof", "prove_convexity"]
